"""Templates render as transformers' apply_chat_template renders them, and stay in their sandbox."""

import enum
import json
import subprocess
import sys
from dataclasses import dataclass, fields

import numpy as np
import pytest
from jinja2.sandbox import SecurityError

from tests.chat.scripted import trl_templates
from tests.tiny import byte_tokenizer
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.errors import RequestError
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.jinja import time_limit

THEIRS = byte_tokenizer()
OURS = adopt(THEIRS)
USER = {"role": "user", "content": "Is <b> & é 🦩 warm? ", "name": None}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "<é>"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": PARAMETERS}}]
CALLS = [
    {"id": name * 9, "type": "function", "function": {"name": "weather", "arguments": {"city": name, "items": [1.5]}}}
    for name in "ab"
]
AGENT = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "content": "Let me look.", "reasoning": "Two cities.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": call["id"], "name": "weather", "content": "35 C"} for call in CALLS),
]
CASES = [
    ([USER], None, {"add_generation_prompt": True}),
    ([USER | {"content": [{"type": "text", "text": "Hi"}]}], [], {"enable_thinking": False, "bos_token": "B"}),
    (AGENT, TOOLS, {"add_generation_prompt": True, "reasoning_effort": "high"}),
    ([*AGENT[:2], AGENT[2] | {"content": None, "tool_calls": CALLS[:1]}, AGENT[3]], TOOLS, {}),
    ([USER, {"role": "assistant", "content": "Well, ", "thinking": "Hm."}], None, {"continue_final_message": True}),
    (
        [USER, {"role": "assistant", "content": [{"type": "text", "text": "So "}]}],
        None,
        {"continue_final_message": True},
    ),
]


def both(source, messages, tools=None, **options):
    """Each one's text, or None where it refuses."""

    def attempt(render):
        try:
            return render(chat_template=source, **options)
        except Exception:
            return None

    return (
        attempt(lambda **given: OURS.render(messages, tools, **given)),
        attempt(lambda **given: THEIRS.apply_chat_template(messages, tools, tokenize=False, **given)),
    )


def test_real_templates_render_as_in_transformers():
    paths, rendered = [path for path in trl_templates().glob("*.jinja") if "training" not in path.name], 0
    for path in paths:
        for messages, tools, options in CASES:
            ours, theirs = both(path.read_text(), messages, tools, **options)
            assert ours == theirs, (path.name, messages)
            rendered += bool(ours)
    assert rendered > len(paths) * len(CASES) / 2


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "source",
    [
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% for m in messages * 3 %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m | list }}{% endfor %}",
        "{{ value | tojson(indent=1, sort_keys=true) }}{{ value }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}{{ strftime_now('%Y') }}",
        "{{ documents }}{{ tools }}{{ eos_token }}{{ missing }}{{ {'items': 1}.items() | list }}",
    ],
)
def test_the_dialect_and_a_callers_own_objects_are_as_in_transformers(source):
    value = {"é": (Point(1), enum.StrEnum("Mood", ["calm"]).calm), "b": [np.bool_(False), object()]}
    ours, theirs = both(source, [USER], value=value)
    assert ours == theirs is not None


@pytest.mark.parametrize(
    "source", ["{{ messages.append(1) }}", "{{ messages.__class__.mro() }}", "{{ namespace(__html__=1) }}"]
)
def test_a_template_changes_and_reaches_nothing(source):
    with pytest.raises(SecurityError):
        OURS.render([USER], chat_template=source)


def test_a_template_that_runs_too_long_is_stopped_only_within_a_limit():
    source = "{% for a in messages %}{% for b in messages %}{{ b.role[0] }}{% endfor %}{% endfor %}"
    with time_limit(-1), pytest.raises(RequestError, match="takes more than"):
        OURS.render([USER] * 50, chat_template=source)
    assert OURS.render([USER] * 50, chat_template=source) == "u" * 2500


def test_a_tokenizer_is_rebuilt_from_json_without_torch_or_transformers():
    theirs, template = sentencepiece_tokenizer(), "{{ bos_token }}{{ messages[0].content }}"
    ours = adopt(theirs)
    data = {each.name: getattr(ours, each.name) for each in fields(ours)} | {"backend": ours.backend.to_str()}
    program = """
import json, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from tokenloom.tokenizer import Tokenizer, foreign
data, message, template = json.load(sys.stdin)
tokenizer = Tokenizer(**data | {"backend": foreign.parse(data["backend"])})
print(tokenizer.encode(tokenizer.render([message], chat_template=template), framed=False))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], input=json.dumps([data, USER, template]).encode()
    )
    assert json.loads(printed) == theirs.apply_chat_template([USER], chat_template=template)["input_ids"]
