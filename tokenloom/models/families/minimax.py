"""MiniMax M2: QK-norm over all heads at once, partial rotary positions, and experts that a biased sigmoid chooses."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation, architecture, attention, rms
from tokenloom.models.layers import ExpertWeights, Layer, MixtureOfExperts, Router
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import require


def minimax_m2(config: Any) -> Architecture:
    require(config, scoring_func=("sigmoid",), qk_norm_type=("per_layer",))
    mixer = attention(
        config,
        rotary=rotary_of(config, partial=True),
        query_norm=rms(config, "self_attn.q_norm"),
        key_norm=rms(config, "self_attn.k_norm"),
        norms_span_heads=True,
    )
    router = Router(
        logits=Projection("block_sparse_moe.gate", config.num_local_experts),
        top_k=config.num_experts_per_tok,
        scores="sigmoid",
        bias="block_sparse_moe.e_score_correction_bias",
    )
    experts = MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=router,
        experts=ExpertWeights(
            prefix="block_sparse_moe.experts", size=config.intermediate_size, names=("w1", "w3", "w2")
        ),
        activation=activation(config.hidden_act),
    )
    return architecture(config, [Layer(mixer, experts)] * config.num_hidden_layers)
