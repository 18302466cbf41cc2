"""Tools whose input is free text, or follows a regex or a Lark grammar, in every chat format."""

import json
import re
from itertools import product

import pytest

from tests.chat.scripted import model
from tests.chat.test_formats import ONE_OF_EACH, ONE_OF_EACH_NOTATION, assistant, parsed, written_by
from tests.constraints.guided import driver
from tests.constraints.test_constraint_properties import rounds
from tokenloom.constraints import lark_nodes, syntax
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.limits import Clock
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint

# Lines of any text, as in the patches of coding agents.
EDITS = """
start: "== edits" LF file+ "== done" LF?
file: "file " /.+/ LF line*  // a comment
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
IS_EDITS = re.compile(r"== edits\n(file .+\n([+-].*\n)*)+== done\n?").fullmatch
SUMS = """
?start: sum
sum: sum "+" atom | atom
atom: INT | TEXT | "(" sum ")"
TEXT: /"[^"]*"/
%import common (INT, WS)
%ignore WS
"""


def is_sum(text):
    text = re.sub(r'"[^"]*"|[0-9]+', "1", text)
    while text != (text := re.sub(r"\(\s*1\s*\)|1\s*\+\s*1", "1", text)):
        pass
    return text.strip() == "1"


def custom(kind=None, definition=None):
    grammar = {"format": {"type": "grammar", "syntax": kind, "definition": definition}} if kind else {}
    return {"type": "custom", "name": "run", "description": "Runs it."} | grammar


def call(template, text, kind="special"):
    return written_by(template, kind, assistant([("run", {"input": text})], reasoning_content="Hm."))


CASES = {
    "text": (custom(), 'print("é\\n")\n\t<b>', lambda text: True),
    "regex": (custom("regex", r'"\d+"\n\\'), '"12"\n\\', re.compile(r'"\d+"\n\\').fullmatch),
    "lines": (custom("lark", EDITS), '== edits\nfile a.py\n-\tx = "é\\n"\n+\n+</p>\n== done\n', IS_EDITS),
    "nested": (custom("lark", SUMS), '(1 + ("a\\t\t</b>"\n+ 23)) + 4', is_sum),
}


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_an_input_that_fits_passes_token_for_token(template):
    served = model(template, "special")
    for tool, text, fits in CASES.values():
        written = call(template, text)
        answer = served.wanting(served.turn(tools=[tool]), written)
        assert fits(text) and parsed(answer) == [("run", {"input": text})]
        assert answer.tokens == served.vocabulary.encode(written, start=False)


@pytest.mark.parametrize("case", ["regex", "lines", "nested"])
@pytest.mark.parametrize("template", ONE_OF_EACH_NOTATION)
def test_a_forced_input_fits_whatever_the_model_wants_and_whatever_the_budget(template, case):
    (tool, text, fits), served = CASES[case], model(template, "special")
    fields = {"finish_match": True}
    turn = served.turn(tools=[tool], tool_choice={"type": "custom", "name": "run"}, fields=fields)
    # The second is cut off inside a quotation, where the tag that ends the argument would be text to the grammar.
    answers = [served.wanting(turn, call(template, wrong), 190) for wrong in ("rm -rf", text[:9])]
    answers += [served.at_random(turn, rng.random(), rng.randint(130, 160)) for rng in rounds("custom", 2)]
    for answer in answers:
        [(name, arguments)] = parsed(answer)
        assert name == "run" and list(arguments) == ["input"] and fits(arguments["input"]), arguments


@pytest.mark.parametrize("case", ["lines", "nested"])
def test_a_real_vocabulary_s_tokens_may_span_terminals_and_escapes(case):
    (tool, text, _), served = CASES[case], model("qwen3", "bpe")
    written = call("qwen3", text, "bpe")
    answer = served.wanting(served.turn(tools=[tool], tool_choice="required"), written)
    assert answer.tokens == served.vocabulary.encode(written, start=False)


@pytest.mark.parametrize("rule", ['e "+" e | e "*" e | t', 't "+" e | t "*" e | t'])
def test_an_ambiguous_grammar_is_followed_far_and_deep(rule):
    served, grammar = model("glm5_1", "special"), f'start: e\ne: {rule}\nt: "1" | "(" e ")"'
    text = "(1+1*" * 16 + "1+" * 40 + "1" + ")" * 16
    answer = served.wanting(served.turn(tools=[custom("lark", grammar)]), call("glm5_1", text))
    assert parsed(answer) == [("run", {"input": text})]


def test_the_model_is_shown_the_format():
    served = model("qwen3", "bytes")
    prompt = served.vocabulary.decode(served.turn(tools=[custom("lark", EDITS)]).request.prompt.tokens)
    assert "Runs it." in prompt and json.dumps(EDITS)[1:-1] in prompt


def in_a_string(grammar):
    """Whether a text matches, on which llguidance and the automaton must agree."""
    root = syntax.quoted(lark_nodes.translate(grammar, Clock(5)))
    compiled, automaton = driver().compiler.grammar_of(root, "tools", ()), Automaton(root, Clock(5))

    def matches(text):
        written = json.dumps(text, ensure_ascii=False)
        verdict = automaton.matches(written, Clock(5))
        assert verdict == compiled.matches(written.encode()), (grammar, text)
        return verdict

    return matches


def language(rules, longest):
    """The short texts of the rule start, by applying the rules until nothing new comes."""
    texts = {name: set() for name in rules} | {'"a"': {"a"}, r'"\n"': {"\n"}, '"a"?': {"", "a"}}
    for _ in range(len(rules) * (longest + 2)):
        for name, branches in rules.items():
            for branch in branches:
                made = {""}
                for symbol in branch:
                    made = {a + b for a in made for b in texts[symbol] if len(a + b) <= longest}
                texts[name] |= made
    return texts["start"]


def test_a_grammar_keeps_its_language_with_any_recursion():
    symbols = ["start", "b", "c", '"a"', r'"\n"', '"a"?']
    for rng in rounds("recursion", 25):
        rules = {name: [rng.choices(symbols, k=rng.randint(1, 3)) for _ in range(2)] for name in symbols[:3]}
        rules["start"].append(rng.choices(symbols[3:], k=2))
        grammar = "\n".join(f"{name}: {' | '.join(map(' '.join, each))}" for name, each in rules.items())
        texts = ["".join(letters) for size in range(5) for letters in product("a\n", repeat=size)]
        assert set(filter(in_a_string(grammar), texts)) == language(rules, 4), grammar


def test_terminals_mean_what_they_do_to_llguidance():
    texts = ["", "7", "-7", "1.", ".5", "+1e-3", "e4", "f", "G", "_a1", "ab", " \t", "\r\n\n", "\n", "\r", "\f", "AB"]
    texts += ['"a\\""', '"a"b"', "# c", "// c", "-- c", "/* * */", "/**/*/", "aaa", "aaaa", "é\\", "A"]
    terminals = [f"X\n%import common.{name} -> X" for name in lark_nodes._COMMON]
    for body in [*terminals, '"ab"i', '"a".."f"', '"a"~2..3', '"a"{3,}', r'"\u00e9\\" | "\x41"', "/[a-b]+/i"]:
        grammar = driver().compiler.grammar(Constraint("grammar", f"start: {body}"))
        expected = [text for text in texts if grammar.matches(text.encode())]
        assert expected and list(filter(in_a_string(f"start: {body}"), texts)) == expected, body


@pytest.mark.parametrize(
    ("tool", "problem"),
    [
        (custom("lark", 'start: "a" missing'), "format of run.*missing"),
        (custom("lark", 'start: "a"\nb: ("c"'), "format of run.*line 2"),
        (custom("lark", "start: A\nA: /a+/ & /aa/"), "line 2, column 9 is not supported"),
        (custom("lark", "start: a\na[lazy]: /.*x/"), "options.*line 2"),
        (custom("lark", 'start: "a" start'), "matches no text"),
        (custom("regex", "a(?<=a)"), "format of run.*lookbehind"),
        (custom("regex", "a{20000}"), "format of run.*shortest match"),
        (custom("gbnf", "root ::= x"), '"lark" or "regex"'),
        ({"type": "custom"}, "with a name"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused_by_the_tools_name(tool, problem):
    with pytest.raises(RequestError, match=f"^tools: .*{problem}"):
        model("qwen3", "bytes").turn(tools=[tool])
