"""The benchmark's parts: which shape, which servers and which loads. This imports nothing heavy."""

from dataclasses import dataclass

from tokenloom.cli.selftest.shapes import LLAMA_3_8B, Shape

GRANITE_3B_A800M = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1536,
    "intermediate_size": 512,
    "num_hidden_layers": 32,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 40,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
QWEN_3_5_9B = {  # three layers in four have the delta rule
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
}
LONG = {"max_position_embeddings": 32768}


@dataclass(frozen=True)
class Workload:
    users: int = 256  # with none, only one user is timed
    prompt: int = 32
    answer: int = 256
    long_prompts: tuple[int, ...] = (2048,)
    rounds: int = 3


CHATS = Workload()
LONG_PROMPTS = Workload(users=0, answer=128, long_prompts=(8000, 30000))


@dataclass(frozen=True)
class Run:
    about: str
    shape: Shape
    work: Workload = CHATS
    flags: tuple[str, ...] = ()  # of a second server, which is compared with the default


PLAN = {
    "dense": Run("Llama 3 8B, and with --no-deterministic", LLAMA_3_8B, flags=("--no-deterministic",)),
    "int4": Run("Llama 3 8B, and with --quantize int4", LLAMA_3_8B, flags=("--quantize", "int4")),
    "experts": Run("Granite 3B-A800M", GRANITE_3B_A800M),
    "hybrid": Run("Qwen3.5 9B", QWEN_3_5_9B),
    "dense-long": Run("Llama 3 8B, with prompts of 8,000 and 30,000 tokens", LLAMA_3_8B | LONG, LONG_PROMPTS),
    "hybrid-long": Run("Qwen3.5 9B, with the same", QWEN_3_5_9B | LONG, LONG_PROMPTS),
}
