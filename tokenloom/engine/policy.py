"""The engine's limits, and the size of the cache's pools, from the settings and the memory that is left."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tokenloom.config import EngineConfig
from tokenloom.engine.cache.manager import STATE_INTERVAL, WINDOW_REUSE, CacheManager, blocks_for, window_span
from tokenloom.errors import StartupError
from tokenloom.host import usable_cores
from tokenloom.kernels.cache import CacheLayout, CacheSize
from tokenloom.kernels.step import BLOCK

if TYPE_CHECKING:
    from tokenloom.models.model import EngineModel

# max_running, step_tokens, and the rows up to which a step is bound by reading weights, so that drafts are nearly free
_DEFAULTS = {"cpu": (64, 256, 12), "cuda": (256, 4096, 32)}
# Many cores share one memory, and a step reads every weight however few its rows. It lasts no longer than on 16 cores.
_STEP_TOKENS_A_THREAD = 16
# An expert's weights are read for few rows, so a prompt that holds up no other request takes longer steps.
_ROWS_AN_EXPERT, _MOST_LONE_TOKENS = 16, 512
_STATES_PER_SEQUENCE = 3  # the state that it has, that of the step in flight, and that of the next
_FEWEST_STATES = _STATES_PER_SEQUENCE + 1
_RESUME_POINTS = 8  # saved states that two conversations need, however short they are


@dataclass(frozen=True, kw_only=True)
class Policy:
    cache: CacheSize
    max_running: int
    step_tokens: int
    lone_tokens: int = 0  # if it is more, it stands for `step_tokens` while one prompt is all the work
    can_verify_drafts: bool = False  # which a constraint's fixed text relies on
    draft_rows: int = 0  # other drafts may fill a step up to this many rows, so they fade as load grows
    prefix_cache: bool = True
    chunkable: bool = True
    overlap: bool = False  # launch each step before the one before it is collected
    window: int = 0
    state_tokens: int = 0  # a sequence keeps one saved state for so many of its tokens; 0 is no bound
    rotary_switch: int | None = None
    optional_state: bool = False
    abridges: bool = False  # saved states. That takes a sequence's third slot, as `overlap` does.

    @property
    def cache_tokens(self) -> int:
        return self.cache.blocks * BLOCK

    def cache_manager(self) -> CacheManager:
        return CacheManager(
            self.cache,
            window=self.window,
            abridges=self.abridges,
            state_tokens=self.state_tokens,
            prefix_cache=self.prefix_cache,
            rotary_switch=self.rotary_switch,
            optional_state=self.optional_state,
        )


class CacheRoom(NamedTuple):
    """Bytes for the cache of a model that is one of several."""

    share: int
    alone: int  # what it would take by itself. It goes past its share only to keep the context that this would hold.
    crowded: bool = False  # other models are loaded, and should make room before its cache shrinks


class PictureNeeds(NamedTuple):
    """What a cache must allow for, if the model sees."""

    unsplit: int = 0  # the most tokens of a two-way span, which is never split
    held: int = 0  # bytes of the device that pictures under way keep between steps
    working: int = 0  # and those that a slice of the encoder takes besides, while the model does not run


def usual_max_running(device: str) -> int:
    return _DEFAULTS[device][0]


def choose_policies(
    config: EngineConfig,
    model: "EngineModel",
    draft: "EngineModel | None",
    promised: int,
    pictures: PictureNeeds,
    room: CacheRoom | None,
) -> list[Policy]:
    """The model's policy and, if there is a draft model, that one's. They divide the memory by what a token costs.

    `promised` bytes look free, and are other models'.
    """
    unsplit, held, working = pictures
    max_running, step_tokens, draft_rows = _DEFAULTS.get(model.kernels.device_type, _DEFAULTS["cpu"])
    if model.kernels.device_type == "cpu":
        step_tokens = max(step_tokens, _STEP_TOKENS_A_THREAD * min(128, config.threads or usable_cores()))
    max_running, step_tokens = config.max_running or max_running, config.step_tokens or step_tokens
    if config.cache_tokens:
        memory = model.kernels.free_memory()
    else:
        # Scoring a prompt wants logits for every row, so that is the largest step.
        rows = max(step_tokens, max_running) + (model.context if _reads_whole(model) else unsplit)
        if draft:  # on a GPU this leaves its largest graphs in place, so the target's room is without them
            draft.cache_room(step_tokens, draft_rows)
        memory = model.cache_room(rows, step_tokens)
        if working:
            memory = max(0, min(memory, model.kernels.free_memory() - working) - held)
    divide = partial(_divide, config, model, draft, max_running, step_tokens, draft_rows, unsplit)
    if room and not config.cache_tokens:
        planned = divide(room.alone, room.share)
        layouts = [each.cache_layout for each in (model, draft) if each]
        needed = sum(layout.bytes_of(policy.cache) for layout, policy in zip(layouts, planned, strict=True))
        if needed <= (model.kernels.free_memory() - promised if model.kernels.device_type == "cpu" else memory):
            return planned
        if room.crowded:
            raise StartupError("Other models leave too little memory for its cache.")
    if promised:
        free = model.kernels.free_memory()
        memory = memory * max(0, free - promised) // max(1, free)
    return divide(memory, memory)


def _divide(
    config: EngineConfig,
    model: "EngineModel",
    draft: "EngineModel | None",
    max_running: int,
    step_tokens: int,
    draft_rows: int,
    unsplit: int,
    memory: int,
    share: int,
) -> list[Policy]:
    """The caches take `share` of the memory, or more if the longest sequence that it could hold needs more."""
    models = [(model, max_running), *([(draft, min(max_running, draft_rows // 2))] if draft else [])]
    all_bytes = sum(max(1, each.token_bytes) for each, _ in models)  # a model may keep only states
    policies = []
    for each, places in models:
        own_bytes, grows = max(1, each.token_bytes), each.kernels.device_type == "cpu" and not config.step_tokens
        lone_tokens = min(_MOST_LONE_TOKENS, _ROWS_AN_EXPERT * each.sparsity) if grows else 0
        chunk = each.context if _reads_whole(each) else max(step_tokens, lone_tokens, unsplit)
        sizing = _Sizing(each.cache_layout, memory * own_bytes // all_bytes, places, chunk)
        size = sizing.exactly(config.cache_tokens) if config.cache_tokens else sizing.at_most(each.context)
        if share < memory:
            size = replace(sizing, memory=share * own_bytes // all_bytes).within(size, each.context)
        generates = each.task == "generate"
        verifies = each.paged and generates
        policy = Policy(
            cache=size,
            max_running=min(places, size.states // _STATES_PER_SEQUENCE) if size.states else places,
            step_tokens=step_tokens,
            lone_tokens=lone_tokens,
            can_verify_drafts=verifies,
            draft_rows=min(draft_rows, step_tokens) if verifies and config.speculation else 0,
            prefix_cache=config.prefix_cache and each.paged and (generates or each.chunkable),
            chunkable=each.chunkable,
            overlap=each.kernels.asynchronous and each.paged and generates,
            window=each.cache_layout.window,
            state_tokens=each.cache_layout.state_tokens,
            rotary_switch=each.rotary_switch,
            optional_state=each.cache_layout.optional_state,
            abridges=each.cache_layout.abridges and not each.kernels.asynchronous,
        )
        policies.append(policy)
    return policies


def _reads_whole(model: "EngineModel") -> bool:
    """Whether a prompt takes one chunk, however long it is."""
    return model.bidirectional or not model.chunkable


@dataclass(frozen=True)
class _Sizing:
    """The three pools for a cache of some number of tokens. A sequence of that length always fits."""

    layout: CacheLayout
    memory: int
    max_running: int
    longest_chunk: int

    def exactly(self, tokens: int) -> CacheSize:
        size = self._size(blocks_for(tokens))
        if (needed := self.layout.bytes_of(size)) > self.memory:
            raise StartupError(
                f"--cache-tokens {tokens:,} needs {needed / 1e9:.1f} GB, and {self.memory / 1e9:.1f} GB is free."
            )
        return size

    def at_most(self, context: int) -> CacheSize:
        """The largest that fits the memory, and that running sequences could fill."""
        if not (blocks := self._most_blocks(context)):
            raise StartupError("The weights leave no memory for a cache. Try a narrower --dtype, or a smaller model.")
        return self._size(blocks)

    def within(self, alone: CacheSize, context: int) -> CacheSize:
        """As `at_most`, but a sequence may still be as long as in the larger cache `alone`."""
        return self._size(max(self._most_blocks(context), min(alone.blocks, blocks_for(context))))

    def _most_blocks(self, context: int) -> int:
        counts = range(1, blocks_for(self.max_running * (context + BLOCK)) + 1)
        return bisect_right(counts, self.memory, key=lambda count: self.layout.bytes_of(self._size(count)))

    def _size(self, blocks: int) -> CacheSize:
        """Windows and states get only a part of the memory, so that they leave a long context its blocks."""
        layout, tokens, window_blocks, states = self.layout, blocks * BLOCK, 0, 0
        if layout.window:
            span, chunks = window_span(layout.window), 2 * blocks_for(self.longest_chunk)
            wanted = self.max_running * (2 * span + blocks_for(WINDOW_REUSE)) + chunks
            affordable = self.memory * (2 if layout.token_bytes else 3) // 3 // (layout.window_token_bytes * BLOCK)
            window_blocks = min(blocks, wanted, max(span + chunks, affordable))
        if layout.optional_state:  # these are small, and must not hold back a step's sequences or its drafts
            states = _STATES_PER_SEQUENCE * min(self.max_running, blocks) + 2 * min(self.longest_chunk, tokens)
        elif layout.state_bytes:
            saved = min(tokens // STATE_INTERVAL, _RESUME_POINTS + tokens // layout.state_tokens)
            wanted = min(tokens // 32, _STATES_PER_SEQUENCE * self.max_running + saved)
            states = max(_FEWEST_STATES, min(wanted, self.memory // 2 // layout.state_bytes))
        return CacheSize(blocks, window_blocks, states)
