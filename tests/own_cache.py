"""A plugin for every run of pytest, so that no test and no server of a test writes to the user's weight cache."""

import os
import shutil
import tempfile
from pathlib import Path


def pytest_configure(config):
    """Other programs' caches stay the real ones, through links."""
    real, own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"), tempfile.mkdtemp(prefix="caches-")
    for each in real.glob("*"):
        if each.name != "tokenloom":
            Path(own, each.name).symlink_to(each)
    os.environ.setdefault("HF_HOME", str(real / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = own
    os.environ.pop("TOKENLOOM_WEIGHT_CACHE_DIR", None)
    config.add_cleanup(lambda: shutil.rmtree(own))
