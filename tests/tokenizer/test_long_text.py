"""Texts that are tokenized in windows, against the same tokenizer on the whole text."""

import random
from itertools import chain
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.tiny import GRANITE, SMOLLM2
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.tokenizer import long_text
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.long_text import WINDOW, encoder_of, token_runs
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

PROSE = Path(long_text.__file__).read_text()
UNITS = [*". \n7a🦩", " \n", "1234567", "你好", "e\u0301", "=-", "<s>", "<|im_end|>", "\r\n"]


def tokenizer_of(name):
    if "/" in name:
        tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    if name == "unigram":
        pieces = ["?", "▁", ".", "..", "...", "▁.", "a", "aa", "7", "=-", "e", "t", "▁t"]
        tokenizer = Tokenizer(models.Unigram([(piece, -2 - index / 7) for index, piece in enumerate(pieces)], 0))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        return tokenizer
    # As in Llama 2, the whole text is one word, and the space that is put before it merges with a dot.
    merges = [("▁", "."), (".", "."), ("..", ".."), ("a", "a"), ("▁", "▁")]
    pieces = [*"?▁.a\n", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE, "sentence-transformers/all-MiniLM-L6-v2", "one word", "unigram"])
def test_windows_give_the_ids_of_the_whole_text(name, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 8192)
    encode, rng = encoder_of(tokenizer_of(name)), random.Random(0)
    parts = [PROSE[: rng.randrange(600)] + " " + unit * (rng.randrange(1200) // len(unit)) for unit in UNITS * 3]
    texts = [" ".join(rng.sample(parts, len(parts)))]
    if name != "unigram":
        texts += [f"x {unit * 14_001}y z" for unit in ". 7a"]
    for text in texts:
        runs = list(token_runs(encode, text))
        assert len(runs) > 1 and list(chain(*runs)) == encode(text).ids


@pytest.mark.parametrize("unit", [".", " ", "a", "1,2.5\n"])
def test_the_tokenizer_is_given_a_window_at_a_time_and_little_of_the_text_twice(unit):
    encode, lengths, text = encoder_of(tokenizer_of("one word")), [], unit * (4 * WINDOW // len(unit))
    list(token_runs(lambda part: lengths.append(len(part)) or encode(part), text))
    assert max(lengths) <= WINDOW + 1 and sum(lengths) < 3 * len(text)


def test_a_text_far_over_its_limit_is_not_read_to_its_end_and_the_error_holds_a_lower_bound():
    tokenizer = sentencepiece_tokenizer()
    vocabulary, text, lengths = Vocabulary(adopt(tokenizer), len(tokenizer)), PROSE * 60, []
    whole, encode = tokenizer.encode(text), encoder_of(tokenizer.backend_tokenizer)
    assert vocabulary.encode(text) == vocabulary.encode(text, limit=len(whole)) == whole
    with pytest.raises(TooManyTokens) as raised:
        vocabulary.encode(text, limit=100, encoder=lambda part: lengths.append(len(part)) or encode(part))
    assert 100 < raised.value.at_least < len(whole) and sum(lengths) < len(text) / 2
