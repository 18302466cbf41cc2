"""One of transformers' tokenizers as ours: a caller's own, or that of a checkpoint with no tokenizer.json."""

from types import SimpleNamespace
from typing import Any

import tokenizers

from tokenloom.tokenizer import Tokenizer


def adopt(theirs: Any) -> Tokenizer:
    """It may also be from `tokenizers`. The original is left as it is."""
    if isinstance(theirs, tokenizers.Tokenizer):
        return Tokenizer(parse(theirs.to_str()))
    backend = getattr(theirs, "backend_tokenizer", None)
    templates, sample = theirs.chat_template or {}, theirs.encode("a ' a .", add_special_tokens=False)
    cleans = theirs.clean_up_tokenization_spaces
    return Tokenizer(
        parse(backend.to_str()) if backend else PythonBackend(theirs),
        roles=theirs.special_tokens_map,
        also_special=theirs.all_special_tokens,
        templates={"default": templates} if isinstance(templates, str) else templates,
        max_length=int(theirs.model_max_length),
        truncates_left=theirs.truncation_side == "left",
        has_token_types="token_type_ids" in theirs.model_input_names,
        cleans_spaces=cleans and theirs.decode(sample) != theirs.decode(sample, clean_up_tokenization_spaces=False),
        class_name=type(theirs).__name__,
    )


def parse(text: str) -> tokenizers.Tokenizer:
    """A tokenizer.json, without the settings that it keeps from training."""
    backend = tokenizers.Tokenizer.from_str(text)
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None  # it cuts words at random
    return backend


class PythonBackend:
    """The methods of `tokenizers.Tokenizer` that we use, for a tokenizer in Python such as ByT5's."""

    decoder = None

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._ids: dict[str, int] = theirs.get_vocab()
        self.token_to_id = self._ids.get
        self.id_to_token = {token: name for name, token in self._ids.items()}.get

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def get_vocab_size(self) -> int:
        return len(self._ids)

    def get_added_tokens_decoder(self) -> Any:
        return self._theirs.added_tokens_decoder

    def encode_batch_fast(self, texts: list[str], add_special_tokens: bool) -> list[Any]:
        encode = self._theirs.encode
        return [SimpleNamespace(ids=encode(t, add_special_tokens=add_special_tokens, verbose=False)) for t in texts]

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> Any:
        return self._theirs.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
