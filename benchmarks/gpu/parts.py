"""One part of the benchmark. This is the module that the self-test's workers run for it."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.gpu.crowds import Crowd
from benchmarks.gpu.plan import PLAN, Run
from tokenloom.cli.selftest.answers import attempts, repeats, start_server, started
from tokenloom.cli.selftest.models import Costs, checkpoint
from tokenloom.cli.selftest.parts import resolve, suite_of
from tokenloom.cli.selftest.report import Finding
from tokenloom.cli.selftest.speed import Limits, OneUser
from tokenloom.cli.selftest.worker import Suite, attempt, work
from tokenloom.config import EngineConfig

STEADY_SHARE = 0.7  # of the rate at which the crowd was answered

Rates = dict[str, float]  # tokens a second, by load


def measure(run: Run, config: EngineConfig) -> Iterator[Finding]:
    limits, baseline = Limits.measure(config.device), {}
    yield limits.finding()
    with checkpoint(run.shape, config.device) as folder:
        for flags in dict.fromkeys([(), run.flags]):
            name, rates = " ".join(flags) or "default", {}
            yield from attempt(name, partial(_serve, name, run, folder, flags, config, limits, rates, baseline))
            baseline = rates


def _serve(name, run, folder, flags, config, limits, rates: Rates, baseline: Rates) -> Iterator[Finding]:
    """Fills in `rates`. The baseline is that of the same model without flags."""
    work, costs = run.work, Costs.of(run.shape)
    running = ["--max-running", str(work.users)] if work.users else []
    with start_server(folder, config, "--no-speculation", *running, *flags) as server:
        yield started(name, server)
        user, crowd = OneUser(server, costs, limits, work.rounds), Crowd(server, costs, limits, work)
        loads = {"decode": partial(user.decode, work.prompt, work.answer)}
        for prompt in work.long_prompts:
            loads[f"prefill of {prompt:,}"] = partial(user.prefill, prompt)
            loads[f"decode after {prompt:,}"] = partial(user.decode, prompt, work.answer)
        if work.users:
            loads |= {"a crowd": crowd.chats, "a crowd with a schema": crowd.schemas}

        def timed(what: str, load: Callable[[], tuple[float, str]], name: str) -> Iterator[Finding]:
            rates[what], share = load()
            ratio = f", and {rates[what] / baseline[what]:.2f}x the default" if what in baseline else ""
            yield Finding(name, "measured", f"{rates[what]:,.1f} tokens/s, which is {share}{ratio}")

        def steady(name: str) -> Iterator[Finding]:
            if "a crowd" in rates:
                yield Finding(name, "measured", crowd.steady(STEADY_SHARE * rates["a crowd"]))
            else:
                yield Finding(name, "not run", "it needs the crowd's rate")

        checks = {what: partial(timed, what, load) for what, load in loads.items()}
        if work.users:
            checks["steady arrivals"] = steady
        if "--no-deterministic" not in flags:
            checks["repeatable"] = partial(repeats, server, max(work.long_prompts), work.users // 4 or 8)
        yield from attempts(name, server, checks)


def _suite(given: EngineConfig) -> Suite:
    config = resolve(given)
    return suite_of(given, config, {name: {run.about: partial(measure, run, config)} for name, run in PLAN.items()})


if __name__ == "__main__":
    work(_suite)
