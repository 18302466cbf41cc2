"""The checks pass on sound kernels and servers, and each fails on the fault that it is there for."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.server.serving import serving
from tokenloom.cli.selftest import answers, machine, operations, parts, speed
from tokenloom.cli.selftest.cases import CASES
from tokenloom.cli.selftest.models import Costs, checkpoint
from tokenloom.cli.selftest.shapes import SMALL_MODELS
from tokenloom.cli.served import Served
from tokenloom.config import EngineConfig
from tokenloom.errors import TokenloomError
from tokenloom.kernels import cpu
from tokenloom.kernels.comparing import MismatchError

CPU = EngineConfig(device="cpu", threads=1)


def test_the_command_checks_every_kernel_and_writes_its_report(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("selftest", "--only", "kernels", "--device", "cpu", "--threads", 1, "--json")
    assert result.code == 0, result.err
    found = json.loads(result.out)
    assert found["passed"] and [*found["parts"]] == ["start", "kernels"]
    assert [each["name"] for each in found["parts"]["kernels"]] == ["sampler", *CASES]
    assert [each.name for each in tmp_path.iterdir()] == ["tokenloom-selftest.md"]
    assert (tmp_path / "tokenloom-selftest.md").read_text().count("| passed |") == len(CASES) + 2


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        (["--only", "kernel"], 2, "'kernels', 'server', 'speed'"),
        (["--seconds", "0"], 2, "--seconds"),
        (["--threads", "0"], 1, "--threads"),
        (["--output", "no/such/report.md"], 1, "Cannot write no/such/report.md"),
        (["--output", "."], 1, "is not a file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(command, arguments, code, named):
    result = command("selftest", *arguments)
    assert result.code == code and named in result.err and len(result.err.splitlines()) == 1


def test_every_operation_has_a_case():
    source = Path(operations.__file__).with_name("cases.py").read_text()
    names = [name for name, each in vars(cpu.CpuKernels).items() if callable(each) and name[0] != "_"]
    missing = {name for name in names[names.index("embed") :] if f"ops.{name}(" not in source}
    assert missing == {"outputs", "sample"}  # every server runs the one, and the other has its own check


def spoil(monkeypatch, change):
    compile_stage = cpu.CpuKernels.compile_stage

    def spoiled(kernels, forward, widths):
        run = compile_stage(kernels, forward, widths)
        return lambda step, *inputs: change(run(step, *inputs).copy())

    monkeypatch.setattr(cpu.CpuKernels, "compile_stage", spoiled)


@pytest.mark.parametrize(("factor", "named"), [(1.1, "row 44 .* is off by 10"), (float("nan"), "row 44 .* nan")])
def test_one_wrong_row_of_a_long_chunk_fails(monkeypatch, factor, named):
    def change(rows):
        rows[3:4] *= factor if len(rows) > 100 else 1
        return rows

    spoil(monkeypatch, change)
    with pytest.raises(MismatchError, match=named):
        next(operations.check_case("convolution", CPU))


def test_a_last_bit_that_depends_on_the_step_fails(monkeypatch):
    spoil(monkeypatch, lambda rows: (rows.view("int32") ^ (len(rows) == 1)).view("float32"))
    with pytest.raises(MismatchError, match="2 of 600 rows have other bits"):
        next(operations.check_case("convolution", CPU))


def test_a_pass_on_something_else_than_was_meant_is_a_failure(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(machine, "cards", lambda: ["NVIDIA H100"])
    monkeypatch.setattr(cpu, "instruction_sets", list)

    def failed(given):
        findings = parts.suite_of(given, parts.resolve(given), {}).findings
        return [each.name for each in findings if each.status == "failed"]

    assert failed(replace(CPU, device="auto")) == ["device", "kernels"]
    assert failed(replace(CPU, kernels="reference")) == []


def test_weights_that_the_disk_cannot_hold_are_refused(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TokenloomError, match="TMPDIR"), checkpoint(SMALL_MODELS["dense"], "cpu"):
        pass


@pytest.fixture(scope="module")
def hybrid():
    with checkpoint(SMALL_MODELS["hybrid with experts"], "cpu") as folder, serving(folder, threads=1) as running:
        yield Served(running.url, None, Path(folder, "no.log")), folder


def test_a_sound_server_passes(hybrid):
    server, folder = hybrid
    found = [*answers.matches_transformers(server, folder, ""), *answers.keeps_schema(server, "")]
    found += answers.repeats(server, 300, 2, "")
    assert [each.status for each in found] == ["passed"] * 3 and "drafted tokens" in found[-1].summary


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 1}, {"rope_parameters": {"rope_theta": 50.0}}])
def test_a_server_that_computes_another_model_fails(hybrid, tmp_path, change):
    server, folder = hybrid
    config = Path(shutil.copytree(folder, tmp_path / "other"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(MismatchError, match="off transformers'"):
        next(answers.matches_transformers(server, str(config.parent), ""))


def test_a_last_digit_that_depends_on_the_load_fails(hybrid, monkeypatch):
    server, call = hybrid[0], hybrid[0].json

    def spoiled(path, body=None):
        answer = call(path, body)
        if body and body.get("cache_salt") == "loaded 1":
            answer["logprobs"][5] *= 1 + 2**-23
        return answer

    monkeypatch.setattr(server, "json", spoiled)
    with pytest.raises(MismatchError, match=r"17 tokens, beside 2 users, .* token 5"):
        next(answers.repeats(server, 50, 2, ""))


def test_shares_are_the_work_that_was_needed_over_the_limits():
    class Steady:
        def json(self, path, body=None):
            return {"vocabulary_size": 9, "quantize": None, "timing": {"first_token_ms": 500, "total_ms": 2500}}

    costs = Costs(body=10**9, head=0, layers=2, attending=1, queries=0, cached=0, state=0)
    user = speed.OneUser(Steady(), costs, speed.Limits(bandwidth=4e11, flops=1e12))
    assert user.decode(10, 101) == (50, "100.0 GB/s, 25% of the bandwidth")
    assert user.prefill(99) == (198, "200 GFLOP/s, 20% of the arithmetic")
