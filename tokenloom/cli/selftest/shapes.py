"""The shapes of the random models, as plain data."""

from typing import Any

Shape = dict[str, Any]  # the fields of a config

LLAMA_3_8B: Shape = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

# The weights' spread gives logits and attention's scores a spread of about one, so that no layer's fault is faint.
_SMALL: Shape = {"vocab_size": 2048, "hidden_size": 256, "max_position_embeddings": 16384, "initializer_range": 0.07}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1}
SMALL_MODELS: dict[str, Shape] = {
    "dense": LLAMA_3_8B | _SMALL | {"intermediate_size": 512, "head_dim": 128},
    "hybrid with experts": {
        **_SMALL,
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
