"""Drives guides as the engine does, with seeded random choices in place of a model."""

import random
from dataclasses import dataclass
from functools import cache

import numpy as np
from transformers import AutoTokenizer

from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.constraints import Compiler
from tokenloom.sampling.guide import Constraint
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

_HUB = {
    "gpt2": ("openai-community/gpt2", 50257),
    "pythia": ("EleutherAI/pythia-70m-deduped", 50304),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 49152),
}
NAMES = [*_HUB, "sentencepiece"]


@dataclass
class Answer:
    tokens: list[int]
    data: bytes
    steps: int
    finished: bool
    steered: bool

    @property
    def text(self):
        return self.data.decode()


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


class Driver:
    def __init__(self, tokenizer, width):
        self.vocabulary = Vocabulary(adopt(tokenizer), width)
        self.compiler = Compiler(self.vocabulary)
        self.ids = {piece: token for token, piece in enumerate(self.vocabulary.pieces) if piece}
        self._sizes = np.array([len(piece) for piece in self.vocabulary.pieces])

    def guide(self, kind, value, budget=1000, whitespace="model", **options):
        options = {"finish_match": True, "end_tokens": self.vocabulary.end_tokens} | options
        return self.compiler.compile(kind and Constraint(kind, value, whitespace), budget=budget, **options)

    def allowed(self, guide):
        return np.arange(self.vocabulary.size) if (mask := guide.mask()) is None else allowed(mask)

    def spell(self, tokens):
        return b"".join(self.vocabulary.pieces[token] for token in tokens)

    def sample(self, kind, value, budget, seed=0, **options):
        """Half the choices are of single bytes, which reach punctuation, escapes and split characters."""
        rng, guide = random.Random(seed), self.guide(kind, value, budget, **options)
        tokens, steps = list(guide.begin()), 0
        while not guide.finished and len(tokens) < budget:
            choices = self.allowed(guide)
            short = choices[self._sizes[choices] <= 1]
            tokens += guide.advance(int(rng.choice(short if len(short) and rng.random() < 0.5 else choices)))
            steps += 1
        assert len(tokens) <= budget
        ended = bool(tokens) and tokens[-1] in self.vocabulary.end_tokens
        assert all(self.vocabulary.pieces[token] for token in tokens[: len(tokens) - ended])
        return Answer(tokens, self.spell(tokens), steps, guide.finished, guide.steered)

    def write(self, kind, value, text, budget=5000, **options):
        """Try to answer with `text`, always by the longest token that is allowed."""
        guide, goal = self.guide(kind, value, budget, **options), text.encode()
        tokens, steps = list(guide.begin()), 0
        while not guide.finished and len(tokens) < budget and goal.startswith(done := self.spell(tokens)):
            rest, mask = goal[len(done) :], guide.mask()
            wishes = [self.ids.get(rest[:size]) for size in range(min(len(rest), 32), 0, -1)]
            wishes = [token for token in wishes if token is not None] if rest else self.vocabulary.end_tokens
            token = next((token for token in wishes if mask is None or mask[token // 32] >> token % 32 & 1), None)
            if token is None:
                break
            tokens += guide.advance(token)
            steps += 1
        return Answer(tokens, self.spell(tokens), steps, guide.finished, guide.steered)

    def follow(self, kind, value, tokens, budget=5000, **options):
        """What comes of a model that would write just these tokens if it were left free."""
        guide, answer = self.guide(kind, value, budget, **options), []
        for token in tokens:
            if guide.finished or answer != tokens[: len(answer)] or token not in self.allowed(guide):
                break
            answer += guide.advance(token)
        return answer

    def split(self, text, rng):
        """Any of the ways to spell a text in tokens, as a model is free to choose."""
        rest, tokens = text.encode(), []
        while rest:
            size = rng.choice([size for size in range(1, min(len(rest), 32) + 1) if rest[:size] in self.ids])
            tokens, rest = [*tokens, self.ids[rest[:size]]], rest[size:]
        return tokens

    def accepts(self, kind, value, text, **options):
        answer = self.write(kind, value, text, **options)
        assert not answer.steered, "the budget was far away"
        return answer.finished and answer.data == text.encode()


@cache
def driver(name="smollm2"):
    if name in _HUB:
        return Driver(AutoTokenizer.from_pretrained(_HUB[name][0]), _HUB[name][1])
    return Driver(sentencepiece_tokenizer(), len(sentencepiece_tokenizer()))


def needed_budget(model, kind, value, **options):
    """What the refusal of a budget of one token says is needed."""
    try:
        model.guide(kind, value, 1, **options)
    except ValueError as error:
        if error.param != "max_length":
            raise
        return int(error.problem.split(" needs ")[1].split()[0].replace(",", ""))
    return 1


def tight_budget(model, kind, value, rng, **options):
    return needed_budget(model, kind, value, **options) + rng.choice([0, 0, 1, 2, 5, 20])
