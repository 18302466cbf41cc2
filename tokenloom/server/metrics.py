"""Prometheus metrics. After the prefix, the names are vLLM's, so that dashboards carry over."""

import collections
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tokenloom.engine.output import Finish
from tokenloom.errors import GenerationError, TokenloomError
from tokenloom.runtime.registry import Registry
from tokenloom.server.access import Key

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_REASONS = {
    400: "invalid_request",
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    408: "timeout",
    413: "too_large",
    429: "overloaded",
    499: "aborted",
    500: "internal_error",
    503: "unavailable",
}
_ENGINE_COUNTERS = {
    "num_preemptions": ("preemptions", "Requests sent back to wait."),
    "prefix_cache_queries": ("cache_queries", "Prompt tokens looked up."),
    "prefix_cache_hits": ("cache_hits", "Prompt tokens found."),
    "spec_decode_num_draft_tokens": ("drafted", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("accepted", "Drafted tokens kept."),
}
_KEY_COUNTERS = {
    "requests": "POST requests of each key.",
    "rate_limited": "Requests refused because of the key's own limits.",
    "prompt_tokens": "Prompt tokens of each key's admitted requests.",
    "generation_tokens": "New tokens of each key.",
}


def failure_reason(error: TokenloomError) -> str:
    """One of a fixed few words, so that no client can add a label."""
    return error.code if isinstance(error, GenerationError) else _REASONS.get(error.status, _REASONS[400])


class _Histogram(Collector):
    """The library's takes one value at a time, and a step has one for each of its streams."""

    def __init__(self, name: str, about: str, bounds: tuple[float, ...]) -> None:
        self._name, self._about, self._bounds = name, about, (*bounds, float("inf"))
        self._counts, self._sum, self._created = [0] * len(self._bounds), 0.0, time.time()
        self._lock = threading.Lock()

    def observe(self, amount: float, count: int = 1) -> None:
        with self._lock:
            self._counts[bisect_left(self._bounds, amount)] += count
            self._sum += amount * count

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
            family = HistogramMetricFamily(self._name, self._about, buckets, self._sum)
        family.add_sample(f"{self._name}_created", {}, self._created)
        yield family


class Metrics(Collector):
    def __init__(self, keys: Iterable[Key], models: Registry) -> None:
        self._keys, self._models = list(keys), models
        self.registry = CollectorRegistry()

        def histogram(name: str, about: str, buckets: tuple[float, ...] = _SECONDS) -> _Histogram:
            self.registry.register(made := _Histogram(f"tokenloom_{name}", about, buckets))
            return made

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"tokenloom_{name}", about, labels, registry=self.registry)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = histogram("inter_token_latency_seconds", "Between one output of a request and its next.")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self.iteration_tokens = histogram("iteration_tokens", "Tokens in a step.", tuple(2**i for i in range(14)))
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that produced output.")
        self.generation_tokens = counter("generation_tokens", "New tokens.")
        self.success = counter("request_success", "Answers completed.", "finished_reason")
        self.failure = counter("request_failure", "Requests refused, failed or abandoned.", "reason")
        for reason in ("stop", "length"):
            self.success.labels(reason)
        for reason in (*_REASONS.values(), GenerationError.code):
            self.failure.labels(reason)
        self.registry.register(self)
        ProcessCollector("tokenloom", registry=self.registry)

    def stepped(self, now: float, tokens: int, previous: list[float]) -> None:
        """Count a step's outputs. `previous` holds when each answer last grew, which for most is the step before."""
        self.generation_tokens.inc(tokens)
        for before, count in collections.Counter(previous).items():
            if before:
                self.inter_token.observe(now - before, count)

    def ended(self, outcome: str, finishes: list[Finish]) -> None:
        """Count a request once it is over: an answer that never reached its client is no success."""
        if outcome != "ok":
            self.failure.labels(outcome).inc()
            return
        for finish in finishes:
            self.success.labels(finish.finish_reason).inc()
            self.latency.observe(finish.timing.total_ms / 1000)
            self.queue_time.observe(finish.timing.queue_ms / 1000)

    def collect(self) -> Iterator[Metric]:
        """What the engine counts anyway is read at a scrape, and costs a step nothing."""
        if self._keys:
            yield from self._by_key()
        if not (workers := [runtime.worker for runtime in self._models.loaded.values()]):
            return
        stats = [worker.engine.stats() for worker in workers]
        for name, about, value in (
            ("num_requests_running", "Requests in the batch.", sum(each.running for each in stats)),
            ("num_requests_waiting", "Requests in the queue.", sum(worker.waiting for worker in workers)),
            ("kv_cache_usage_perc", "Share held by live requests.", max(each.cache_usage for each in stats)),
        ):
            yield GaugeMetricFamily(f"tokenloom_{name}", about, value)
        for name, (field, about) in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(f"tokenloom_{name}", about, sum(getattr(each, field) for each in stats))

    def _by_key(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
            name: CounterMetricFamily(f"tokenloom_key_{name}", about, labels=["key"])
            for name, about in _KEY_COUNTERS.items()
        }
        families["open"] = GaugeMetricFamily("tokenloom_key_requests_open", "Requests under way.", labels=["key"])
        for name, family in families.items():
            for key in self._keys:
                family.add_metric([key.label], getattr(key, name))
            yield family
