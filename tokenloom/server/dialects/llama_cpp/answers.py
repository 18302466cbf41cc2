"""Answers in llama.cpp's shapes."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem

from fastapi import Response

from tokenloom.engine.output import Finish, Output
from tokenloom.sampling.params import as_list
from tokenloom.server.dialects.llama_cpp.bodies import InfillBody
from tokenloom.server.dialects.translation import finish_extras
from tokenloom.server.events import Json, event
from tokenloom.server.job import Job
from tokenloom.server.responses import EventResponse, WholeResponse


class Writer:
    def __init__(self, job: Job, body: InfillBody, model: str, end_tokens: frozenset[int], truncated: bool) -> None:
        self._job, self._body, self._model = job, body, model
        self._end_tokens, self._truncated = end_tokens, truncated
        self._predicted = [0] * len(job.prompts)

    def respond(self) -> Response:
        if self._body.stream:
            return EventResponse(self._job, self._events, bytes)
        return WholeResponse(self._job, self._whole)

    def _whole(self, outputs: list[Output]) -> Json | list[Json]:
        answers = []
        for index, output in enumerate(outputs):
            answer = self._part(index, output) | self._ending(output)
            answers.append(self._chosen(answer if self._body.return_tokens else answer | {"tokens": []}))
        return answers if len(answers) > 1 else answers[0]

    def _events(self, index: int, output: Output) -> bytes:
        """The last event has no text, since clients stop reading at it."""
        part = self._part(index, output)
        events = event(part) if part["tokens"] else b""
        if output.finish:
            events += event(self._chosen(part | {"content": "", "tokens": []} | self._ending(output)))
        return events

    def _part(self, index: int, output: Output) -> Json:
        if self._body.limit[0] == 0:
            output = replace(output, text="", token_ids=[])
        self._predicted[index] += len(output.token_ids)
        part = {"index": index, "content": output.text, "tokens": output.token_ids, "stop": False}
        return part | {"tokens_predicted": self._predicted[index], "tokens_evaluated": len(self._job.prompts[index])}

    def _ending(self, output: Output) -> Json:
        finish = output.finish
        assert finish
        # A stop string that is not the caller's is the start of the suffix, and so the end of the gap.
        word = finish.stop_string if finish.stop_string in (as_list(self._body.stop) or ()) else ""
        is_over = finish.stop_string or not self._end_tokens.isdisjoint(output.token_ids)
        kind = "word" if word else "eos" if is_over else "limit"
        ending: Json = {"stop": True, "stop_type": kind, "stopping_word": word}
        ending |= {"model": self._model, "seed": finish.seed, "truncated": self._truncated}
        return (
            ending | {"tokens_cached": finish.usage.cached_tokens, "timings": _timings(finish)} | finish_extras(finish)
        )

    def _chosen(self, answer: Json) -> Json:
        """Each of `response_fields` stands under its whole path, and one that the answer lacks is left out."""
        if not self._body.response_fields:
            return answer
        chosen = {}
        for path in self._body.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), answer)
        return chosen


def _timings(finish: Finish) -> Json:
    usage, timing = finish.usage, finish.timing
    phases = {
        "prompt": (usage.prompt_tokens - usage.cached_tokens, timing.first_token_ms - timing.queue_ms),
        "predicted": (usage.completion_tokens, timing.total_ms - timing.first_token_ms),
    }
    timings: Json = {"cache_n": usage.cached_tokens}
    for phase, (tokens, ms) in phases.items():
        timings |= {f"{phase}_n": tokens, f"{phase}_ms": round(ms, 2)}
        timings[f"{phase}_per_token_ms"] = round(ms / tokens, 2) if tokens else 0.0
        timings[f"{phase}_per_second"] = round(1000 * tokens / ms, 2) if ms else 0.0
    return timings
