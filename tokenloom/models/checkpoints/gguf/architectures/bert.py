"""BERT and (XLM-)RoBERTa. The converter cuts off the positions that RoBERTa skips, which leaves a BERT."""

from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import Conversion, Tensors, matching, reshaped
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, tables

_NAMES = {
    "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "token_embd_norm": "bert.embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
}


def _bert(file: Metadata) -> Options:
    if file.get("attention.causal", False):
        raise ValueError(f"it sets {file.prefix}attention.causal, and tokenloom reads BERT as an encoder")
    if "token_types.weight" not in file.tensors:
        raise ValueError("it lacks token_types.weight, as DistilBERT does, which tokenloom does not read from GGUF")
    options = tables(file) | {
        "model_type": "bert",
        "hidden_size": (hidden := file.get("embedding_length")),
        "intermediate_size": file.get("feed_forward_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.get("attention.head_count"),
        "max_position_embeddings": file.get("context_length"),
        "layer_norm_eps": file.get("attention.layer_norm_epsilon"),
        "type_vocab_size": file.tensors["token_types.weight"].stored().count // hidden,
    }
    if "cls.output.weight" not in file.tensors:
        return options
    if "cls.weight" not in file.tensors:
        raise ValueError("llama.cpp's converter left out this reranker's pooler. Serve the original checkpoint")
    labels = file.tensors["cls.output.weight"].stored().count // hidden
    return options | {"architectures": ["BertForSequenceClassification"], "num_labels": labels}


def _single_rows(tensors: Tensors, config: Any) -> None:
    """A matrix of one row may be stored as a vector."""
    for name, stored in matching(tensors, r"(token_type_embeddings|^classifier)\.weight$"):
        tensors[name] = reshaped(stored, stored.count // config.hidden_size, config.hidden_size)


BERT = Conversion(_bert, _NAMES, [_single_rows], layers="bert.encoder.layer")
