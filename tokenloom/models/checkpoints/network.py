"""A checkpoint as one of transformers' networks, for the fallback."""

import itertools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.pretrained import Pretrained
from tokenloom.models.checkpoints.stored import dense, one_line

logger = logging.getLogger(__name__)

_FIRST_EXPERT = ".0.gate_up_proj.weight"


def read_network(checkpoint: Checkpoint, loader: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """`loader` is an auto class, such as AutoModelForCausalLM. Like the decoder, it must read every tensor."""
    if getattr(checkpoint.config, "rope_frequency_divisors", None):
        raise StartupError(f"{checkpoint.name} holds rope_freqs.weight, which the fallback cannot apply.")
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    network, report = _load(checkpoint, loader, options, device)
    if report["missing_keys"]:
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise StartupError(f"The weight {name} has shape {tuple(stored)}, and the config implies {tuple(expected)}.")
    checkpoint.refuse_unread(report["unexpected_keys"])
    result: nn.Module = network.eval().to(device)
    return result


def _load(checkpoint: Checkpoint, loader: Any, options: dict[str, Any], device: torch.device) -> Any:
    files = checkpoint.format
    if not isinstance(files, Pretrained):
        return _from_tensors(checkpoint, loader, options, {})
    if files.unread_scheme:
        return _by_transformers_quantizer(checkpoint, files, loader, options)
    checkpoint.refuse_unscaled(name for name in checkpoint.names() if name.endswith(".weight"))
    # On a GPU, transformers can keep quantized weights small, if their makers' package is installed.
    quantized = files.quantized
    misread = checkpoint.has_adapters or files.quantized_aside or files.has_stale_copies
    if not (misread or (quantized and device.type == "cpu")):
        checkpoint.refuse_damaged_weights()
        try:
            return loader.from_pretrained(files.source.name, **options, **files.options)
        except ImportError:
            if not quantized:
                raise
    return _from_tensors(checkpoint, loader, options, {"trust_remote_code": files.trust_remote_code})


def _by_transformers_quantizer(checkpoint: Checkpoint, files: Pretrained, loader: Any, options: dict[str, Any]) -> Any:
    if checkpoint.has_adapters:
        raise StartupError(f"{checkpoint.name} is quantized by {files.unread_scheme}, which takes no adapters.")
    refusal = f"{checkpoint.name} is quantized by {files.unread_scheme}, which tokenloom does not read."
    if files.quantized_aside:
        raise StartupError(refusal)
    checkpoint.refuse_damaged_weights()
    try:
        network, report = loader.from_pretrained(files.source.name, **options, **files.options)
    except Exception as error:
        raise StartupError(f"{refusal} Nor does transformers: {one_line(error)}") from error
    if getattr(network, "hf_quantizer", None) is None or any(report.values()):
        raise StartupError(refusal)
    return network, report


def _from_tensors(checkpoint: Checkpoint, loader: Any, options: dict[str, Any], trust: dict[str, bool]) -> Any:
    if checkpoint.is_quantized():
        logger.warning("The fallback widens quantized weights to %s in memory.", str(options["dtype"]).split(".")[1])
    with checkpoint.showing_progress():
        # Dense weights stay as they are stored, since the network knows which of them it must keep in float32.
        read = ((name, checkpoint.weight(name)) for name in checkpoint.names())
        tensors = {name: each if isinstance(each, Tensor) else dense(each).to(options["dtype"]) for name, each in read}
    _stack_experts(tensors, transposed=checkpoint.config.model_type == "gpt_oss")
    with torch.device("meta"):
        skeleton = loader.from_config(checkpoint.config, **trust)
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=tensors, **options)


def _stack_experts(tensors: dict[str, Tensor], *, transposed: bool) -> None:
    """Quantized stacks of experts are read one expert at a time, and transformers wants them whole again."""
    for prefix in [name.removesuffix(_FIRST_EXPERT) for name in tensors if name.endswith(_FIRST_EXPERT)]:
        count = next(n for n in itertools.count() if f"{prefix}.{n}.gate_up_proj.weight" not in tensors)
        for stack in ("gate_up_proj", "down_proj"):
            weights = [tensors.pop(f"{prefix}.{n}.{stack}.weight") for n in range(count)]
            tensors[f"{prefix}.{stack}"] = torch.stack([weight.T if transposed else weight for weight in weights])
            if f"{prefix}.0.{stack}.bias" in tensors:
                biases = [tensors.pop(f"{prefix}.{n}.{stack}.bias") for n in range(count)]
                tensors[f"{prefix}.{stack}_bias"] = torch.stack(biases)


def read_adapters(checkpoint: Checkpoint, network: nn.Module) -> dict[nn.Module, dict[int, LowRank]]:
    """For each module that an adapter changes, what each adapter adds to its weight."""
    found = {}
    for name, module in network.named_modules():
        transposed = type(module).__name__ == "Conv1D"
        if transposed or isinstance(module, nn.Linear | nn.Embedding):
            shape = tuple(module.get_parameter("weight").shape)[:: -1 if transposed else 1]
            if terms := checkpoint.adapters(f"{name}.weight"):
                if any((len(term.b), term.a.shape[1]) != shape for term in terms.values()):
                    raise StartupError(f"An adapter is for another model: {name} has the shape {shape}.")
                found[module] = terms
    checkpoint.refuse_unapplied_adapters()
    return found
