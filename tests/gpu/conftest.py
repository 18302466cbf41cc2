"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise pytest.UsageError("Triton was imported before its interpreter was chosen. Run `make test-gpu`.")
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from tests.gpu.interpreter import adjust

    adjust()

# A rented GPU machine may have none of these, so nothing here may come to need them.
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "pydantic", "llguidance", "psutil"]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
