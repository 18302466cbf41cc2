"""Prometheus metrics. After the prefix, the names are vLLM's, so that dashboards carry over."""

import collections
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tokenloom.engine.output import Finish
from tokenloom.errors import GenerationError, LoadError, TokenloomError
from tokenloom.runtime.offer import Offer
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
_COUNTERS = {
    "num_preemptions": ("preemptions", "Requests sent back to wait."),
    "prefix_cache_queries": ("cache_queries", "Prompt tokens looked up."),
    "prefix_cache_hits": ("cache_hits", "Prompt tokens found."),
    "prefix_cache_disk_hits": ("disk_hits", "Those of them that came from the disk."),
    "spec_decode_num_draft_tokens": ("drafted", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("accepted", "Drafted tokens kept."),
    "model_loads": ("loads", "Times that the model was loaded."),
    "model_unloads": ("unloads", "Times that it was unloaded."),
    "model_load_failures": ("load_failures", "Loads that failed."),
}
_KEY_COUNTERS = {
    "requests": "POST requests of each key.",
    "rate_limited": "Requests refused because of the key's own limits.",
    "prompt_tokens": "Prompt tokens of each key's admitted requests.",
    "generation_tokens": "New tokens of each key.",
}


def failure_reason(error: TokenloomError) -> str:
    """One of a fixed few words, so that no client can add a label."""
    return error.code if isinstance(error, GenerationError | LoadError) else _REASONS.get(error.status, _REASONS[400])


class _Histogram:
    """The library's takes one value at a time, and a step has one for each of its streams."""

    def __init__(self, name: str, about: str, bounds: tuple[float, ...] = _SECONDS) -> None:
        self.name, self.about, self._bounds = f"tokenloom_{name}", about, (*bounds, float("inf"))
        self._counts, self._sum, self._created = [0] * len(self._bounds), 0.0, time.time()
        self._lock = threading.Lock()

    def observe(self, amount: float, count: int = 1) -> None:
        with self._lock:
            self._counts[bisect_left(self._bounds, amount)] += count
            self._sum += amount * count

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
            family = HistogramMetricFamily(self.name, self.about, buckets, self._sum)
        family.add_sample(f"{self.name}_created", {}, self._created)
        yield family


class ModelMetrics:
    """What is counted as one model's requests come and go."""

    def __init__(self) -> None:
        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"tokenloom_{name}", about, labels, registry=None)

        self.first_token = _Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = _Histogram("inter_token_latency_seconds", "Between one output of a request and its next.")
        self.latency = _Histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = _Histogram("request_queue_time_seconds", "From arrival to the first step.")
        self.iteration_tokens = _Histogram("iteration_tokens", "Tokens in a step.", tuple(2**i for i in range(14)))
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that produced output.")
        self.generation_tokens = counter("generation_tokens", "New tokens.")
        self.success = counter("request_success", "Answers completed.", "finished_reason")
        self.failure = counter("request_failure", "Requests refused, failed or abandoned.", "reason")
        for reason in ("stop", "length"):
            self.success.labels(reason)
        for reason in (*_REASONS.values(), GenerationError.code, LoadError.code):
            self.failure.labels(reason)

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
        for each in vars(self).values():
            yield from each.collect()


def merged(label: str, parts: Mapping[str, Iterable[Metric]]) -> Iterable[Metric]:
    """Several sets of the same metrics as one, told apart by a label."""
    families: dict[str, Metric] = {}
    for value, metrics in parts.items():
        for metric in metrics:
            family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            for sample in metric.samples:
                family.add_sample(sample.name, sample.labels | {label: value}, sample.value)
    return families.values()


class Metrics(Collector):
    """With several models, what belongs to one has the label `model_name`."""

    def __init__(self, keys: Iterable[Key], models: Registry) -> None:
        self._keys, self._models = list(keys), models
        self._by_model = {offer: ModelMetrics() for offer in models.offers.values()}
        # Requests that are refused before their model is known.
        self._nameless = ModelMetrics() if models.several else next(iter(self._by_model.values()))
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector("tokenloom", registry=self.registry)

    def of(self, offer: Offer | None) -> ModelMetrics:
        return self._by_model[offer] if offer else self._nameless

    def collect(self) -> Iterator[Metric]:
        if self._keys:
            yield from self._by_key()
        parts = {offer.name: [*own.collect(), *self._state(offer)] for offer, own in self._by_model.items()}
        if self._models.several:
            yield from merged("model_name", parts | {"": list(self._nameless.failure.collect())})
        else:
            yield from next(iter(parts.values()))

    def _state(self, offer: Offer) -> Iterator[Metric]:
        """What the engine and the registry count anyway is read at a scrape, and costs a step nothing."""
        if not self._models.started:
            return
        worker = runtime.worker if (runtime := offer.runtime) else None
        stats = engine.stats() if worker and (engine := worker.running_engine) else None
        for name, about, value in (
            ("num_requests_running", "Requests in the batch.", stats.running if stats else 0),
            ("num_requests_waiting", "Requests in the queue.", len(offer.waiters) + (worker.waiting if worker else 0)),
            ("kv_cache_usage_perc", "Share held by live requests.", stats.cache_usage if stats else 0),
            ("model_loaded", "1 while the model is in memory.", int(runtime is not None)),
        ):
            yield GaugeMetricFamily(f"tokenloom_{name}", about, value)
        counts = self._models.counts(offer)
        for name, (field, about) in _COUNTERS.items():
            yield CounterMetricFamily(f"tokenloom_{name}", about, counts[field])
        yield CounterMetricFamily("tokenloom_model_load_seconds", "Time spent loading.", offer.load_seconds)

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
