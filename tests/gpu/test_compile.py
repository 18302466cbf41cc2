"""The interpreter accepts code that the compiler does not, and knows nothing of shared memory or registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tests.gpu.ahead import TESTED
from tokenloom.kernels.cuda import attention, experts, latent, products, recurrent, rows, sampler, widening

# The most that one program may ask for. sm_86 and sm_89 are compiled as sm_80 is, and allow less.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    jobs = {sm: subprocess.Popen([sys.executable, "-m", "tests.gpu.ahead", str(sm)], **options) for sm in SHARED_MEMORY}
    lines = {sm: job.communicate()[0].splitlines() for sm, job in jobs.items()}
    assert [job.returncode for job in jobs.values()] == [0, 0]
    return {sm: [json.loads(line) for line in lines[sm]] for sm in jobs}


@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_in_shared_memory(compiled, sm):
    sources = {
        module: Path(module.__file__).read_text()
        for module in (attention, experts, latent, products, recurrent, rows, sampler, widening)
    }
    launched = {
        name
        for module, source in sources.items()
        for name, value in vars(module).items()
        if isinstance(value, triton.KernelInterface) and f"{name}[" in source
    }
    assert {kernel["kernel"] for kernel in compiled[sm]} == launched
    assert [kernel for kernel in compiled[sm] if kernel["shared"] > SHARED_MEMORY[sm]] == []


def test_a_step_of_a_new_size_never_waits_for_the_compiler(compiled):
    assert [kernel for kernels in compiled.values() for kernel in kernels if kernel["case"] == "other sizes"] == []


@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_no_kernel_spills_registers_at_a_real_models_shape(compiled, sm):
    assert [kernel for kernel in compiled[sm] if kernel["spilled"]] == []


@pytest.mark.parametrize("sm", SHARED_MEMORY)
@pytest.mark.parametrize("case", [case for case in TESTED if case.endswith("attention")])
def test_prompts_and_decoding_attend_with_the_same_instruction_and_layout(compiled, sm, case):
    prefill, decode = [each["order"] for each in compiled[sm] if (each["case"], each["kernel"]) == (case, "_attend")]
    assert prefill == decode
    assert ("versionMajor = 3" in prefill) == (sm == 90 and not case.startswith(("Gemma 4", "GLM")))


@pytest.mark.parametrize("sm", SHARED_MEMORY)
@pytest.mark.parametrize(
    "case", ["Llama 3 8B: bfloat16", "Llama 3 8B: int4", "Llama 3 8B: bfloat16, split", "Llama 3 8B: int4, split"]
)
def test_every_tile_of_a_product_sums_with_the_same_instruction_and_layout(compiled, sm, case):
    first, *others = [each["order"] for each in compiled[sm] if (each["case"], each["kernel"]) == (case, "_multiply")]
    assert first
    assert others == [first] * 2
