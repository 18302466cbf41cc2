"""A tokenizer, its chat templates and its end tokens, from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokenloom.models.checkpoints.ends import OF_A_GAP, turn_ends
from tokenloom.models.checkpoints.gguf.encoder_tokenizers import encoder_frame, unigram, wordpiece
from tokenloom.models.checkpoints.gguf.pretokenizers import PRE_TOKENIZERS
from tokenloom.models.checkpoints.tokenizer import settle_roles
from tokenloom.tokenizer import Tokenizer

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def read_tokenizer(metadata: Mapping[str, Any], width: int) -> Tokenizer:
    settings, tokens, types = _vocabulary(metadata)
    if len(tokens) > width:
        raise ValueError(f"it has {len(tokens):,} tokens, and token_embd.weight has {width:,} rows")
    named = {
        role: tokens[settings[f"{key}_token_id"]] for role, key in _NAMED.items() if _has_id(settings, key, tokens)
    }
    for index in _named_ends(tokens, types):
        types[index] = TokenType.CONTROL
    kind = settings.get("model")
    if kind == "gpt2":
        tokenizer = _byte_level(settings, tokens)
    elif kind in ("llama", "gemma4"):
        tokenizer = _sentencepiece(settings, tokens, types, named.get("unk_token"))
    elif kind == "bert":
        tokenizer = wordpiece(settings, tokens, types)
    elif kind == "t5":
        tokenizer = unigram(settings, tokens, types)
    else:
        raise ValueError(f"tokenizer.ggml.model is {kind}, and tokenloom reads gpt2, llama, gemma4, bert and t5")
    # Phi-3's tokenizer drops the white space after a marker. The file says so only by the model's name.
    strips = kind == "llama" and metadata.get("general.architecture") in ("phi3", "phimoe")
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=own != TokenType.USER_DEFINED,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, own in zip(tokens, types, strict=False)
            if own not in (TokenType.NORMAL, TokenType.BYTE)
        ]
    )
    if metadata.get("general.architecture") == "bert":
        tokenizer.post_processor = encoder_frame(tokenizer)
        return Tokenizer(tokenizer, roles=settle_roles(tokenizer, named), has_token_types=kind == "bert")
    added = {"bos": _starts(settings), "eos": settings.get("add_eos_token")}  # an embedding model may pool at its end
    frame = {key: settings[f"{key}_token_id"] for key, wanted in added.items() if wanted and f"{key}_token" in named}
    if frame:
        single = [part for part in ("bos", "$A", "eos") if part in (*frame, "$A")]
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=list(frame.items()))
    return Tokenizer(tokenizer, roles=settle_roles(tokenizer, named))


def with_start_token(template: str, metadata: Mapping[str, Any]) -> str:
    """llama.cpp puts the start token before a chat as before any text, so exporters take it out of the template."""
    settings, tokens, _ = _vocabulary(metadata)
    if not (_starts(settings) and _has_id(settings, "bos", tokens)):
        return template
    written = "bos_token" in template or tokens[settings["bos_token_id"]] in template
    return template if written else "{{ bos_token }}" + template


def _starts(settings: Mapping[str, Any]) -> bool:
    """Early files of Gemma 4 wrongly say that it has no start token."""
    kind, rules = settings.get("model"), PRE_TOKENIZERS.get(settings.get("pre", ""))
    return kind == "gemma4" or bool(settings.get("add_bos_token", kind != "gpt2" or (rules and rules.starts)))


def read_end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    settings, tokens, types = _vocabulary(metadata)
    stated = [settings[f"{key}_token_id"] for key in _END_KEYS if _has_id(settings, key, tokens)]
    return sorted({*stated, *_named_ends(tokens, types)})


def _named_ends(tokens: list[str], types: list[int]) -> list[int]:
    """The converter keeps only one of a model's end tokens, and may mistype the others."""
    names = turn_ends(tokens) | OF_A_GAP
    # In Qwen's and Gemma's vocabularies it is a tag of HTML.
    if "</s>" in tokens and types[tokens.index("</s>")] == TokenType.CONTROL and "<turn|>" not in names:
        names.add("</s>")
    return [index for index, token in enumerate(tokens) if token in names]


def _vocabulary(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], list[int]]:
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := settings.get("tokens")):
        raise ValueError("it has no vocabulary (tokenizer.ggml.tokens)")
    types = settings.get("token_type") or [TokenType.NORMAL] * len(tokens)
    for key in ("token_type", "scores"):
        if len(settings.get(key, tokens)) != len(tokens):
            raise ValueError(f"tokenizer.ggml.{key} has {len(settings[key]):,} entries for {len(tokens):,} tokens")
    size = len(tokens)
    while size > 1 and types[size - 1] == TokenType.UNUSED:  # the converter pads the list to the model's width
        size -= 1
    return settings, tokens[:size], types[:size]


def _has_id(settings: Mapping[str, Any], key: str, tokens: list[str]) -> bool:
    index = settings.get(f"{key}_token_id")
    if index is not None and key in ("bos", "eos") and not 0 <= index < len(settings["tokens"]):
        raise ValueError(f"tokenizer.ggml.{key}_token_id is {index:,}, and there are {len(tokens):,} tokens")
    return index is not None and 0 <= index < len(tokens)


def _stated_merges(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "merges" not in settings:
        raise ValueError("it lacks tokenizer.ggml.merges")
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in settings["merges"]]


def _byte_level(settings: Mapping[str, Any], tokens: list[str]) -> tokenizers.Tokenizer:
    if (pre := settings.get("pre")) not in PRE_TOKENIZERS:
        raise ValueError(f"tokenizer.ggml.pre is {pre or 'missing'}, which tokenloom does not read")
    ids, rules = {token: index for index, token in enumerate(tokens)}, PRE_TOKENIZERS[pre]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, _stated_merges(settings), ignore_merges=rules.whole_words))
    if rules.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    settings: Mapping[str, Any], tokens: list[str], types: list[int], unknown: str | None
) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    merges = _stated_merges(settings) if settings["model"] == "gemma4" else _merges_by_score(settings, tokens, types)
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_space_prefix", settings["model"] == "llama"):
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(settings: Mapping[str, Any], tokens: list[str], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, and the token with the best score first."""
    scores, known = settings.get("scores") or [0] * len(tokens), set(tokens)
    ranked = sorted((i for i, own in enumerate(types) if own == TokenType.NORMAL), key=lambda i: -scores[i])
    return [
        (token[:cut], token[cut:])
        for token in map(tokens.__getitem__, ranked)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]
