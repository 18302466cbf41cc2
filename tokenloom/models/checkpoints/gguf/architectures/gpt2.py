"""GPT-2."""

from dataclasses import replace
from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import Conversion, Tensors, matching
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, tables
from tokenloom.models.checkpoints.stored import StoredTensor

_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def _gpt2(file: Metadata) -> Options:
    return {
        "model_type": "gpt2",
        "n_embd": file.get("embedding_length"),
        "n_inner": file.get("feed_forward_length"),
        "n_layer": file.layers,
        "n_head": file.get("attention.head_count"),
        "n_positions": file.get("context_length"),
        "layer_norm_epsilon": file.get("attention.layer_norm_epsilon"),
        **tables(file),
    }


def _outputs_first(tensors: Tensors, config: Any) -> None:
    """GPT-2 keeps a plain matrix as [inputs, outputs]. A quantized one is [outputs, inputs] in every family."""
    for name, stored in matching(tensors, r"\.c_\w+\.weight$"):
        if stored.dtype:
            tensors[name] = _transposed(stored)


def _transposed(stored: StoredTensor) -> StoredTensor:
    return replace(stored, shape=stored.shape[::-1], read=lambda: stored.dense().T)


GPT2 = Conversion(_gpt2, _NAMES, [_outputs_first], layers="transformer.h")
