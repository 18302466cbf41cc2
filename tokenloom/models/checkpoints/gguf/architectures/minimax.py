"""MiniMax M2."""

from tokenloom.models.checkpoints.gguf.conversion import MIXTRAL_NAMES, Conversion
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, experts, require_sigmoid


def _minimax_m2(file: Metadata) -> Options:
    require_sigmoid(file)
    return common(file, "minimax_m2") | experts(file)


MINIMAX_M2 = Conversion(_minimax_m2, {**MIXTRAL_NAMES, "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"})
