"""Write a tiny random model of each architecture with llama.cpp's own converter, and transformers' logits for it.

usage, from the repository's root: python -m tests.data.gguf.make LLAMA_CPP_FOLDER [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.heads import expected_drafts, save_family_with_head
from tests.tiny import random_network, save, tiny_network

HERE = Path(__file__).parent
TOKENS = [(7 * i * i + 3) % 64 for i in range(24)]
SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "head_dim": 8}
SHAPE |= {"bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 20}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
HYBRID = {"layer_types": ["linear_attention", FULL], "head_dim": 16, "linear_key_head_dim": 4}
HYBRID |= {"linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
GEMMA_4 = {"sliding_window": 9, "global_head_dim": 16, "vocab_size_per_layer_input": 64, "final_logit_softcapping": 9.0}


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


YARN = {"factor": 64.0, "original_max_position_embeddings": 16}
LONG = {"short_factor": [1.5, 1.0, 2.0, 1.0], "long_factor": [4.0] * 4}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA_ROPE = {
    FULL: rope("linear", factor=8.0)["rope_parameters"],
    SLIDING: {"rope_type": "default", "rope_theta": 90.0},
}
OLMO_ROPE = {FULL: rope("yarn", **YARN)["rope_parameters"], SLIDING: rope("default")["rope_parameters"]}
SIGMOID_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2}
SIGMOID_EXPERTS |= {"moe_intermediate_size": 12, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
GRANITE_H = MULTIPLIERS | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
GRANITE_H |= {"mamba_n_heads": 4, "mamba_d_state": 6}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 6, "head_dim": 12}
NEMOTRON_EXPERTS = {"n_routed_experts": 3, "moe_intermediate_size": 12, "moe_shared_expert_intermediate_size": 20}
NEMOTRON_EXPERTS |= {"moe_latent_size": 16, "routed_scaling_factor": 2.5}
LATENT = SIGMOID_EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 16, "v_head_dim": 10}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8}

# A file's name, the model's type, and its options.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "head_dim": 12, **rope("linear", factor=2.0)}),
    "llama3": ("llama", {"tie_word_embeddings": True, **rope("llama3", **LLAMA_3)}),
    "mixtral": ("mixtral", EXPERTS),
    "ministral3": ("ministral3", rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", MULTIPLIERS),
    "granitemoe": ("granitemoe", MULTIPLIERS | EXPERTS),
    "qwen2": ("qwen2", rope("yarn", **YARN)),
    "qwen2moe": ("qwen2_moe", SHARED),
    "qwen3": ("qwen3", {"head_dim": 12}),
    "qwen3moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", HYBRID | SHARED),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 9, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 8, "rope_parameters": GEMMA_ROPE},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 6},
    ),
    "gemma4moe": (
        "gemma4_text",
        GEMMA_4
        | {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
        | {"moe_intermediate_size": 12},
    ),
    "phi2": ("phi", {"num_key_value_heads": 4, "intermediate_size": 128, "partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {"sliding_window": 9, "original_max_position_embeddings": 32, **rope("longrope", **LONG)}),
    "phimoe": (
        "phimoe",
        {**EXPERTS, "attention_bias": True, "lm_head_bias": True, "original_max_position_embeddings": 1024},
    ),
    "gpt-oss": ("gpt_oss", {**EXPERTS, "sliding_window": 9, **rope("yarn", **YARN, truncate=False)}),
    "gpt2": ("gpt2", {"n_ctx": 1024, "n_embd": 32}),
    "gptneox": ("gpt_neox", {"rotary_pct": 0.5}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"sliding_window": 9, "layer_types": [SLIDING, FULL], "rope_parameters": OLMO_ROPE}),
    "glm4": ("glm4", {"attention_bias": True}),
    "glm4moe": ("glm4_moe", {**SIGMOID_EXPERTS, "attention_bias": True, "use_qk_norm": True}),
    "lfm2": ("lfm2", {"layer_types": ["conv", FULL], "block_multiple_of": 10}),
    "lfm2moe": ("lfm2_moe", {**QWEN_EXPERTS, "layer_types": ["conv", FULL], "num_dense_layers": 1}),
    "granitehybrid": ("granitemoehybrid", GRANITE_H | EXPERTS | {"shared_intermediate_size": 20}),
    "granitehybrid-dense": (
        "granitemoehybrid",
        GRANITE_H | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 24},
    ),
    "granitemoe-shared": (
        "granitemoehybrid",
        GRANITE_H
        | EXPERTS
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 20},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3},
    ),
    "deepseek2": ("deepseek_v3", LATENT | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)),
    "glm4moelite": ("glm4_moe_lite", LATENT),
    "llama4": (
        "llama4_text",
        {"num_hidden_layers": 4, "num_local_experts": 3, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 20}
        | rope("llama3", **LLAMA_3),
    ),
    "minimax-m2": ("minimax_m2", {**EXPERTS, "rotary_dim": 4, "scoring_func": "sigmoid"}),
}
WITH_HEADS = (
    "qwen35moe",
    "glm4moe",
    "glm4moelite",
)  # written again as NAME-mtp, with a head for multi-token prediction


def write_vocabulary(converter):
    converter.gguf_writer.add_tokenizer_model("llama")
    converter.gguf_writer.add_token_list(["<unk>", "<s>", "</s>", "▁", *map(chr, range(65, 125))])
    converter.gguf_writer.add_token_types([2, 3, 3] + [1] * 61)
    converter.gguf_writer.add_bos_token_id(1)
    converter.gguf_writer.add_eos_token_id(2)


def write_bert(converter, precision):
    """A reranker, and its logit for a pair. It is a RoBERTa, as the converter leaves out BERT's pooler."""
    shape = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4}
    config = AutoConfig.for_model("roberta", **shape, num_hidden_layers=2, max_position_embeddings=34, num_labels=1)
    network = random_network(config, AutoModelForSequenceClassification)

    def write_pieces(self):
        self.gguf_writer.add_tokenizer_model("bert")
        self.gguf_writer.add_token_list(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "▁a", "b", *map(str, range(58))])
        self.gguf_writer.add_token_types([3] * 4 + [1] * 60)

    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        converter.set_vocab = write_pieces
        converter(Path(folder), precision, HERE / "bert.gguf", model_name="bert").write()
        # "Ab" and "a", as a pair
        return network(torch.tensor([[2, 4, 5, 3, 4, 3]]), token_type_ids=torch.tensor([[0] * 4 + [1] * 2])).logits[0]


def write_with_head(name, converter_of, precision):
    """Returns the logits of two drafts."""
    family, options = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        network, head = save_family_with_head(family, SHAPE | options, folder)
        converter = converter_of(type(network).__name__)
        converter.set_vocab, converter.no_mtp = write_vocabulary, False
        settings = converter.load_hparams(Path(folder), is_mistral_format=False) | options
        settings |= {"num_nextn_predict_layers": 1}
        converter(Path(folder), precision, HERE / f"{name}-mtp.gguf", model_name=name, hparams=settings).write()
    return expected_drafts(network, head, TOKENS, 2)


def main(llama_cpp, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import gguf
    from conversion import get_model_class

    logits = {name: each.clone() for name, each in load_file(HERE / "logits.safetensors").items()} if names else {}
    if not names or "bert" in names:
        logits["bert"] = write_bert(get_model_class("RobertaForSequenceClassification"), gguf.LlamaFileType.ALL_F32)
    if not names or "mtp" in names:
        drafts = {name: write_with_head(name, get_model_class, gguf.LlamaFileType.ALL_F32) for name in WITH_HEADS}
        save_file(drafts, HERE / "drafts.safetensors")
    for name in [name for name in names or MODELS if name not in ("bert", "mtp")]:
        family, options = MODELS[name]
        network = tiny_network(family, **SHAPE | options)
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            for tensor in network.state_dict().values():
                tensor.mul_(16).round_().div_(16)  # so that float16 holds them, and the files compress well
            logits[name] = network(torch.tensor([TOKENS])).logits[0, -2:].clone()
            save(network, folder)
            if family == "gemma3_text":  # its converter cuts the table to the tokenizer's size
                Path(folder, "tokenizer.json").write_text(
                    json.dumps({"model": {"vocab": [0] * 64}, "added_tokens": []})
                )
            converter = get_model_class(type(network).__name__.replace("Phimoe", "PhiMoE"))
            converter.set_vocab, converter.no_mtp = write_vocabulary, True
            fused = name in ("qwen35moe", "gemma4moe")
            # It is written for transformers 4, whose configs keep the spellings that `options` has.
            settings = converter.load_hparams(Path(folder), is_mistral_format=False) | options
            if name == "nemotron_h":  # where a model without experts says nothing about them
                del settings["num_experts_per_tok"]
            converter(
                Path(folder),
                gguf.LlamaFileType.MOSTLY_F16,
                HERE / f"{name}.gguf",
                model_name=name,
                fuse_gate_up_exps=fused,
                hparams=settings,
            ).write()
    save_file({**logits, "tokens": torch.tensor(TOKENS)}, HERE / "logits.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
