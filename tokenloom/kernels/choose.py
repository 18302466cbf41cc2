"""Which kernels serve, given the settings and the machine."""

import logging

import torch

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.host import usable_cores
from tokenloom.kernels import cpu
from tokenloom.kernels.cuda.card import Card, CardKernels
from tokenloom.kernels.cuda.kernels import CudaKernels
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.weights import precision_of

logger = logging.getLogger(__name__)


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} finds no GPU.")
    return torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")


def choose_kernels(config: EngineConfig, dtype: torch.dtype, context: int) -> AnyKernels:
    """The fastest kernels that can honour the settings, for sequences of up to `context` positions."""
    device = choose_device(config)
    if config.kernels == "reference":
        return reference_kernels(config, dtype)
    if device.type == "cuda":
        if config.kernels not in ("auto", "triton"):
            raise StartupError(f"--kernels {config.kernels} is for a CPU. Leave it out, or give --device cpu.")
        return CudaKernels(_card(config, device), dtype, config, context)
    available = cpu.instruction_sets()
    if config.kernels != "auto" and config.kernels not in available:
        raise StartupError(f"--kernels {config.kernels}: this machine runs {', '.join([*available, 'reference'])}.")
    if not available:
        logger.warning("The C kernels are not built, or not for this CPU, so the slower torch reference serves.")
        return reference_kernels(config, dtype)
    name = available[0] if config.kernels == "auto" else config.kernels
    threads = config.threads or usable_cores()
    return cpu.CpuKernels(
        name, precision_of(dtype), threads, config.quantize, keep_float32=config.dtype == "auto", pin=config.pin_threads
    )


def reference_kernels(config: EngineConfig, dtype: torch.dtype, device: torch.device | None = None) -> ReferenceKernels:
    for option, asked in (("--quantize", config.quantize), ("--deterministic", config.deterministic)):
        if asked:
            raise StartupError(f"{option} needs tokenloom's own kernels, and this model would run on torch's.")
    device = device or choose_device(config)
    if device.type == "cuda":
        return CardKernels(_card(config, device), dtype)
    torch.set_num_threads(config.threads or usable_cores())
    return ReferenceKernels(device, dtype)


def card_memory(config: EngineConfig) -> int:
    """Bytes that the GPU still has, within --gpu-memory-fraction."""
    card = _card(config, torch.device("cuda"))
    return max(0, card.room(card.memory()))


def _card(config: EngineConfig, device: torch.device) -> Card:
    if config.threads:
        torch.set_num_threads(config.threads)
    return Card(device, config.gpu_memory_fraction)
