"""Nemotron-H and Nemotron 3, whose layers have one part each."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion, mamba_names, mamba_shapes, mlp_names, paired_rotary
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, sigmoid_experts

_NAMES = {
    "token_embd": "model.embeddings",
    "output_norm": "model.norm_f",
    "attn_norm": "norm",
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **mamba_names("mixer"),
    **mlp_names("mixer"),
    **mlp_names("mixer.experts.{}", "_exps"),
    **mlp_names("mixer.shared_experts", "_shexp"),
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_LETTERS = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E", "ffn_up": "-"}  # by a weight that only they have


def _nemotron_h(file: Metadata) -> Options:
    def letter(layer: int) -> str:
        found = [each for name, each in _LETTERS.items() if f"blk.{layer}.{name}.weight" in file.tensors]
        if len(found) != 1:
            raise ValueError(f"its layer {layer} has {len(found)} parts, where this architecture has one")
        return found[0]

    # The converter writes either key or both, by what the config has.
    eps = [key for key in ("layer_norm_rms_epsilon", "layer_norm_epsilon") if file.get(f"attention.{key}", None)]
    options = common(file, "nemotron_h", eps=eps[-1] if eps else "layer_norm_epsilon")
    del options["rope_parameters"]  # the converter writes them, and no layer rotates
    return options | {
        "hybrid_override_pattern": "".join(map(letter, range(file.layers))),
        "layer_norm_epsilon": options["rms_norm_eps"],
        "mlp_bias": file.has("ffn_up.bias") or file.has("ffn_up_shexp.bias"),
        "mamba_num_heads": file.get("ssm.time_step_rank"),
        "mamba_head_dim": file.get("ssm.inner_size") // file.get("ssm.time_step_rank"),
        "n_groups": file.get("ssm.group_count"),
        "ssm_state_size": file.get("ssm.state_size"),
        "conv_kernel": file.get("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "use_bias": file.has("ssm_in.bias"),
    }


def _nemotron_h_moe(file: Metadata) -> Options:
    sizes = {
        "moe_shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length"),
        "moe_latent_size": file.get("moe_latent_size", 0) or None,
    }
    return _nemotron_h(file) | sigmoid_experts(file) | sizes


NEMOTRON_H = Conversion(_nemotron_h, _NAMES, [paired_rotary, mamba_shapes])
NEMOTRON_H_MOE = Conversion(_nemotron_h_moe, _NAMES, [paired_rotary, mamba_shapes])
