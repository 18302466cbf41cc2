import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch

import tokenloom
from tests.server.serving import serving
from tests.tiny import END, byte_tokenizer, tiny_network
from tokenloom.library.arguments import GENERATE_FIELDS
from tokenloom.server.schemas import GenerateBody

SMALL = {"device": "cpu", "cache_tokens": 4096, "threads": 1}
ENDLESS = {"max_length": 1000, "eos": []}


@pytest.fixture(scope="module")
def model(tiny_llama):
    with tokenloom.load(tiny_llama, **SMALL) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama, **SMALL) as running:
        yield running


def essence(answer):
    """An answer less what depends on the moment."""
    usage = answer["usage"] | {"cached_tokens": 0}
    return answer | {"timing": sorted(answer["timing"]), "usage": usage}


def steps_until_idle(model, steps):
    worker, deadline = model._loaded.worker, time.monotonic() + 60
    while not worker.engine.idle:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (worker.admitted, worker.engine.scheduler.cache.blocks.held) == (0, 0)
    return len(steps)


def test_the_fields_are_those_of_the_http_route():
    of_the_route = {"model", "prompt", "stream", "timeout", "disable_any_whitespace"}
    assert set(GenerateBody.model_fields) - of_the_route == GENERATE_FIELDS


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Hello"},
        {"prompt": "", "max_length": 0},
        {"prompt": [1, 2, 3], "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2, "echo": True},
        {"prompt": "Hi", "do_sample": True, "stop": ["e", "t"], "logit_bias": {"70": 3}, "eos": []},
        {"prompt": "Hi", "regex": "[а-я]{3,40}!", "max_length": 9},
        {"prompt": "Hi", "json_schema": {"type": "boolean"}},
        {"prompt": "Hi", "finish_match": None, "top_k": None, "echo": None},
    ],
)
def test_answers_and_streams_equal_those_over_http(model, server, fields):
    fields = {"seed": 5, "max_length": 20} | fields
    expected = server.client.post("/generate", json=fields).json()
    assert essence(model.generate(**fields)) == essence(expected)
    events = list(model.stream(**fields))
    joined = {"text": "".join(e["text"] for e in events), "token_ids": [t for e in events for t in e["token_ids"]]}
    assert essence(events[-1] | joined) == essence(expected)


def test_tokens_and_log_probabilities_are_those_of_transformers(model):
    answer = model.generate(torch.tensor([5, 6, 7]), max_length=8, eos=[], logprobs=True)
    logits = tiny_network()(torch.tensor([[5, 6, 7, *answer["token_ids"]]])).logits[0, 2:-1]
    assert answer["token_ids"] == logits[:, : END + 1].argmax(-1).tolist()
    assert answer["logprobs"] == pytest.approx(logits.log_softmax(-1)[range(8), answer["token_ids"]].tolist(), abs=1e-3)


def test_more_prompts_than_the_queue_holds_are_batched_and_answered_in_order(tiny_llama, model, capsys):
    prompts = [f"prompt {index} " * (1 + index % 3) for index in range(20)]
    with tokenloom.load(tiny_llama, max_running=3, max_waiting=1, **SMALL) as narrow:
        steps = []
        narrow._loaded.worker.on_step = steps.append
        answers = narrow.generate(prompts, max_length=6, eos=[], echo=True)
    assert "20/20" in capsys.readouterr().err
    assert len(steps) < 20 * 6
    alone = [model.generate(prompt, max_length=6, eos=[], echo=True)["text"] for prompt in prompts]
    assert [answer["text"] for answer in answers] == alone


def test_no_bar_is_drawn_for_one_prompt_or_when_turned_off(model, capsys):
    model.generate("a", max_length=1)
    model.generate(["a", "b"], max_length=1, progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor])
def test_many_prompts_may_come_in_any_container(model, form):
    rows = [[1, 2], [3, 4]]
    answers = model.generate(form(rows), max_length=3, progress=False)
    assert [a["token_ids"] for a in answers] == [model.generate(row, max_length=3)["token_ids"] for row in rows]


def test_a_list_gives_a_list_even_of_one_or_none(model):
    assert len(model.generate(["a"], max_length=1)) == 1
    assert model.generate([]) == []


def test_messages_go_through_the_chat_template(tiny_llama, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
    )
    chat = [{"role": "user", "content": "Hi"}]
    with tokenloom.load(tiny_llama, chat_template=str(template), **SMALL) as model:
        expected = model.generate(byte_tokenizer().encode("[user]Hi>"), max_length=8)["token_ids"]
        assert model.generate(chat, max_length=8)["token_ids"] == expected
        assert [answer["token_ids"] for answer in model.generate([chat, chat], max_length=8)] == [expected] * 2


def test_threads_that_share_a_model_each_get_their_own_answer(model):
    def ask(index):
        return model.generate(f"thread {index}", max_length=5, echo=True)["text"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(12))) == [ask(index) for index in range(12)]


def test_leaving_a_stream_early_stops_its_work(model, monkeypatch):
    steps = []
    monkeypatch.setattr(model._loaded.worker, "on_step", lambda rows: (steps.append(rows), time.sleep(0.02)))
    for _ in model.stream("a", do_sample=True, **ENDLESS):
        break
    assert steps_until_idle(model, steps) < 200


def test_ctrl_c_stops_a_whole_batch_and_leaves_the_model_usable(model, monkeypatch):
    steps = []

    def interrupt(rows):
        steps.append(rows)
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.02)

    monkeypatch.setattr(model._loaded.worker, "on_step", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate(["a", "b", "c"], do_sample=True, progress=False, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert steps_until_idle(model, steps) < 200
    assert model.generate("a", max_length=2, eos=[])["usage"]["completion_tokens"] == 2


def test_a_bad_prompt_is_named_before_any_other_is_run(model, monkeypatch):
    steps = []
    monkeypatch.setattr(model._loaded.worker, "on_step", steps.append)
    with pytest.raises(tokenloom.RequestError, match=r"^prompt: has 2,000 tokens.*1,024.*index 300"):
        model.generate(["fine"] * 300 + ["x" * 2000])
    assert not steps


@pytest.mark.parametrize(
    "bad",
    [
        {"max_tokens": 5},
        {"stream": True},
        {"prompt_logprobs": True},
        {"max_length": "5"},
        {"max_length": 5000},
        {"echo": "no"},
        {"choice": "yes"},
        {"regex": "("},
        {"json_schema": "{}"},
        {"logit_bias": [1]},
        {"prompt": b"bytes"},
        {"prompt": None},
        {"prompt": {"role": "user"}},
        {"prompt": [1, "a"]},
        {"prompt": [1.5]},
    ],
)
def test_bad_input_is_refused_by_name(model, bad):
    for call in (model.generate, lambda **fields: list(model.stream(**fields))):
        with pytest.raises(tokenloom.RequestError) as refusal:
            call(**{"prompt": "a"} | bad)
        assert refusal.value.param == next(iter(bad))
    assert model._loaded.worker.admitted == 0


def test_a_folder_without_a_model_is_a_startup_error(tmp_path):
    with pytest.raises(tokenloom.StartupError, match=tmp_path.name):
        tokenloom.load(tmp_path)


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_closed_or_forgotten_model_is_freed_without_a_collection(tiny_llama, kernels, no_collections):
    template = str(Path(__file__).parents[1] / "data/tools.jinja")
    for leave in (tokenloom.Model.close, list.clear):
        held = [tokenloom.load(tiny_llama, kernels=kernels, chat_template=template, **SMALL)]
        held[0].generate("a", regex="[a-z]+", max_length=4)
        tools = [{"type": "function", "function": {"name": "now"}}]
        held[0].chat([{"role": "user", "content": "Hi"}], tools=tools, max_length=4)
        parts = list(map(weakref.ref, attrgetter("model", "model.kernels", "vocabulary")(held[0]._loaded)))
        leave(held if leave is list.clear else held[0])
        assert [part() for part in parts] == [None] * 3


def test_a_kept_stream_or_error_does_not_keep_a_closed_models_weights(tiny_llama, no_collections):
    with tokenloom.load(tiny_llama, **SMALL) as model:
        weights, stream = weakref.ref(model._loaded.model), model.stream("a", max_length=1000, eos=[])
        next(stream)
        with pytest.raises(tokenloom.RequestError) as kept:
            model.generate("a", max_length=10**6)
    assert kept.traceback and weights() is None
    with pytest.raises(tokenloom.TokenloomError, match="closed"):
        model.generate("a")


def test_every_public_name_can_be_imported():
    assert [getattr(tokenloom, name).__name__ for name in dir(tokenloom)] == sorted(tokenloom.__all__)
