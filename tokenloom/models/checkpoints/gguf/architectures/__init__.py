"""One file for each family: how its GGUF files become transformers' config and tensors.

What llama.cpp's converter leaves out, llama.cpp knows by the architecture's name, and so do the functions here.
"""

from tokenloom.models.checkpoints.gguf.architectures import (
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    minimax,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen3_next,
)
from tokenloom.models.checkpoints.gguf.conversion import Conversion

# By general.architecture.
ARCHITECTURES: dict[str, Conversion] = {
    "deepseek2": deepseek.DEEPSEEK,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "glm4": glm.GLM4,
    "glm4moe": glm.GLM4_MOE,
    "gpt-oss": gpt_oss.GPT_OSS,
    "gpt2": gpt2.GPT2,
    "gptneox": gpt_neox.GPT_NEOX,
    "granite": granite.GRANITE,
    "granitehybrid": granite.GRANITE_HYBRID,
    "granitemoe": granite.GRANITE,
    "lfm2": lfm2.LFM2,
    "lfm2moe": lfm2.LFM2_MOE,
    "llama": llama.LLAMA,
    "llama4": llama.LLAMA4,
    "minimax-m2": minimax.MINIMAX_M2,
    "mistral3": llama.MISTRAL3,
    "nemotron_h": nemotron.NEMOTRON_H,
    "nemotron_h_moe": nemotron.NEMOTRON_H_MOE,
    "olmo2": olmo.OLMO2,
    "phi2": phi.PHI2,
    "phi3": phi.PHI3,
    "phimoe": phi.PHIMOE,
    "qwen2": qwen.QWEN2,
    "qwen2moe": qwen.QWEN2_MOE,
    "qwen2vl": qwen.QWEN2_VL,
    "qwen3": qwen.QWEN3,
    "qwen35": qwen3_next.QWEN3_5,
    "qwen35moe": qwen3_next.QWEN3_5_MOE,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen3_next.QWEN3_NEXT,
    "qwen3vl": qwen.QWEN3_VL,
    "qwen3vlmoe": qwen.QWEN3_VL_MOE,
    "smollm3": llama.SMOLLM3,
}
