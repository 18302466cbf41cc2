import random

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from tests.tiny import GPT2, PYTHIA, SMOLLM2
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.sampling.detokenizer import Detokenizer
from tokenloom.sampling.stops import StopStrings
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary


def stream(pieces, stops=(), special_names=None, **options):
    """Each piece is a token of its own."""
    pieces = list(pieces)
    text = Detokenizer(pieces, special_names, stops=StopStrings(stops) if stops else None, **options)
    for token in range(len(pieces)):
        text.push(token)
        if text.stopped:
            break
    text.finish()
    return text.take()[0]


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOLLM2])
def test_any_tokens_read_as_the_tokenizer_reads_them(name):
    tokenizer, rng = AutoTokenizer.from_pretrained(name), random.Random(0)
    vocabulary = Vocabulary(adopt(tokenizer), len(tokenizer))
    plain = [token for token in range(vocabulary.size) if token not in vocabulary.special]
    for tokens in (plain, rng.choices(plain[:300], k=5000)):  # the first are single bytes, so much is not UTF-8
        assert stream(vocabulary.pieces[token] for token in tokens) == vocabulary.decode(tokens)
    assert not any(vocabulary.pieces[token] for token in vocabulary.special)
    assert len(vocabulary.special) == {GPT2: 1, PYTHIA: 2, SMOLLM2: 17}[name]


def test_sentencepiece_keeps_the_space_before_the_first_new_word_and_starts_once():
    tokenizer = sentencepiece_tokenizer()
    vocabulary = Vocabulary(adopt(tokenizer), len(tokenizer))
    prompt, whole = vocabulary.encode("the"), vocabulary.encode("the answer 🦩")
    assert stream(vocabulary.pieces[token] for token in whole[len(prompt) :]) == " answer 🦩"
    for text in ("the", tokenizer.bos_token + "the"):
        assert vocabulary.encode(text).count(tokenizer.bos_token_id) == 1


def test_a_tokenizer_of_plain_bytes_keeps_characters_that_take_several():
    vocabulary, text = Vocabulary(adopt(ByT5Tokenizer()), 384), "déjà vu 🦩"
    assert stream(vocabulary.pieces[token] for token in vocabulary.encode(text)) == text


def test_text_ends_before_the_first_stop_to_complete_however_it_is_split():
    rng = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(rng.choices("abé", k=rng.randint(1, most))) for most in (20, 5, 4))
        data = text.encode()
        cuts = sorted(rng.choices(range(len(data)), k=rng.randint(0, 12)))
        ends = (
            text[:end].removesuffix(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        )
        assert stream([data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], stops) == next(ends, text)


@pytest.mark.parametrize(
    ("stops", "shown", "text"),
    [
        (["b<|x|>c"], False, "a"),
        (["bc"], False, "a"),
        (["x"], False, "abcd"),
        (["x"], True, "ab<|"),
        (["<|x|>d", "x"], False, "abcd"),
        (["<|x|>d", "x"], True, "ab<|x|>cd"),
    ],
)
def test_a_stop_string_may_name_a_special_token_that_is_not_shown(stops, shown, text):
    assert stream([b"ab", b"", b"cd"], stops, {1: b"<|x|>"}, show_special=shown) == text
