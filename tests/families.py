"""A tiny config of every family, with the options that its released checkpoints use. Windows are 9 positions."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
ALTERNATING = {"sliding_window": 9, "layer_types": [SLIDING, FULL]}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GRANITE_4 = {**MULTIPLIERS, "layer_types": ["attention"] * 2, "shared_intermediate_size": 44, "mamba_n_heads": 4}
GEMMA_4 = {
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 9,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 4.0,
}
SHORT_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
DELTA_NET = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 18,
}
NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 18,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 50,
}
LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 22,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
}


def scaling(kind, **options):
    return {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **options}


def rope(kind, **options):
    return {"rope_parameters": scaling(kind, **options)}


def by_layer_type(full):
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": 100.0}}}


YARN = {"original_max_position_embeddings": 256}

# A name for each case, with its model type and options.
TINY = {
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"}),
    "gpt2-untied": (
        "gpt2",
        {"scale_attn_weights": False, "tie_word_embeddings": False, "reorder_and_upcast_attn": True},
    ),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "gpt_neox-serial": ("gpt_neox", {"rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20, **rope("linear")}),
    "llama-3": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen2_moe": (
        "qwen2_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "shared_expert_intermediate_size": 50,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 24, **QWEN_WINDOW, **rope("yarn", **YARN)}),
    "gemma": ("gemma", {"head_dim": 20}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 12,
            "sliding_window": 9,
            "query_pre_attn_scalar": 7,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 20, "query_pre_attn_scalar": 7, **ALTERNATING, **by_layer_type(scaling("linear"))},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **GEMMA_4,
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        {
            **GEMMA_4,
            **ALTERNATING,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 40,
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {**GEMMA_4, **ALTERNATING, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi": ("phi", {"partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {"sliding_window": 9, "partial_rotary_factor": 0.5}),
    "granite": ("granite", {**MULTIPLIERS, "mlp_bias": True, "attention_bias": True, "tie_word_embeddings": True}),
    "granite-4": ("granitemoehybrid", {**GRANITE_4, "num_local_experts": 0, "position_embedding_type": "rope"}),
    "granite-4-moe": ("granitemoehybrid", {**GRANITE_4, **EXPERTS, "position_embedding_type": "nope"}),
    "granite-4-h": (
        "granitemoehybrid",
        {
            **GRANITE_4,
            **EXPERTS,
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "mamba_d_state": 10,
            "mamba_chunk_size": 16,
            "mamba_proj_bias": True,
        },
    ),
    "nemotron_h": ("nemotron_h", {**NEMOTRON, "hybrid_override_pattern": "M-*EM", "time_step_limit": [0.02, 0.08]}),
    "nemotron_h-latent": (
        "nemotron_h",
        {**NEMOTRON, "hybrid_override_pattern": "M*E", "moe_latent_size": 28, "mlp_bias": True},
    ),
    "granitemoe": ("granitemoe", {**MULTIPLIERS, **EXPERTS}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {**ALTERNATING, **by_layer_type(scaling("yarn", attention_factor=1.2, **YARN))}),
    "ministral": ("ministral", {"head_dim": 12, **ALTERNATING}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 12,
            "max_position_embeddings": 1024,
            **rope(
                "yarn",
                factor=64.0,
                original_max_position_embeddings=16,
                llama_4_scaling_beta=0.3,
                mscale=1.0,
                mscale_all_dim=1.0,
            ),
        },
    ),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4_moe": (
        "glm4_moe",
        {
            "head_dim": 16,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.5,
            "moe_intermediate_size": 20,
        },
    ),
    "mixtral": ("mixtral", {**EXPERTS, "sliding_window": 9}),
    "qwen3_moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3_moe-mixed": ("qwen3_moe", {**QWEN_EXPERTS, "mlp_only_layers": [0]}),
    "gpt_oss": ("gpt_oss", {"head_dim": 12, **EXPERTS, **ALTERNATING, **rope("yarn", truncate=False, **YARN)}),
    "qwen3_next": (
        "qwen3_next",
        {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 30, "mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 30}),
    "lfm2": ("lfm2", {**SHORT_CONVOLUTIONS, "block_multiple_of": 10}),
    "lfm2-biased": ("lfm2", {"layer_types": ["conv", FULL], "conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": (
        "lfm2_moe",
        {**QWEN_EXPERTS, **SHORT_CONVOLUTIONS, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **LATENT,
            **rope("yarn", mscale=0.7, mscale_all_dim=1.0, **YARN),
            "q_lora_rank": 26,
            "first_k_dense_replace": 1,
            "n_group": 4,
            "topk_group": 2,
            "attention_bias": True,
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {**LATENT, "q_lora_rank": None, "rope_interleave": False}),
    "llama4": (
        "llama4_text",
        {
            **EXPERTS,
            "head_dim": 12,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 9,
            "floor_scale": 5,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 50,
        },
    ),
    "minimax_m2": ("minimax_m2", {**EXPERTS, "head_dim": 16, "rotary_dim": 8}),
}
