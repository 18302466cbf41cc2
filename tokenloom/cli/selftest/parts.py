"""The self-test's checks, by part. This is the module that its workers run."""

import os
from dataclasses import replace
from functools import partial

import torch

from tokenloom.cli.selftest import answers, machine, operations, speed
from tokenloom.cli.selftest.cases import CASES, CONTEXT
from tokenloom.cli.selftest.report import Finding
from tokenloom.cli.selftest.shapes import SMALL_MODELS
from tokenloom.cli.selftest.worker import Check, Suite, work
from tokenloom.config import EngineConfig
from tokenloom.host import usable_cores
from tokenloom.kernels.choose import choose_device, choose_kernels

_MOST_LANES = 4  # each holds a CUDA context


def resolve(given: EngineConfig) -> EngineConfig:
    """With the device and the kernels named, so that no server can quietly fall back on others."""
    if choose_device(given).type == "cuda" and given.kernels in ("auto", "triton"):
        return replace(given, device="cuda", kernels="triton")
    kernels = choose_kernels(given, torch.bfloat16, CONTEXT)
    return replace(given, device=choose_device(given).type, kernels=kernels.name)


def suite_of(given: EngineConfig, config: EngineConfig, checks: dict[str, dict[str, Check]]) -> Suite:
    """`config` is what `resolve` made of `given`."""
    torch.set_num_threads(config.threads or usable_cores())
    facts = {"tested": f"the {config.kernels} kernels on the CPU, with --threads {torch.get_num_threads()}"}
    if config.device == "cpu":
        return Suite(checks, facts, _start_findings(given, config), 1, lambda: None)
    card = torch.cuda.get_device_properties()
    size = f"sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors, CUDA {torch.version.cuda}"
    facts = {"tested": f"the {config.kernels} kernels on {card.name} ({size})"}
    # Most of a first run's time goes on compiling, which uses one core for each process.
    return Suite(checks, facts, _start_findings(given, config), min(_MOST_LANES, usable_cores()), _recover_card)


def _start_findings(given: EngineConfig, config: EngineConfig) -> list[Finding]:
    """A test that passes on something else than the user meant would mislead."""
    problems = []
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if (given.device, config.device) == ("auto", "cpu") and not hidden and machine.cards():
        problem = f"nvidia-smi lists a card, and torch {torch.__version__} finds none, so the CPU is tested"
        problems.append(Finding("device", "failed", f"{problem}. Install a CUDA build of torch, or give --device cpu."))
    if (given.kernels, config.kernels) == ("auto", "reference"):
        problem = "The C kernels are not built, or not for this CPU. Install tokenloom again, with a C compiler."
        problems.append(Finding("kernels", "failed", problem))
    return problems or [Finding("device", "passed", f"{config.device}, with the {config.kernels} kernels")]


def _recover_card() -> None:
    """After a bad address, CUDA raises in every later call of the process."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _suite(given: EngineConfig) -> Suite:
    config = resolve(given)
    kernels: dict[str, Check] = {"sampler": partial(operations.check_sampler, config)}
    kernels |= {name: partial(operations.check_case, name, config) for name in CASES}
    if config.kernels == "reference":
        kernels = {"none": lambda: [Finding("every check", "warning", "the reference is not compared with itself")]}
    checks: dict[str, dict[str, Check]] = {
        "kernels": kernels,
        "server": {name: partial(answers.check_server, name, config) for name in SMALL_MODELS},
        "speed": {"dense": partial(speed.check_speed, config)},
    }
    return suite_of(given, config, checks)


if __name__ == "__main__":
    work(_suite)
