"""The tokenizers that only encoders have: BERT's WordPiece and XLM-RoBERTa's Unigram."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors


def wordpiece(settings: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """The file marks the pieces that begin a word, where BERT marks the others."""
    pieces = [
        token if own == TokenType.CONTROL else token[1:] if token.startswith("▁") else f"##{token}"
        for token, own in zip(tokens, types, strict=True)
    ]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    # Older files do not say whether the model is cased, but its vocabulary does.
    lowercase = settings.get("normalizer.lowercase", "A" not in ids)
    strip_accents = settings.get("normalizer.strip_accents")
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def unigram(settings: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scored = list(zip(tokens, settings["scores"], strict=False))
    tokenizer = tokenizers.Tokenizer(models.Unigram(scored, types.index(TokenType.UNKNOWN)))
    if table := settings.get("precompiled_charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in table))
    scheme = "always" if settings.get("add_space_prefix") else "never"
    spaces = [pre_tokenizers.WhitespaceSplit()] if settings.get("remove_extra_whitespaces") else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*spaces, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def encoder_frame(tokenizer: tokenizers.Tokenizer) -> Any:
    """The tokens around a text or a pair. Files have named them under several keys, so they are found by their text."""
    for kind, start, end in (
        (processors.BertProcessing, "[CLS]", "[SEP]"),
        (processors.RobertaProcessing, "<s>", "</s>"),
    ):
        first, last = tokenizer.token_to_id(start), tokenizer.token_to_id(end)
        if first is not None and last is not None:
            return kind((end, last), (start, first))
    raise ValueError("it has neither [CLS] and [SEP] nor <s> and </s>")
