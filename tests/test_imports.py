"""What the import rules cannot see: which imports really run."""

import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
sys.modules["torch"] = sys.modules["transformers"] = None
import tokenloom.kernels.cpu
for name in ("chat", "constraints", "engine", "sampling", "tokenizer"):
    package = importlib.import_module(f"tokenloom.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
"""


def test_all_that_a_request_runs_on_the_c_kernels_imports_without_torch_or_transformers():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
