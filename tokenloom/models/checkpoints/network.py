"""A checkpoint as one of transformers' networks, for the fallback."""

import logging
from typing import Any

import torch
from torch import nn

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.pretrained import Pretrained
from tokenloom.models.checkpoints.stored import one_line

logger = logging.getLogger(__name__)


def read_network(checkpoint: Checkpoint, loader: Any, dtype: torch.dtype) -> nn.Module:
    """`loader` is an auto class, such as AutoModelForCausalLM. Like the decoder, it must read every tensor."""
    if getattr(checkpoint.config, "rope_frequency_divisors", None):
        raise StartupError(f"{checkpoint.name} holds rope_freqs.weight, which the fallback cannot apply.")
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    network, report = _load(checkpoint, loader, options)
    if report["missing_keys"]:
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise StartupError(f"The weight {name} has shape {tuple(stored)}, and the config implies {tuple(expected)}.")
    checkpoint.refuse_unread(report["unexpected_keys"])
    result: nn.Module = network.eval()
    return result


def _load(checkpoint: Checkpoint, loader: Any, options: dict[str, Any]) -> Any:
    files = checkpoint.format
    if isinstance(files, Pretrained) and files.unread_scheme:
        if checkpoint.has_adapters:
            raise StartupError(f"{checkpoint.name} is quantized by {files.unread_scheme}, which takes no adapters.")
        refusal = f"{checkpoint.name} is quantized by {files.unread_scheme}, which tokenloom does not read."
        if getattr(checkpoint.config, "quantization_config", None) is None:
            raise StartupError(refusal)
        try:
            network, report = loader.from_pretrained(files.source.name, **options, **files.options)
        except Exception as error:
            raise StartupError(f"{refusal} Nor does transformers: {one_line(error)}") from error
        if getattr(network, "hf_quantizer", None) is None or any(report.values()):
            raise StartupError(refusal)
        return network, report
    if isinstance(files, Pretrained) and not checkpoint.has_adapters:
        try:
            return loader.from_pretrained(files.source.name, **options, **files.options)
        except ImportError:
            if not checkpoint.is_quantized():  # else transformers lacks the makers' package, and we can read it
                raise
    if checkpoint.is_quantized():
        logger.warning("The fallback widens quantized weights to %s in memory.", str(options["dtype"]).split(".")[1])
    with checkpoint.showing_progress():
        read = ((name, checkpoint.tensor(name)) for name in checkpoint.names())
        tensors = {name: tensor.to(options["dtype"]) if tensor.ndim > 1 else tensor for name, tensor in read}
    with torch.device("meta"):
        trust = {"trust_remote_code": files.options["trust_remote_code"]} if isinstance(files, Pretrained) else {}
        skeleton = loader.from_config(checkpoint.config, **trust)
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=tensors, **options)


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
