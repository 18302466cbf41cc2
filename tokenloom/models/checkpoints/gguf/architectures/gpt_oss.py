"""gpt-oss."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, experts, layer_types


def _gpt_oss(file: Metadata) -> Options:
    options = common(file, "gpt_oss") | experts(file)
    if options["rope_parameters"]["rope_type"] == "yarn":
        options["rope_parameters"]["truncate"] = False
    return options | {"sliding_window": file.get("attention.sliding_window"), "layer_types": layer_types(file, 2)}


GPT_OSS = Conversion(_gpt_oss, {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"})
