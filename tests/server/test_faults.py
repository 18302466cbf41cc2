"""Faults injected into the model, the sampler, a constraint and the worker."""

import json
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.server.serving import serving
from tests.server.watching import (
    ENDLESS,
    braked,
    content,
    events,
    generate,
    metrics,
    post,
    read,
    refusal,
    together,
    until,
    until_idle,
)
from tokenloom.engine.generation import Generation
from tokenloom.errors import GenerationError
from tokenloom.sampling.sampler import SamplingBuilder

SHARED = "All of these prompts begin alike, and so share blocks. "
NEIGHBOURS = [{"prompt": SHARED + "ab" * i, "max_length": 12, "temperature": 1.0, "seed": i} for i in range(6)]
MARK = 0  # the id of "!", with which the culprit's prompt ends
CULPRIT = {"prompt": SHARED + "!", "max_length": 12, "eos": [], "temperature": 1.0, "seed": 666}
AT = len(SHARED)


@pytest.fixture
def server(tiny_llama):
    with serving(tiny_llama) as server:
        yield server


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with serving(tiny_llama) as server:
        return [content(generate(server, **body)) for body in NEIGHBOURS]


def guilty(chunk, position):
    return chunk.tokens[AT] == MARK and chunk.stop > position if len(chunk.tokens) > AT else False


def nan_logits(server):
    extend = server.runtime.model.extend

    def poisoned(chunks):
        logits = extend(chunks)
        logits[[guilty(chunk, AT + 3) for chunk in chunks for _ in range(chunk.outputs)]] = torch.nan
        return logits

    return mock.patch.object(server.runtime.model, "extend", poisoned)


def failing_pass(position, error):
    def inject(server):
        extend = server.runtime.model.extend

        def failing(chunks):
            if any(guilty(chunk, position) for chunk in chunks):
                raise error
            return extend(chunks)

        return mock.patch.object(server.runtime.model, "extend", failing)

    return inject


def failing_sampler(server):
    sample = SamplingBuilder.sample

    def failing(self, sampler, *rest):
        return 1 / 0 if sampler.seed == 666 else sample(self, sampler, *rest)

    return mock.patch.object(SamplingBuilder, "sample", failing)


def failing_guide(method):
    def inject(server):
        made = Generation.__post_init__

        def make(self):
            if self.sampler.seed == 666:
                self.guide = mock.Mock(finished=False, warnings=(), masks=lambda draft: [self.guide.mask()])
                self.guide.begin.return_value = self.guide.draft.return_value = []
                self.guide.mask.return_value = None
                getattr(self.guide, method).side_effect = GenerationError("The constraint broke.")
            made(self)

        return mock.patch.object(Generation, "__post_init__", make)

    return inject


FAULTS = {
    "nan": nan_logits,
    "first-row": failing_pass(0, RuntimeError("secret")),
    "mid-prompt": failing_pass(40, RuntimeError("secret")),
    "out-of-memory": failing_pass(AT + 3, torch.OutOfMemoryError("secret")),
    "sampler": failing_sampler,
    "mask": failing_guide("mask"),
    "advance": failing_guide("advance"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_fails_alone_and_its_neighbours_answers_do_not_change(server, expected, fault):
    with FAULTS[fault](server):
        opener = {"prompt": "x", "max_length": 1}  # holds a step, so that the rest start in the next one together
        _, plain, *others, streamed = together(server, [opener, CULPRIT, *NEIGHBOURS, CULPRIT | {"stream": True}])
    assert [content(json.loads(text)) for _, text in others] == expected
    assert (plain[0], streamed[0]) == (500, 200)
    for error in (json.loads(plain[1])["error"], events(streamed[1])[-1]["error"]):
        assert error["code"] == "generation_failed" and "secret" not in error["message"]
    until_idle(server)
    assert metrics(server)["request_failure_total:generation_failed"] == 2
    assert [content(generate(server, **body)) for body in NEIGHBOURS] == expected


def test_a_step_too_large_for_memory_is_run_in_parts_and_nobody_fails(server, expected):
    extend, refused = server.runtime.model.extend, []

    def cramped(chunks):
        if sum(chunk.stop - chunk.start for chunk in chunks) > 5:
            refused.append(chunks)
            raise MemoryError
        return extend(chunks)

    with mock.patch.object(server.runtime.model, "extend", cramped):
        assert [content(json.loads(text)) for _, text in together(server, NEIGHBOURS)] == expected
    assert refused
    until_idle(server)


def test_a_bug_in_a_route_is_a_500_in_our_shape_that_leaks_nothing(server, caplog):
    with mock.patch.object(server.runtime.intake, "prepare", side_effect=KeyError("secret")):
        response = server.client.post("/generate", json=ENDLESS)
    assert "secret" not in refusal(response, 500)["message"]
    assert response.headers["x-request-id"] in caplog.text and "KeyError" in caplog.text
    with mock.patch("tokenloom.engine.output.Output.as_json", side_effect=KeyError):
        response = server.client.post("/generate", json=ENDLESS | {"stream": True})
    assert [event["error"]["code"] for event in events(response.text)] == ["internal_error"]
    until_idle(server)


@pytest.mark.parametrize("fate", ["died", "hung"])
def test_every_waiting_client_gets_an_error_when_the_worker_is_lost(tiny_llama, fate):
    with serving(tiny_llama, {"step_timeout": 1.5}, max_running=1) as server, braked(server) as brake:
        plain, streamed = post(server, ENDLESS), post(server, ENDLESS | {"stream": True})
        until(lambda: brake.entered and len(server.service.jobs) == 2)
        if fate == "died":
            server.runtime.worker.engine.scheduler.next_batch = lambda: 1 / 0
            brake.release()
        status, text = read(plain)
        assert (status, json.loads(text)["error"]["message"]) == (503, f"The worker {fate}.")
        assert events(read(streamed)[1])[-1]["error"]["code"] == "unavailable"
        for response in (*map(server.client.get, ("/health", "/ready")), server.client.post("/generate", json=ENDLESS)):
            refusal(response, 503)


def test_an_idle_worker_a_long_answer_and_an_oversized_step_are_not_hangs(tiny_llama):
    with serving(tiny_llama, {"step_timeout": 0.5}, step_tokens=8, speculation=False) as server:
        extend, scheduler = server.runtime.model.extend, server.runtime.worker.engine.scheduler
        scheduler.policy = replace(scheduler.policy, chunkable=False)

        def slow(chunks):
            time.sleep(0.8 if chunks[0].start == 0 else 0.05)
            return extend(chunks)

        with mock.patch.object(server.runtime.model, "extend", slow):
            generate(server, prompt="a" * 100, max_length=15, eos=[])
        time.sleep(0.7)
        assert server.client.get("/health").status_code == 200


def test_an_oversized_step_is_not_taken_for_a_stall(tiny_llama):
    with serving(tiny_llama, {"step_timeout": 2}, step_tokens=2) as server, braked(server) as brake:
        scheduler = server.runtime.worker.engine.scheduler
        scheduler.policy = replace(scheduler.policy, chunkable=False)
        with post(server, {"prompt": "a" * 900, "max_length": 1}):
            until(lambda: brake.entered)
            time.sleep(0.3)
            assert server.client.get("/health").status_code == 200
