"""Real chat templates on small tokenizers, and stand-ins for a model: one that wants a given text, and a random one."""

import os
import random
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.tiny import SMOLLM2, byte_tokenizer
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.chat import Chat, Conversation, gather
from tokenloom.constraints import Compiler
from tokenloom.engine.intake import Intake
from tokenloom.engine.output import Finish, Timing, Usage, join
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

HI = [{"role": "user", "content": "Hi"}]
MARKERS = re.findall(
    r"\S+",
    """<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|python_tag|>
    <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|channel|> <|message|> <|end|> <|start|> <|constrain|>
    [TOOL_CALLS] [ARGS] [THINK] [/THINK] <function_calls> </function_calls> <|tool_call_start|> <|tool_call_end|>
    <|tool_call|>""",
)
# These are tokens too, but a random model is fond of them only where a test says so.
RARER_MARKERS = re.findall(
    r"\S+",
    """<|/tool_call|> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜>
    <｜tool▁calls▁end｜> <|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|open|> <|sep|>
    <|tool_calls_section_end|> <|close|> <minimax:tool_call> </minimax:tool_call> ]<]minimax[>[ ｜DSML｜""",
)
NO_GUIDE = SimpleNamespace(finished=False, steered=False, begin=list, mask=lambda: None, advance=lambda token: [token])


def trl_templates():
    """The folder of real templates that the package trl ships. It is never imported."""
    if (spec := find_spec("trl")) is None:
        pytest.skip("trl is not installed: pip install --no-deps trl")
    return Path(spec.origin).parent / "chat_templates"


def template_path(name):
    if name.startswith("llama.cpp/"):
        if not (checkout := os.environ.get("LLAMA_CPP")):
            pytest.skip("LLAMA_CPP does not name a checkout of llama.cpp, which has this template")
        return Path(checkout, "models/templates", f"{name.removeprefix('llama.cpp/')}.jinja")
    own = Path(__file__).parent / "templates" / f"{name}.jinja"
    return own if own.exists() else trl_templates() / f"{name}.jinja"


@cache
def vocabulary_of(kind):
    vocabulary = Vocabulary(adopt(tokenizer := tokenizer_of(kind)), len(tokenizer) + 3)
    return vocabulary, cache(lambda: Compiler(vocabulary))


@cache
def tokenizer_of(kind):
    """The markers are `special` tokens, `added` ones, `bytes`, or cut anywhere by `bpe` or `sentencepiece`."""
    if kind in ("bpe", "sentencepiece"):
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2) if kind == "bpe" else sentencepiece_tokenizer()
    else:
        # gpt-oss has a marker with the name of the byte tokenizer's own end token.
        bytes_only = byte_tokenizer().backend_tokenizer
        backend = Tokenizer(bytes_only.model)
        backend.pre_tokenizer, backend.decoder = bytes_only.pre_tokenizer, bytes_only.decoder
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|stop|>", bos_token="<|stop|>")
        if kind != "bytes":
            names = [*MARKERS, *RARER_MARKERS]
            tokenizer.add_tokens([AddedToken(name, special=kind == "special", normalized=False) for name in names])
    return tokenizer


class Model:
    """A template and a tokenizer, driven as the engine drives them."""

    def __init__(self, template, kind, format_name=None):
        self.path = template_path(template)
        self.vocabulary, compiler = vocabulary_of(kind)
        self.tokenizer, self.end = tokenizer_of(kind), tokenizer_of(kind).eos_token_id
        self.chat = Chat(self.vocabulary, compiler, template_file=str(self.path), format_name=format_name)
        self._compiler = compiler

    def render(self, messages, tools=None, **options):
        """What transformers alone makes of a conversation."""
        source = self.path.read_text()
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, **options
        )

    def turn(self, messages=HI, fields=None, **conversation):
        return self.chat.prepare(
            Conversation(messages=messages, **conversation), **{"finish_match": False} | (fields or {})
        )

    def wanting(self, turn, text, budget=2000):
        """The answer of a model that writes `text` where it may, and otherwise the first token that is allowed."""
        wanted = [*(self.vocabulary.encode(text, start=False) if isinstance(text, str) else text), self.end]
        wanted.reverse()

        def choose(allowed):
            token = wanted.pop() if wanted else self.end
            return token if allowed[token] else int(allowed.argmax())

        return self._answer(turn, choose, budget)

    def at_random(self, turn, seed, budget, liked=()):
        """The answer of a model that knows nothing, but is fond of markers, of the `liked` texts, and of ending."""
        rng, vocabulary = random.Random(seed), self.vocabulary
        phrases = [vocabulary.encode(text, start=False) for text in (*MARKERS, *liked * 6, *'"]}),\n')] + [[self.end]]
        wanted = []

        def choose(allowed):
            if not wanted and rng.random() < 0.5:
                wanted.extend(reversed(rng.choice(phrases)))
            if wanted and allowed[token := wanted.pop()]:
                return token
            wanted.clear()
            return int(rng.choice(np.flatnonzero(allowed)))

        return self._answer(turn, choose, budget)

    def _answer(self, turn, choose, budget):
        request, ends = turn.request, self.vocabulary.end_tokens
        if request.compiled:
            guide = request.compiled.guide(budget, ends)
        elif request.constraint:
            guide = self._compiler().compile(request.constraint, budget=budget, finish_match=False, end_tokens=ends)
        else:
            guide = NO_GUIDE
        tokens = guide.begin()
        while not guide.finished and len(tokens) < budget and not ends.intersection(tokens[-1:]):
            mask = guide.mask()
            allowed = np.ones(self.vocabulary.size, bool)
            if mask is not None:
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.vocabulary.size]
            tokens = tokens + guide.advance(choose(allowed))
        assert len(tokens) <= budget
        reason = "stop" if guide.finished or ends.intersection(tokens[-1:]) else "length"
        return Answer(turn, outputs_of(self.vocabulary, request, tokens, reason), tokens, ends)


def outputs_of(vocabulary, request, tokens, reason="length"):
    """What the engine publishes for these tokens, one at a time."""
    answer, outputs = Intake(vocabulary, 2**20, False)._answer(request, vocabulary.end_tokens, 0, ""), []
    for token in tokens:
        answer.publish(token, token in vocabulary.end_tokens)
        outputs.append(answer.take(0))
    answer.text.finish()
    outputs.append(answer.take(0))
    outputs[-1].finish = Finish(reason, 0, Usage(0, len(tokens), 0), Timing(0, 0, 0), False)
    return outputs


class Answer:
    """An answer, which must read the same whole as a token at a time."""

    def __init__(self, turn, outputs, tokens, ends):
        reader = turn.reader()
        self.events = [event for output in outputs for event in reader.read(output)]
        self.message, whole = gather(self.events), gather(turn.read(join(outputs)))
        self.tokens = [token for token in tokens if token not in ends]
        self.content, self.reasoning, self.end = whole.content, whole.reasoning, whole.end
        self.calls = [(call.name, call.arguments) for call in whole.tool_calls]
        streamed = self.message
        assert (streamed.content, streamed.reasoning, streamed.end) == (self.content, self.reasoning, self.end)
        assert [(call.name, call.arguments) for call in streamed.tool_calls] == self.calls


model = cache(Model)


def tool(name, properties=None, required=(), **function):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters} | function}
