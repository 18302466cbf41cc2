"""Released models whose configs stand for each family, and how those are shrunk."""

from dataclasses import dataclass, field

# Depth, windows, rotary settings and the stated sizes of heads stay as they are.
WIDTHS = {
    **dict.fromkeys(("hidden_size", "n_embd", "block_dim", "conv_dim"), 64),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads"), 4),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "block_ff_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "moe_latent_size", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("linear_num_value_heads", "mamba_n_heads"), 4),
    "num_global_key_value_heads": 1,
    "mamba_num_heads": 8,
    "block_multiple_of": 32,
}


@dataclass(frozen=True)
class Model:
    """`vocabulary`, `pre` and `template` stand in for a tokenizer that is not at hand, such as a gated one."""

    name: str  # on the Hub
    widths: dict = field(default_factory=dict)  # in place of those above
    vocabulary: str = "gpt-2"  # one of llama.cpp's models/ggml-vocab-*.gguf
    pre: str | None = None  # the family's pre-tokenizer, if the vocabulary is another family's
    template: str | None = None  # one of llama.cpp's models/templates/*.jinja
    precision: str = "MOSTLY_BF16"  # of the converted file
    flags: tuple = ()  # for llama-server

    def shrink(self, config, tokens=None):
        """`tokens` is the size of a vocabulary that stands in."""
        if "text_config" in config:
            return config | {"text_config": self.shrink(config["text_config"], tokens)}
        narrow = {key: min(config[key], width) for key, width in WIDTHS.items() if config.get(key)}
        if config.get("num_key_value_heads") == config.get("num_attention_heads", 0):
            narrow["num_key_value_heads"] = narrow["num_attention_heads"]
        if tokens:
            narrow |= {key: tokens for key in config if key.startswith("vocab_size")}
            narrow |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        return config | narrow | self.widths


def heads_of(size):
    """For a config that does not state the size of a head, and whose other settings depend on it."""
    return {"hidden_size": 2 * size, "num_attention_heads": 2, "num_key_value_heads": 2}


QWEN3 = {"pre": "qwen2", "template": "Qwen-Qwen3-0.6B"}
QWEN3_5 = {"pre": "qwen35", "template": "Qwen3.5-4B"}
GEMMA = {"vocabulary": "llama-spm", "template": "google-gemma-2-2b-it"}
GRANITE4 = {"pre": "dbrx", "template": "ibm-granite-granite-4.0"}
NEMOTRON3 = {"pre": "tekken", "template": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}
MAMBA_HEADS = {"mamba_d_head": 32}
# Without experts the two sizes are equal as released, and a GGUF file takes one for the other.
GRANITE4_DENSE = MAMBA_HEADS | {"shared_intermediate_size": WIDTHS["intermediate_size"]}

# By transformers' model type, and then by what sets a second model of that type apart.
MODELS = {
    "gpt2": Model("openai-community/gpt2"),
    "gpt_neox": Model("EleutherAI/pythia-70m-deduped"),
    "llama": Model("meta-llama/Meta-Llama-3.1-8B", {}, "llama-bpe", template="meta-llama-Llama-3.1-8B-Instruct"),
    "llama-smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "llama4_text": Model("meta-llama/Llama-4-Scout-17B-16E-Instruct", {"intermediate_size": 32}, pre="llama4"),
    # Rows of 256 values get K-quants, where narrower ones fall back to other types.
    "mistral": Model("mistralai/Mistral-7B-Instruct-v0.3", {"hidden_size": 256, "intermediate_size": 256}, "llama-spm"),
    "ministral3": Model(
        "mistralai/Devstral-Small-2-24B-Instruct-2512",
        pre="tekken",
        template="mistralai-Ministral-3-14B-Reasoning-2512",
    ),
    "mixtral": Model("mistralai/Mixtral-8x7B-v0.1", vocabulary="llama-spm"),
    "smollm3": Model("HuggingFaceTB/SmolLM3-3B-Base", pre="smaug-bpe", template="HuggingFaceTB-SmolLM3-3B"),
    "qwen2": Model("Qwen/Qwen2.5-3B-Instruct", vocabulary="qwen2", template="Qwen-Qwen2.5-7B-Instruct"),
    "qwen2_moe": Model("Qwen/Qwen1.5-MoE-A2.7B-Chat", pre="qwen2"),
    "qwen3": Model("Qwen/Qwen3-0.6B", **QWEN3),
    "qwen3_moe": Model("Qwen/Qwen3-30B-A3B", **QWEN3),
    "qwen3_next": Model("Qwen/Qwen3-Next-80B-A3B-Instruct", **QWEN3),
    "qwen3_5_text": Model("Qwen/Qwen3.5-27B", {"linear_num_value_heads": 6}, **QWEN3_5),
    "qwen3_5_moe_text": Model("Qwen/Qwen3.5-35B-A3B", **QWEN3_5),
    "phi": Model("microsoft/phi-1", {"intermediate_size": 256}, pre="phi-2"),
    "phi3": Model("microsoft/Phi-3.5-mini-instruct", heads_of(96), "phi-3", template="microsoft-Phi-3.5-mini-instruct"),
    "phi3-4-mini": Model("microsoft/Phi-4-mini-instruct", heads_of(128), pre="gpt-4o"),
    "olmo2": Model("allenai/OLMo-2-0425-1B-Instruct"),
    "olmo3": Model("allenai/Olmo-3-1025-7B", pre="dbrx"),
    "gemma": Model("google/gemma-2b", **GEMMA),
    "gemma2": Model("google/gemma-2-2b-it", **GEMMA),
    "gemma3_text": Model("google/gemma-3-1b-it", **GEMMA),
    # The quantizer never changes per_layer_model_proj's type, and llama.cpp rounds a BF16 matrix's inputs.
    "gemma4_text": Model("google/gemma-4-E4B-it", vocabulary="llama-spm", precision="ALL_F32"),
    "gemma4_text-experts": Model("google/gemma-4-26B-A4B", vocabulary="llama-spm"),
    "gemma4_unified_text": Model("google/gemma-4-12B-it", vocabulary="gemma-4", template="google-gemma-4-31B-it"),
    "glm4": Model("zai-org/GLM-4-9B-0414", pre="glm4"),
    "glm4_moe": Model("zai-org/GLM-4.5-Air", pre="glm4", template="GLM-4.6"),
    # llama.cpp knows how it scores experts only by the size of its vocabulary.
    "glm4_moe_lite": Model("zai-org/GLM-4.7-Flash", {"vocab_size": 154_880}, pre="glm4", template="GLM-4.7-Flash"),
    "deepseek_v3": Model("deepseek-ai/DeepSeek-V3", pre="deepseek-v3", template="deepseek-ai-DeepSeek-V3.1"),
    # transformers does not know its type, kimi_k2, whose code is DeepSeek's. llama.cpp ignores the file's beta_fast.
    "deepseek_v3-kimi": Model(
        "moonshotai/Kimi-K2-Instruct",
        {"model_type": "deepseek_v3"},
        pre="kimi-k2",
        template="Kimi-K2-Instruct",
        flags=("--yarn-beta-fast", "1"),
    ),
    "granite": Model(
        "ibm-granite/granite-3.3-8b-instruct", pre="refact", template="ibm-granite-granite-3.3-2B-Instruct"
    ),
    "granitemoe": Model("ibm-granite/granite-3.1-1b-a400m-instruct"),
    "granitemoehybrid": Model("ibm-granite/granite-4.0-h-tiny", MAMBA_HEADS, **GRANITE4),
    "granitemoehybrid-dense": Model("ibm-granite/granite-4.0-h-350m", GRANITE4_DENSE, **GRANITE4),
    "granitemoehybrid-attention": Model("ibm-granite/granite-4.0-350m", GRANITE4_DENSE),
    "nemotron_h": Model("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", **NEMOTRON3),
    "nemotron_h-latent": Model("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8", **NEMOTRON3),
    "nemotron_h-dense": Model("nvidia/Nemotron-H-56B-Base-8K", pre="tekken", template="NVIDIA-Nemotron-Nano-v2"),
    "gpt_oss": Model("openai/gpt-oss-20b", pre="gpt-4o", template="openai-gpt-oss-120b"),
    "lfm2": Model("LiquidAI/LFM2.5-350M", pre="lfm2", template="LFM2.5-Instruct"),
    "lfm2_moe": Model("LiquidAI/LFM2.5-8B-A1B", pre="lfm2", template="LFM2.5-8B-A1B"),
    "minimax_m2": Model("MiniMaxAI/MiniMax-M2.5", pre="minimax-m2", template="MiniMax-M2"),
}
# The converter knows neither of the first two, and transformers runs the others only beside their vision towers.
LEFT_OUT = ("gptj", "ministral", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
