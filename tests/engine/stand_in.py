"""Stand-ins for a model and its device, and a way to drive an engine step by step."""

import threading
from dataclasses import replace

import numpy as np

from tokenloom.engine.answer import Answer
from tokenloom.engine.engine import Engine
from tokenloom.engine.generation import Generation
from tokenloom.engine.policy import Policy
from tokenloom.kernels.cache import CacheSize, KeysAndValues, LayerCache, State
from tokenloom.kernels.sampling import SampledBatch, placeholder
from tokenloom.kernels.step import BLOCK
from tokenloom.sampling.detokenizer import Detokenizer

PIECES = [b"a", b"b", b"c"]
NUMBERING = threading.Lock()


def sequence(tokens, max_length=1, **fields):
    return Generation(tokens=list(tokens), max_length=max_length, answer=Answer(text=Detokenizer(PIECES)), **fields)


def next_token(tokens):
    return (tokens[-1] + (len(tokens) % 23 == 0)) % 3  # long runs, so that drafts are mostly right


def resolved(chunk, picked):
    """The chunk as a device sees it, with the latest picks in place of placeholders."""
    speculative_tokens = [
        token if token >= 0 else max(0, picked[placeholder(token)]) for token in chunk.speculative_tokens
    ]
    return replace(
        chunk, tokens=chunk.tokens[: chunk.stop - len(speculative_tokens)] + speculative_tokens, speculative_tokens=()
    )


class RecordingModel:
    """Every slot of its cache records what it was computed from, and every read checks that."""

    task = "generate"
    asynchronous = False
    contents, numbers = [], {}  # of all models, so that a number in a file stands for the same in each

    def __init__(self, window=0, choose=next_token):
        self.kernels, self.window, self.choose = self, window, choose
        self.failing = lambda chunks: False
        self.steps, self.faults, self._picked = [], [], []

    def allocate(self, size):
        self.size, self.full, self.windowed, self.states = size, {}, {}, {}
        self.updates = {}  # that each slot holds in place of a state
        specs = KeysAndValues(1, 1), KeysAndValues(1, 1, window=1), State(1)
        return list(map(LayerCache, specs, (self.full, self.windowed, self.states)))

    @staticmethod
    def _cells(layer, places):
        return places if isinstance(layer.spec, State) else [(block, i) for block in places for i in range(BLOCK)]

    def read_cache(self, layer, places):
        def number(content):
            if (name := repr(content)) not in self.numbers:
                self.numbers[name] = len(self.contents)
                self.contents.append(content)
            return self.numbers[name]

        with NUMBERING:
            numbers = [number(layer.memory.get(cell)) for cell in self._cells(layer, places)]
        return np.array(numbers).reshape(len(places), -1).view(np.uint8)

    def write_cache(self, layer, places, data):
        contents = [self.contents[number] for number in data.view(int).flat]
        self.updates |= dict.fromkeys(places if isinstance(layer.spec, State) else (), 0)
        layer.memory.update(zip(self._cells(layer, places), contents, strict=True))

    def recover(self):
        pass

    def release(self, sequence):
        pass

    def extend(self, chunks):
        if self.failing(chunks):
            raise MemoryError
        chunks = [resolved(chunk, self._picked) for chunk in chunks]
        self.steps.append(chunks)
        try:
            self._check(chunks)
        except (AssertionError, LookupError) as fault:  # the engine would take it for a request's own failure
            self.faults.append(fault)
        ends = ((chunk, end) for chunk in chunks for end in range(chunk.stop - chunk.outputs + 1, chunk.stop + 1))
        return [self.choose(chunk.tokens[:end]) for chunk, end in ends]

    def _check(self, chunks):
        texts = {chunk.sequence: bytes(chunk.tokens) for chunk in chunks}

        def content(chunk, count):
            spans = [span for span in chunk.spans if span.start < count]
            seen = max([count, *(span.stop for span in spans if span.two_way)])
            described = [(span.start, span.stop, span.two_way, span.digest) for span in spans]
            return chunk.adapter, chunk.rotary_offset, described, texts[chunk.sequence][:seen]

        def places(chunk, start, window_start):
            yield from ((self.full, chunk.blocks, p) for p in range(start, chunk.stop))
            yield from ((self.windowed, chunk.window_blocks, p) for p in range(window_start, chunk.stop) if self.window)

        for chunk in chunks:
            assert chunk.start < chunk.stop
            assert not any(span.two_way and span.start < chunk.stop < span.stop for span in chunk.spans)
            for pool, table, p in places(chunk, chunk.start, chunk.start):
                pool[table[p // BLOCK], p % BLOCK] = content(chunk, p + 1)
        for chunk in chunks:
            for pool, table, p in places(chunk, 0, max(0, chunk.start - self.window + 1)):
                assert pool[table[p // BLOCK], p % BLOCK] == content(chunk, p + 1)
            if self.size.states:
                assert self.states[chunk.state] == content(chunk, chunk.start) if chunk.start else chunk.state == -1
                assert self.updates.get(chunk.state, 0) == chunk.updates < BLOCK
            if chunk.updates:
                assert self.states[chunk.base] == content(chunk, chunk.start - chunk.updates)
                assert not self.updates[chunk.base]
        for chunk in chunks:
            whole = chunk.start - chunk.updates
            for count, slot in chunk.saves:
                whole = count if count < chunk.abridged_from or count % BLOCK == 0 else whole
                self.updates[slot] = count - whole
        saves = {slot: content(chunk, count) for chunk in chunks for count, slot in chunk.saves}
        assert len(saves) == sum(len(chunk.saves) for chunk in chunks)
        assert saves.keys().isdisjoint(slot for chunk in chunks for slot in (chunk.state, chunk.base))
        assert all(slot < self.size.states for slot in saves)
        self.states |= saves

    def sample(self, logits, size, draws):
        assert len(logits) == len(draws.table)
        known = draws.table["token"].astype(np.int32)
        self._picked = np.where(known < 0, logits, known).tolist()
        none = np.zeros((len(known), 0))
        picks = SampledBatch(np.array(self._picked), np.zeros(len(known)), none, none)
        return lambda: picks


def engine_for(blocks=99, window=0, window_blocks=0, states=0, draft=None, **policy):
    policy.setdefault("can_verify_drafts", bool(policy.get("draft_rows")))
    policy = Policy(cache=CacheSize(blocks, window_blocks, states), window=window, **policy)
    return Engine(RecordingModel(window), len(PIECES), policy, draft)


def run_step(engine):
    """Returns the sequences that finished."""
    sequences, outputs = dict(engine.sequences), engine.step()
    assert not engine.model.faults
    assert not any(output.error for output in outputs)
    return [sequences[output.id] for output in outputs if output.finish]


def run_all(engine, *sequences):
    """Returns how many steps it took."""
    for each in sequences:
        engine.add(each)
    for step in range(10_000):
        if engine.idle:
            return step
        run_step(engine)
    raise AssertionError("The work never finished.")


def overlapping(runtime):
    """Make an idle runtime's kernels take placeholders, and its engine launch a step before it collects the last."""
    model, scheduler = runtime.model, runtime.worker.engine.scheduler
    extend, sample, picked = model.extend, model.kernels.sample, []
    runtime.placeholders = 0

    def extend_resolved(chunks):
        runtime.placeholders += sum(token < 0 for chunk in chunks for token in chunk.speculative_tokens)
        return extend([resolved(chunk, picked) for chunk in chunks])

    def sample_remembered(logits, size, draws):
        picks = sample(logits, size, draws)
        picked[:] = picks().tokens.tolist()
        return picks

    model.extend, model.kernels.sample = extend_resolved, sample_remembered
    scheduler.policy = replace(scheduler.policy, overlap=True)
    return runtime
