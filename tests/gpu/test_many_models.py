"""Models that share a card, and that come and go."""

import gc
import weakref

from tests.gpu.cards import make_card
from tests.gpu.serving import PROMPT, ask, plain, small, use_card
from tests.server.serving import serving
from tests.server.watching import content
from tests.server.watching import generate as post
from tests.tiny import generate, save
from tokenloom.kernels.cuda import graphs


def test_swapped_models_answer_with_the_same_bits_and_leave_nothing_on_the_card(load, monkeypatch, tmp_path):
    use_card(monkeypatch, make_card())
    names = [save(network, tmp_path / name) for name, network in (("a", plain()), ("b", small("lfm2")))]
    settings = {"cache_tokens": 64, "context_length": 16, "max_running": 4, "step_tokens": 4}
    with serving(names, {"max_loaded_models": 1}, **settings) as server:

        def answer(name):
            return content(post(server, model=name, prompt="ab", max_length=2, eos=[], logprobs=True))

        first = answer(names[0])
        model = server.service.registry.loaded[0].model
        assert (model.kernels.name, model.kernels.repeatable) == ("triton", True)
        held = [*map(weakref.ref, (model._tokens.weights[0], model._caches[0], model.kernels._graphs))]
        del model
        monkeypatch.setattr(gc, "collect", lambda *generation: 0)
        gc.disable()
        try:
            assert answer(names[1]) != first
            assert [each() for each in held] == [None] * 3
        finally:
            gc.enable()
        assert answer(names[0]) == first


def test_a_draft_model_changes_no_bit_and_its_graphs_are_there_when_the_cache_is_sized(load, monkeypatch, tmp_path):
    network, request, owners, make = plain(), ask(PROMPT[:4], max_length=4), [], graphs.Graphs
    (alone,) = generate(load(network, speculation=False, step_tokens=4), [request])
    monkeypatch.setattr(graphs, "Graphs", lambda *given: owners.append(given[2].repeatable) or make(*given))
    runtime = load(network, draft_model=save(network, tmp_path / "draft"), step_tokens=4, cache_tokens=None)
    assert owners == [False, True, False, True]  # the draft's, which need not repeat, and the target's; each twice
    (drafted,) = generate(runtime, [request])
    assert drafted.scores == alone.scores and runtime.worker.engine.stats().accepted
