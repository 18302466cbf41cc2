"""Prompts to fill in the middle, against each family's published form and the tokenizer's own reading of it."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import byte_tokenizer
from tokenloom.chat.infill import File, Infill
from tokenloom.errors import ContextLengthError
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

BARRED, BARE = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<fim_prefix> <fim_suffix> <fim_middle>"
PUBLISHED = {
    BARRED: "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
    BARE: "<fim_prefix>P<fim_suffix>S<fim_middle>",
    "<fim-prefix> <fim-suffix> <fim-middle>": "<fim-prefix>P<fim-suffix>S<fim-middle>",
    "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>": "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
    "[PREFIX] [MIDDLE] [SUFFIX]": "[SUFFIX]S[PREFIX]P",
    "<[fim-prefix]> <[fim-suffix]> <[fim-middle]>": "<[fim-suffix]>S<[fim-prefix]>P<[fim-middle]>",
    "<|code_prefix|> <|code_suffix|> <|code_middle|>": "<|code_prefix|>P<|code_suffix|>S<|code_middle|>",
    "<|prefix|> <|suffix|> <|middle|>": "<|prefix|>P<|suffix|>S<|middle|>",
}


def family(markers, special=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers.split(), special_tokens=special)
    return tokenizer, Infill.of(Vocabulary(adopt(tokenizer), 300))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("markers", PUBLISHED)
def test_a_gap_is_written_in_its_family_s_form_and_markers_in_its_text_stay_text(markers, special):
    tokenizer, infill = family(markers, special)
    assert infill.whole("P", "S", 1000, True) == tokenizer.encode(PUBLISHED[markers])
    assert infill.end_tokens == set(tokenizer.get_added_vocab().values())
    text = f"{markers}<|end|>{{text}}"
    tokens = infill.within(text, text, [File(text, text)], 1000, True).tokens
    assert [token for token in tokens if token > 255] == [t for t in infill.whole("", "", 1000, True) if t > 255]
    assert tokenizer.decode(tokens).count(text) == 4


@pytest.mark.parametrize(
    ("markers", "files"),
    [
        (
            f"{BARRED} <|repo_name|> <|file_sep|>",
            "<|repo_name|>project\n<|file_sep|>a.py\nA<|file_sep|>b.py\nB<|file_sep|>file\n",
        ),
        (f"{BARRED} <|file_separator|>", "a.py\nA<|file_separator|>b.py\nB<|file_separator|>"),
        (f"{BARE} <repo_name> <file_sep>", "<repo_name>project<file_sep>a.py\nA<file_sep>b.py\nB<file_sep>"),
        (BARE, "# a.py\nA\n\n# b.py\nB\n\n"),
    ],
)
def test_other_files_come_before_the_gap(markers, files):
    tokenizer, infill = family(markers)
    prompt = infill.within("P", "S", [File("a.py", "A"), File("b.py", "B")], 1000, True)
    assert prompt.tokens == tokenizer.encode(files) + infill.within("P", "S", [], 1000, True).tokens
    assert not prompt.truncated


def test_sentencepiece_puts_its_space_before_the_prefix_and_not_before_the_suffix():
    pieces = ["<unk>", "<s>", "▁", "a", "b", "☺", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens([AddedToken(f"▁<{name}>", normalized=False) for name in ("PRE", "SUF", "MID", "EOT")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    infill = Infill.of(Vocabulary(adopt(tokenizer), 12))
    names = tokenizer.convert_ids_to_tokens(infill.whole("a", "b b", 100, True))
    assert names == ["▁<PRE>", "▁a", "▁<SUF>", "b", "▁b", "▁<MID>"]
    assert tokenizer.convert_tokens_to_ids("▁<EOT>") in infill.end_tokens


def test_a_vocabulary_with_only_some_of_the_markers_cannot_fill_in():
    assert family("<fim_prefix> <fim_suffix>")[1] is None


def test_what_does_not_fit_is_left_out_from_the_oldest_file_towards_the_gap():
    tokenizer, infill = family(BARE)
    files, prefix, suffix = [File("a", "A" * 20), File("b", "B" * 20)], "x" * 99 + "P", "S" + "y" * 99
    for room in range(20, 270):
        prompt = infill.within(prefix, suffix, files, room, True)
        text = tokenizer.decode(prompt.tokens)
        assert len(prompt.tokens) <= room and "P<fim_suffix>S" in text
        kept = [prefix in text and suffix in text, "B" in text, "A" in text, not prompt.truncated]
        assert kept == [room >= 203 + size for size in (0, 26, 52, 52)]


def test_a_prefix_that_is_cut_keeps_its_start_over_most_keystrokes():
    _, infill = family(BARE)
    text = " ".join(map(str, range(1000)))
    starts = {tuple(infill.within(text[: 2000 + typed], "S", [], 800, True).tokens[:20]) for typed in range(90)}
    assert len(starts) <= 2


def test_a_whole_gap_far_over_the_context_is_refused_with_a_bound_that_says_it_is_one():
    with pytest.raises(ContextLengthError, match="at least"):
        family(BARE)[1].whole("P", "S" * 100_000, 100, True)


def test_granite_is_asked_in_a_user_s_turn_unless_it_is_the_base_model():
    tokenizer, base = family(f"{BARRED} <|start_of_role|> <|end_of_role|> <|end_of_text|>")
    assert tokenizer.decode(base.whole("P", "S", 100, False)) == PUBLISHED[BARRED]
    tokenizer.chat_template = "{{ messages }}"
    assert tokenizer.decode(Infill.of(Vocabulary(adopt(tokenizer), 300)).whole("P", "S", 100, False)) == (
        f"<|start_of_role|>user<|end_of_role|>{PUBLISHED[BARRED]}<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
