"""GPT-NeoX and Pythia."""

from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import Conversion, Tensors, matching, row_numbers
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common

_NAMES = {
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "output": "embed_out",
    "attn_qkv": "attention.query_key_value",
    "attn_output": "attention.dense",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}


def _gpt_neox(file: Metadata) -> Options:
    options = common(file, "gpt_neox", eps="layer_norm_epsilon")
    options["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return options | {
        "layer_norm_eps": options["rms_norm_eps"],
        "use_parallel_residual": file.get("use_parallel_residual"),
    }


def _queries_first(tensors: Tensors, config: Any) -> None:
    """The file has all queries, keys and values in turn, and transformers has the three of each head in turn."""
    for name, stored in matching(tensors, r"\.query_key_value\."):
        rows = row_numbers(name, stored, 3 * config.head_dim).view(3, -1, config.head_dim)
        tensors[name] = stored.rows(rows.transpose(0, 1).flatten())


GPT_NEOX = Conversion(_gpt_neox, _NAMES, [_queries_first], layers="gpt_neox.layers")
