"""Who gets a card's memory, on a stand-in that counts what it holds."""

from contextlib import closing

import pytest
import torch

from tests.gpu.cards import ON_GPU, Small
from tests.gpu.serving import PROMPT, ask, assert_right, pass_for_a_gpu, plain
from tests.server.serving import serving
from tests.server.watching import content
from tests.server.watching import generate as post
from tests.tiny import generate, save
from tests.vision.seeing import Seeing, encode, noise, picture_of, prompt_of
from tokenloom.config import EngineConfig
from tokenloom.kernels.cuda import check, proof
from tokenloom.models.vision import encoder
from tokenloom.models.vision.encoding import LANES
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.runtime import Runtime

pytestmark = [pytest.mark.usefixtures("load"), pytest.mark.skipif(ON_GPU, reason="the stand-in runs on a CPU")]

SETTINGS = {"device": "auto", "weight_cache": False, "cache_tokens": None, "max_running": 4, "step_tokens": 4}


@pytest.mark.parametrize(("weights", "together"), [(1.5, 1), (3, 2)])
def test_models_share_a_card_that_holds_both_and_take_turns_on_one_that_does_not(
    monkeypatch, tmp_path, weights, together
):
    network, loaded_alone, load = plain(), [], Offer.load
    pass_for_a_gpu(monkeypatch, Small(int(weights * 4 * network.num_parameters())))
    names = [save(network, tmp_path / name) for name in "ab"]
    with serving(names, context_length=16, **SETTINGS) as server:
        registry = server.service.registry
        turns = registry._turns["cuda"]
        monkeypatch.setattr(
            Offer, "load", lambda offer: loaded_alone.append(turns.held_by(registry._keeper)) or load(offer)
        )
        answers = [
            content(post(server, model=name, prompt="ab", max_length=1, logprobs=True)) for name in (*names, names[0])
        ]
        assert [(each.info()["device"], each.info()["kernels"]) for each in registry.loaded] == [
            ("cuda", "triton")
        ] * together
    assert answers == [answers[0]] * 3
    assert loaded_alone == [True] * (4 - together)


def test_a_cache_is_sized_anew_for_the_reference_if_the_proof_fails(monkeypatch, tmp_path):
    def fail(*arguments):
        raise proof.UnrepeatableError("no two steps agree")

    def served():
        pass_for_a_gpu(monkeypatch, Small(4 * network.num_parameters() + 2**15))
        with closing(Runtime(EngineConfig(model=save(network, tmp_path), **SETTINGS))) as runtime:
            assert_right(network, PROMPT[:4], generate(runtime, [ask(PROMPT[:4], max_length=1)])[0])
            return runtime.info()["kernels"], runtime.policy.cache_tokens

    network = plain()
    tuned = served()
    monkeypatch.setattr(proof.Proof, "check", fail)
    reference = served()
    assert (tuned[0], reference[0]) == ("triton", "reference")
    assert reference[1] < tuned[1] / 2


def peak_of(run):
    """The most bytes that torch's allocator had lent out at one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


def test_the_cache_leaves_what_the_largest_picture_takes(monkeypatch, tmp_path):
    tower = {"depth": 1, "deepstack_visual_indexes": [0], "hidden_size": 64, "intermediate_size": 256}
    model = Seeing("qwen3_vl", tmp_path, vision=tower, text={"num_hidden_layers": 2})
    for name in ("check_sampler", "check_graphs"):
        monkeypatch.setattr(check, name, lambda *arguments: None)
    monkeypatch.setitem(encoder._MOST_ROWS, "cuda", 256)
    pass_for_a_gpu(monkeypatch, card := Small(2**22))
    settings = SETTINGS | {"deterministic": False, "step_tokens": 48, "max_running": 16}
    with closing(Runtime(EngineConfig(model=model.folder, **settings))) as runtime:
        left = card.room(card.memory())
        prompt = prompt_of(runtime.vision, runtime.vocabulary.tokenizer, picture_of(noise(200, 200)))
        patches = 4 * len(prompt.spans[0].embeddings) * 64 * 4  # these come from numpy, which torch does not count
        assert 0 < peak_of(lambda: encode(prompt)) <= left - LANES * patches and left < card.total / 4
