"""Builds for CPUs with integer dot products give the bits of the plain build. `make test-arm` runs this for Arm."""

import ctypes
import shutil
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tests.kernels.test_cpu import Attender, attention_case
from tests.kernels.test_matrices import FORMATS, linear, projection, rows, runner
from tokenloom.kernels.cpu import instruction_sets, native
from tokenloom.kernels.step import Chunk


def results(build):
    """Of every format and every loop: each count of rows in a tile, a few tiles, and enough to unpack for."""
    torch.manual_seed(0)
    table, parts = rows(49, 330), [linear(16, 330, form) for form in FORMATS]
    table.weight[::2, ::97] *= 300  # so that the spans of a superblock differ
    table.weight[1], table.weight[3] = 1, -1  # with the codes below, the largest sums
    for part, form in zip(parts, FORMATS, strict=True):
        if "FP8" not in form:
            part.weight.codes[0], part.weight.codes[1] = 0, 2**part.weight.bits - 1
    ops = OnTensors(build, torch.bfloat16, 1)
    run, widened = projection(ops, table, parts), projection(OnTensors(build, torch.float32, 1), table, parts)
    products = [run((0, range(count))) for count in (1, 2, 3, 4, 5, 6, 7, 8, 49)] + [widened((0, range(7)))]
    looked_up = [runner(ops, part, lambda batch, x: x)((0, range(16))) for part in parts]
    attend = Attender(ops, *attention_case(heads=1, kv_heads=1, size=40))
    attended = [attend(Chunk(0, range(28), *ends, [0, 1])) for ends in pairwise(accumulate(range(8)))]
    return torch.cat([each.flatten() for each in products + looked_up + attended])


def assert_equal_bits(builds, monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", lambda: builds)
    monkeypatch.setattr("tokenloom.kernels.cpu.threads._pools", {})  # a pool that is alive may be of another build
    first, *others = map(results, builds)
    assert all(other.equal(first) for other in others)


@pytest.mark.parametrize("isa", instruction_sets() or ["the extension is missing"])
def test_every_build_of_an_instruction_set_gives_the_same_bits(isa, monkeypatch):
    builds = {name: build for name, build in native.builds().items() if build.name.decode() == isa}
    if len(builds) < 2:
        pytest.skip("this CPU runs one build of it")
    assert_equal_bits(builds, monkeypatch)


def test_the_avx_vnni_build_gives_the_same_bits_under_emulation(tmp_path, monkeypatch):
    if "avx2" not in native.builds() or "avx2_vnni" in native.builds():
        pytest.skip("for a CPU with AVX2 and no AVX-VNNI")
    if sys.platform != "linux" or not (shutil.which("cc") and shutil.which("nm")):
        pytest.skip("needs Linux and a C compiler")
    # The library offers only the builds that this CPU runs, so its symbols must say where the other is.
    listing = subprocess.check_output(["nm", "--defined-only", native.library()._name], text=True)
    places = {name: int(place, 16) for place, _, name in map(str.split, listing.splitlines())}
    if "avx2_vnni" not in places:
        pytest.skip("the compiler was too old for that build")
    plain = native.builds()["avx2"]
    vnni = native.Isa.from_address(ctypes.addressof(plain) + places["avx2_vnni"] - places["avx2"])
    source, built = Path(__file__).with_name("avx_vnni.c"), tmp_path / "avx_vnni.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
    emulator = ctypes.CDLL(str(built))
    emulator.start()
    try:
        assert vnni.build == b"avx2_vnni"
        assert_equal_bits({"avx2": plain, "avx2_vnni": vnni}, monkeypatch)
    finally:
        emulator.stop()
