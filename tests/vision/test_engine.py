"""Pictures among other traffic: equal bits, what is cached, and who waits."""

import gc
from dataclasses import replace

import pytest
import torch

from tests.checkpoints.files import edit_weights
from tests.tiny import generate
from tests.vision.seeing import Seeing, noise, picture_of, prompt_of
from tokenloom.engine.request import Request
from tokenloom.engine.sequence import Share
from tokenloom.errors import GenerationError, RequestError
from tokenloom.models.vision import sight
from tokenloom.models.vision.encoder import Encoder

CAT, DOG, OWL = (picture_of(noise(*size, seed)) for seed, size in enumerate([(60, 44), (60, 44), (25, 70)]))
PREAMBLE = "You describe what you are shown, and nothing else. "


def request(runtime, *parts, **fields):
    prompt = prompt_of(runtime.vision, runtime.vocabulary.tokenizer, *parts, scope=fields.get("cache_salt", ""))
    return {"prompt": prompt, "max_length": 4, "logprobs": True, "eos": []} | fields


def answer(runtime, *parts, **fields):
    return generate(runtime, [request(runtime, *parts, **fields)])[0]


@pytest.fixture
def encoded(monkeypatch):
    """The size of each picture that an encoder begins."""
    begun, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, grid, *rest: begun.append(grid) or encode(self, grid, *rest))
    return begun


def counted(picture, calls):
    return replace(picture, rgb=lambda: calls.append(picture) or picture.rgb())


def stopped(runtime):
    """Its engine, for the test to step."""
    runtime.close()
    return runtime.worker.engine


def start(runtime, fields):
    sequence = runtime.intake.prepare(Request(**fields))
    sequence.tenant_share = Share()
    runtime.worker.engine.add(sequence)
    return sequence


@pytest.mark.parametrize(
    "name", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4", "gemma4 small", "mistral3"]
)
def test_an_answer_has_the_same_bits_alone_in_a_batch_in_chunks_and_from_the_cache(seeing, load, name):
    chats = [(PREAMBLE, CAT, "What?"), (PREAMBLE, CAT, "And", OWL, "?"), (PREAMBLE, DOG, "What?"), ("Only text.",)]
    alone = load(seeing(name).folder, prefix_cache=False, threads=1)
    expected = [answer(alone, *chat).scores for chat in chats]
    crowded = load(seeing(name).folder, step_tokens=7, threads=2)
    for _ in range(2):
        outputs = generate(crowded, [request(crowded, *chat) for chat in chats])
        assert [output.scores for output in outputs] == expected
    assert outputs[1].finish.usage.cached_tokens > len(PREAMBLE) + 16
    assert expected[0] != expected[2]


def test_a_prediction_head_drafts_after_a_picture_and_changes_no_bit(load, tmp_path):
    def add_head(weights):
        layer = {name.partition("layers.1.")[2]: each for name, each in weights.items() if "model.layers.1." in name}
        weights |= {f"mtp.layers.0.{name}": each.clone() for name, each in layer.items()}
        weights |= {f"mtp.{name}.weight": torch.zeros(48) for name in ("norm", "pre_fc_norm_hidden")}
        weights |= {"mtp.pre_fc_norm_embedding.weight": torch.zeros(48), "mtp.fc.weight": torch.eye(48, 96)}

    Seeing("qwen3_5", tmp_path)
    edit_weights(tmp_path, add_head)
    drafting, plain = (load(tmp_path, speculation=each, threads=1) for each in (True, False))
    assert answer(drafting, CAT, "What?").scores == answer(plain, CAT, "What?").scores
    assert drafting.info()["prediction_head"] and drafting.worker.engine.stats().drafted


def test_a_preempted_answer_goes_on_with_the_same_bits(seeing, load):
    chats = [(f"{number}", picture, "?") for number, picture in enumerate([CAT, DOG, OWL])]
    roomy, tight = load(seeing("gemma4").folder), load(seeing("gemma4").folder, cache_tokens=192, step_tokens=9)
    answers = [generate(each, [request(each, *chat, max_length=50) for chat in chats]) for each in (roomy, tight)]
    assert tight.worker.engine.preemptions
    assert [output.scores for output in answers[0]] == [output.scores for output in answers[1]]


def test_a_picture_is_decoded_and_encoded_once(seeing, load, encoded):
    runtime, decoded = load(seeing("qwen3_vl").folder), []
    cat = counted(CAT, decoded)
    generate(runtime, [request(runtime, "A", cat, "?"), request(runtime, "B", cat, "and", cat, "?")])
    answer(runtime, "Other words before it", cat, "?")
    assert len(encoded) == len(decoded) == 1


def test_a_later_turn_finds_its_picture_in_the_prefix_cache(seeing, load, encoded, monkeypatch):
    monkeypatch.setattr(sight, "KEPT_EMBEDDINGS", 0)
    runtime, decoded = load(seeing("idefics3").folder), []
    turn = (counted(CAT, decoded), "What is in this picture, if anything?")
    first = answer(runtime, *turn).finish.usage
    assert answer(runtime, *turn, " And now?").finish.usage.cached_tokens > first.prompt_tokens - 16
    assert len(encoded) == len(decoded) == 1

    moved = answer(runtime, "Now with other words before it", *turn)  # in neither cache, so the engine has it decoded
    assert len(encoded) == len(decoded) == 2
    assert moved.scores == answer(load(seeing("idefics3").folder), "Now with other words before it", *turn).scores


def test_other_pictures_and_other_scopes_share_no_entry(seeing, load, encoded):
    runtime = load(seeing("qwen3_vl").folder)
    answer(runtime, PREAMBLE, CAT, "What is it?")
    assert answer(runtime, PREAMBLE, DOG, "What is it?").finish.usage.cached_tokens == len(PREAMBLE) // 16 * 16
    assert answer(runtime, PREAMBLE, CAT, "What is it?", cache_salt="other").finish.usage.cached_tokens == 0
    assert len(encoded) == 3


def test_a_stream_gets_a_token_in_each_step_while_pictures_are_encoded(seeing, load):
    runtime = load(seeing("idefics3").folder, step_tokens=16, speculation=False)
    engine = stopped(runtime)
    stream = start(runtime, request(runtime, "Go on", max_length=900))
    engine.step()
    seer = start(runtime, request(runtime, CAT, DOG, "?"))
    steps, before = 0, len(stream.tokens)
    while seer.allocation.awaited():
        engine.step()
        steps += 1
    assert steps > 10
    assert len(stream.tokens) - before == steps


def test_a_short_prompt_and_a_small_picture_pass_another_key_s_large_one(seeing, load):
    runtime = load(seeing("qwen2_5_vl").folder, step_tokens=8)
    engine = stopped(runtime)
    large = start(runtime, request(runtime, CAT, "?"))
    engine.step()
    text, small = (start(runtime, request(runtime, part, "?")) for part in ("Hello", picture_of(noise(16, 24))))
    for _ in range(3):
        engine.step()
    assert len(text.tokens) > text.prompt_length
    while small.allocation.awaited():
        engine.step()
    assert large.allocation.awaited()


def test_more_pictures_than_lanes_all_finish_and_a_dropped_one_leaves_its_lane(seeing, load):
    runtime = load(seeing("qwen2_5_vl").folder, step_tokens=8)
    engine, pictures = stopped(runtime), [picture_of(noise(40, 40, seed)) for seed in range(5)]
    expected = [answer(load(seeing("qwen2_5_vl").folder), each, "?").token_ids for each in pictures[1:3]]
    sequences = [start(runtime, request(runtime, picture, "?")) for picture in pictures]
    for _ in range(6):
        engine.step()
    dropped = sequences.pop(0)
    assert dropped.spans[0].encoding in runtime.vision._lanes.values()
    gc.disable()
    try:
        engine.abort(dropped.id)
        engine.step()
        del dropped
        assert {*runtime.vision._lanes.values()} <= {each.spans[0].encoding for each in sequences}
    finally:
        gc.enable()
    while not engine.idle:
        engine.step()
    assert [each.tokens[each.prompt_length :] for each in sequences[:2]] == expected


def test_a_picture_that_fails_in_the_encoder_harms_no_other_request(seeing, load, monkeypatch):
    runtime, encode = load(seeing("qwen3_vl").folder), Encoder.encode
    engine = stopped(runtime)

    def failing(self, grid, *rest):
        for work in encode(self, grid, *rest):
            if grid.height > grid.width:
                raise MemoryError
            yield work

    monkeypatch.setattr(Encoder, "encode", failing)
    bad, good = (start(runtime, request(runtime, picture, "?")) for picture in (OWL, CAT))
    last = {}
    while not engine.idle:
        last |= {output.id: output for output in engine.step()}
    assert isinstance(last[bad.id].error, GenerationError)
    assert last[good.id].finish


def test_a_damaged_or_endless_picture_is_refused_before_it_is_queued(seeing, load):
    def damaged():
        raise RequestError("messages", "is cut short")

    runtime = load(seeing("qwen3_vl").folder)
    for _ in range(2):
        with pytest.raises(RequestError, match="cut short"):
            request(runtime, replace(CAT, rgb=damaged))
    with pytest.raises(RequestError, match="200 times"):
        request(runtime, picture_of(noise(402, 2)))
