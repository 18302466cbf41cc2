"""Running any number of requests on the worker, from the caller's thread."""

import queue
from collections.abc import Generator, Sequence
from contextlib import closing

from tqdm.auto import tqdm

from tokenloom.chat import Turn
from tokenloom.engine.output import Output, join
from tokenloom.engine.pooling import PoolingRequest
from tokenloom.engine.request import Request
from tokenloom.engine.worker import Admission
from tokenloom.errors import OverloadedError
from tokenloom.runtime.runtime import Runtime

Work = Request | PoolingRequest | Turn


def whole_answers(runtime: Runtime, requests: Sequence[Work], progress: bool, unit: str = "prompt") -> list[Output]:
    """In the order of the requests."""
    parts: dict[int, list[Output]] = {}
    answers: dict[int, Output] = {}
    bar = tqdm(total=len(requests), unit=unit, disable=not progress)
    with bar, closing(outputs_of(runtime, requests)) as outputs:
        for index, output in outputs:
            parts.setdefault(index, []).append(output)
            if output.finish:
                answers[index] = join(parts.pop(index))
                bar.update()
    return [answers[index] for index in range(len(requests))]


def outputs_of(runtime: Runtime, requests: Sequence[Work]) -> Generator[tuple[int, Output], None, None]:
    """Each output with its request's index, as they come. Just enough are queued to keep the batch full."""
    inbox: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
    places: dict[int, Admission] = {}  # by index
    indices: dict[int, int] = {}  # by sequence
    queued = 0
    try:
        while queued < len(requests) or places:
            while queued < len(requests) and len(places) < 2 * runtime.policy.max_running:
                try:
                    places[queued] = runtime.worker.admit(1)
                except OverloadedError:
                    if not places:
                        raise
                    break
                work = requests[queued]
                sequence = runtime.intake.prepare(request_of(runtime, work) if isinstance(work, Turn) else work)
                indices[sequence.id] = queued
                places[queued].submit([sequence], inbox.put)
                queued += 1
            for output in inbox.get():
                if output.error:
                    raise output.error
                if output.finish:
                    places.pop(indices[output.id]).close()
                yield indices[output.id], output
    finally:
        for place in places.values():
            place.close()


def request_of(runtime: Runtime, asked: Request | Turn) -> Request:
    """A turn's pictures are decoded when it is about to run, so that a long list never holds all their pixels."""
    return runtime.chat.add_pictures(asked).request if isinstance(asked, Turn) else asked
