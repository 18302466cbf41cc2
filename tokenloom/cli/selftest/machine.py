"""What a bug report needs to know of the machine. None of it needs torch, which may be what is broken."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from tokenloom.host import free_memory, usable_cores

_PACKAGES = ("tokenloom", "torch", "triton", "transformers", "numpy")
_CARD_FIELDS = "name,driver_version,memory.total,memory.used,power.limit,compute_mode"  # and no serial number


def describe() -> dict[str, str]:
    system = " ".join([platform.system(), re.split(r"[^\d.]", platform.release())[0], *platform.libc_ver()])
    return {
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "system": f"{system}, Python {platform.python_version()}",
        "CPU": f"{_processor()}, {usable_cores()} usable cores, {free_memory() / 1e9:.1f} GB free",
        "C compiler": "found" if any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))) else "none",
        "nvidia-smi": "; ".join(cards()) or "lists no card",
    }


def cards() -> list[str]:
    """As the driver lists them, whatever torch finds."""
    command = ["nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv,noheader"]
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        listing = process.communicate(timeout=5)[0]
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait, since a process inside a stuck driver cannot die
        return []
    return [] if process.returncode else listing.splitlines()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.is_file() else None
    return f"{model[1]} ({platform.machine()})" if model else platform.machine()
