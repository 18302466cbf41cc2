"""What a guide promises the engine: masks, endings, forced tokens, healing and bounded work."""

import gc
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

from tests.constraints.guided import NAMES, allowed, driver
from tokenloom.constraints import guides, limits
from tokenloom.errors import GenerationError, RequestError

SUMS = 'start: sum\nsum: term ("+" term)*  // a comment with <marks>\nterm: /\\d{1,3}/ | "(" sum ")" | /x/i'


@pytest.mark.parametrize("name", NAMES)
def test_once_the_model_is_overruled_fixed_text_costs_no_sampled_steps(name):
    model, sentence = driver(name), "The flamingos 🦩🦩🦩 stood in the 鬱蒼 woods. Were they pink? " * 3
    guide = model.guide("regex", re.escape(sentence) + "(yes|no)")
    written = model.spell(guide.advance(model.ids[b"z"])).decode()
    assert written in (sentence, sentence[:-1])


def test_forced_text_is_tokenized_as_the_tokenizer_would(monkeypatch):
    # A draft is cut short when its time is up, and this test is not about speed.
    monkeypatch.setattr(guides, "STEP_SECONDS", 10)
    monkeypatch.setattr(guides, "BURST_SECONDS", 20)
    text = "Unquestionably, tokenization's idiosyncrasies matter. " * 9 + "Truly."
    guide = driver().guide("choice", [text])
    assert guide.draft(500)[:9] == driver().vocabulary.encode(text)[:9]
    assert guide.advance(driver().ids[b"z"]) == driver().vocabulary.encode(text) and guide.finished


def test_a_forced_run_ends_before_a_token_that_could_reach_past_it():
    model = driver()
    guide = model.guide("regex", "The answer is (yes|no)")
    assert model.spell(guide.advance(model.ids[b"z"])) == b"The answer is"
    assert model.ids[b" yes"] in allowed(guide.mask())


@pytest.mark.parametrize("name", NAMES)
def test_only_text_tokens_and_the_given_end_tokens_are_allowed(name):
    model = driver(name)
    for ends in (frozenset(), model.vocabulary.end_tokens, frozenset({0, 1})):
        mask = model.guide("regex", "(?s).*", end_tokens=ends).mask()
        assert len(mask) == -(-model.vocabulary.width // 32)
        assert {token for token in allowed(mask) if not model.vocabulary.pieces[token]} <= ends <= set(allowed(mask))
        assert not ends & set(allowed(model.guide("regex", "(?s).+", end_tokens=ends).mask()))


def test_a_special_tokens_name_is_written_as_plain_text():
    answer = driver().sample("choice", ["a<|im_end|>b"], 20)
    assert (answer.text, answer.finished) == ("a<|im_end|>b", True)


def test_a_budget_ends_a_sentence_with_its_full_stop():
    wish = "one two three four five six seven."
    answer = driver().write("regex", r"[a-z ]+\.", wish, budget=6)
    assert (answer.text, answer.finished, answer.steered) == ("one two three four five.", True, True)
    cut = driver().write("regex", r"[a-z ]+\.", wish, budget=7)
    assert (cut.text, cut.steered) == ("one two three four five six.", True)
    assert not driver().write("regex", r"[a-z ]+\.", wish, budget=8).steered


def test_without_finish_match_a_spent_budget_is_not_finished():
    for pattern in ("one two three four", "[a-z]+"):
        answer = driver().sample("regex", pattern, 2, finish_match=False, end_tokens=frozenset())
        assert (len(answer.tokens), answer.finished, answer.steered) == (2, False, False)


def test_a_budget_that_no_match_fits_is_refused_with_the_need():
    with pytest.raises(RequestError, match="needs 4 tokens") as refusal:
        driver().guide("regex", "one two three four( five)?", 3)
    assert refusal.value.param == "max_length"
    assert driver().guide("regex", "a*", 0).finished


def test_the_ending_is_the_fewest_tokens_rather_than_the_fewest_bytes():
    assert driver().sample("choice", ["x y z", "information"], 1).text == "information"


def test_a_pattern_with_a_least_length_is_padded_to_it():
    schema = {"type": "string", "pattern": "^[a-z ]+!$", "minLength": 400}
    value = json.loads(driver().sample("json_schema", schema, 120).text)
    assert len(value) >= 400 and re.search(schema["pattern"], value)


def test_a_character_that_the_model_cannot_write_is_never_needed():
    assert driver().sample("regex", "a\x04|bcd", 9).text == "bcd"
    with pytest.raises(RequestError, match="this model can write"):
        driver().guide("regex", "a\x04")


@pytest.mark.parametrize("choices", [["", "a", "a.b", 'q"\\\n\x7f\0'], [f"word {n}" for n in range(300)]])
def test_a_choice_is_exactly_its_texts(choices):
    assert all(driver().accepts("choice", choices, text) for text in choices[:4] + choices[-4:])
    assert not any(driver().accepts("choice", choices, text) for text in ("axb", "word ", "word 300"))


def test_healing_lets_the_first_token_cross_the_prompts_end():
    model = driver("gpt2")
    guide = model.guide(None, None, prefix=b":")
    assert set(allowed(guide.mask())) == {token for piece, token in model.ids.items() if piece.startswith(b":")}
    assert guide.advance(model.ids[b"://"]) == [model.ids[b"://"]]
    assert guide.mask() is None and not guide.finished
    healed = allowed(model.guide("regex", "//[a-z]+", prefix=b":").mask())
    assert {model.spell([token]) for token in healed} == {b":", b":/", b"://"}


def test_a_grammar_is_followed_and_its_regexes_are_pythons():
    assert all(driver().accepts("grammar", SUMS, text) for text in ("1", "(12+X)+٣"))
    assert not any(driver().accepts("grammar", SUMS, text) for text in ("(1", "1234", "1+"))
    assert driver().accepts("grammar", "start: /\\w{,2}/ INT\n%import common.INT\n%ignore /[ ]/", "²a 12")
    assert not driver().write("grammar", SUMS, "((((1))))", budget=2).finished


def test_a_token_outside_the_mask_fails_that_answer_alone():
    broken, sound = (driver().guide("regex", "[ab]+c", finish_match=False) for _ in range(2))
    with pytest.raises(GenerationError, match="regex"):
        broken.advance(driver().ids[b"z"])
    assert sound.advance(driver().ids[b"a"]) and sound.advance(driver().ids[b"c"]) and sound.finished


def test_an_answer_whose_masks_would_stall_the_worker_fails():
    with pytest.raises(RequestError, match="too complex"):
        driver().write("regex", "(.{0,40}[a-m]){40}z", "a black camel came back " * 40)


def test_threads_that_share_a_translation_get_the_answers_of_one_thread():
    def answer(seed):
        return driver().sample("json_schema", {"type": "array", "minItems": 2}, 12, seed).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(24))) == list(map(answer, range(24)))


def test_only_a_long_compile_rests_and_mostly_while_a_model_is_generating(monkeypatch):
    def rests(generating, pattern):
        monkeypatch.setattr(limits.Activity, "is_generating", lambda: generating)
        with mock.patch.object(limits.time, "sleep", wraps=time.sleep) as sleep, suppress(RequestError):
            driver().guide("regex", pattern)
        return sum(call.args[0] for call in sleep.call_args_list)

    slow = HOSTILE["many lookaheads"][1]
    assert rests(True, "quick") == 0
    assert rests(True, slow) > 2 * rests(False, slow)


def chained(count, line):
    return "start: A0\n" + "".join(line.format(i, i + 1) + "\n" for i in range(count)) + f'A{count}: "a"'


HOSTILE = {
    "nested counts": ("regex", "((a{1,999}){1,999}){1,999}", "repetitions"),
    "long forced run": ("regex", "a{99999}|b", "shortest match"),
    "deep groups": ("regex", "(" * 5000 + ")" * 5000, "nested"),
    "long pattern": ("regex", "a" * 10**6, "characters"),
    "many optionals": ("regex", "a?" * 1000, "optional|complex"),
    "slow classes": ("regex", "(?i)" + "[\0-\uffff]" * 3000, "complex"),
    "many lookaheads": ("regex", "".join(f"(?=.*{c})" for c in "abcdefghijklmnopqrstuvwxyz") + ".*", "complex"),
    "many choices": ("choice", ["x"] * 10**6, "characters"),
    "deep schema": ("json_schema", json.loads('{"items":' * 200 + "true" + "}" * 200), "nest"),
    "wide schema": ("json_schema", {"properties": {f"p{i}": {} for i in range(700)}}, "700 properties"),
    "combinations": ("json_schema", {"allOf": [{"anyOf": [{}, {}]}] * 40}, "combinations"),
    "backtracking": ("json_schema", {"const": "a" * 50 + "b", "pattern": "^(a+)+$"}, "matches no text"),
    "huge count": ("json_schema", {"type": "array", "minItems": 10**9}, "shortest match"),
    "deep terminals": ("grammar", chained(4100, "A{}:A{}"), "definitions"),
    "doubling terminals": ("grammar", chained(40, "A{0}: A{1} A{1}"), "pieces"),
    "optional terminals": ("grammar", "start: A\nA: " + '"a"? ' * 4000, "optional"),
    "counts in a terminal": ("grammar", "start: /((a{999}){999}){999}/", "repetitions"),
    "counted groups": ("grammar", 'start: A\nA: (("a"{999}){999}){999}', "pieces"),
    "long rule": ("grammar", 'start: "a"{99999999}', "repetitions"),
    "counted groups in a rule": ("grammar", 'start: (("a"{1,999}){1,999}){1,999}', "repetitions"),
    "huge after a choice": ("grammar", 'start: ("x"|"y") B{9999}\nB: /a{4000}/', "shortest match"),
    "huge at once": ("grammar", "start: B~9999\nB: /a{4000}/", "shortest match"),
    "doubling rules": ("grammar", chained(40, "A{0}: A{1} A{1}").lower(), "shortest match"),
    "chained counts": ("grammar", chained(990, "A{0}: A{1}{{1,100000000}}").lower(), "repetitions"),
    "chained smaller counts": ("grammar", chained(990, "A{0}: A{1}{{1,99999}}").lower(), "large|complex|repetitions"),
    "huge ignored text": ("grammar", 'start: "a"\n%ignore ("b"{999}){999}', "pieces"),
}


@pytest.fixture
def settled_heap():
    """Keeps the collector from walking whatever other tests have loaded."""
    gc.freeze()


@pytest.mark.usefixtures("settled_heap")
@pytest.mark.parametrize(("kind", "value", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_a_hostile_constraint_is_refused_within_a_second(kind, value, reason):
    model, start = driver(), time.thread_time()
    with pytest.raises(RequestError, match=reason) as refusal:
        model.guide(kind, value)
    assert refusal.value.param == kind
    assert time.thread_time() - start < 1
