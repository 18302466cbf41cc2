"""The cache manager: blocks, prefix caching and eviction, for all that a model's layers keep.

There are three pools. One has the blocks of layers that keep every position, one those of layers with a sliding
window, and one the slots of recurrent states. A block or a state is found by the hash of the tokens up to it.
A state is never overwritten: each chunk saves to new slots. So a saved state can be shared as a block is, and a
rejected draft or a failed step goes back to the slot that it came from.
"""

from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise

from tokenloom.engine.cache.allocation import Allocation, ScheduledChunk
from tokenloom.engine.cache.blocks import BlockPool, StatePool
from tokenloom.engine.cache.lineage import LONG, Ancestor, Lineage
from tokenloom.engine.cache.thinning import surplus
from tokenloom.kernels.cache import CacheSize, PoolName
from tokenloom.kernels.step import BLOCK

STATE_INTERVAL = 256  # positions between the saved states that enter the prefix cache, before they are thinned
# Blocks that are held behind a window, since a chat's next turn resumes a little before the end of the last.
_WINDOW_LAG = 2
# A prompt with another ending can resume anywhere in this many last positions of a cached one.
WINDOW_REUSE = 512
_MOST_UPDATES = 3  # after so many, a decode saves its state whole, since every step replays them all
_LIKELIER = 8  # how much more a conversation's states count once it has had a second turn, as a side request never does


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK)


def window_span(window: int) -> int:
    """The most window blocks that a sequence holds while it decodes."""
    return blocks_for(window) + _WINDOW_LAG + 2


class CacheManager:
    def __init__(
        self,
        size: CacheSize,
        *,
        window: int = 0,
        state_tokens: int = 0,
        prefix_cache: bool = True,
        rotary_switch: int | None = None,
        optional_state: bool = False,
        abridges: bool = False,
    ) -> None:
        self.blocks = BlockPool(size.blocks)
        self.window_blocks = BlockPool(size.window_blocks)
        self.states = StatePool(size.states)
        self._lineage = Lineage()
        self._window = window
        self._abridges = abridges
        self._needs_state = bool(size.states) and not optional_state  # to resume from a cached prefix
        self.state_tokens = state_tokens
        self._prefix_cache = prefix_cache
        self._rotary_switch = rotary_switch

    @property
    def pools(self) -> dict[PoolName, BlockPool]:
        return {"blocks": self.blocks, "window_blocks": self.window_blocks, "states": self.states}

    @property
    def usage(self) -> float:
        """The share that running sequences hold of the fullest pool."""
        return max(pool.held / pool.size for pool in (self.blocks, self.window_blocks, self.states) if pool.size)

    @property
    def untouched(self) -> CacheSize:
        """What has never been used of each pool."""
        return CacheSize(self.blocks.untouched, self.window_blocks.untouched, self.states.untouched)

    def rotary_offset(self, length: int) -> int:
        """LongRoPE rotates all positions of a longer sequence differently, so it cannot use a shorter one's cache."""
        return self._rotary_switch if self._rotary_switch and length > self._rotary_switch else 0

    def admit(self, allocation: Allocation, length: int, reusable: int) -> bool:
        """Reserve room for `length` positions, or say that there is none. Blocks are taken as chunks need them."""
        if allocation.rotary_offset != (offset := self.rotary_offset(length)):
            allocation.rotary_offset, allocation.hashes = offset, []
        self.reuse(allocation, reusable)
        span = min(blocks_for(length), window_span(self._window)) if self._window else 0
        window_held = len(allocation.window_blocks) - allocation.window_start
        self._reserve(allocation, blocks_for(length) - len(allocation.blocks), span - window_held)
        if self.blocks.reserved <= self.blocks.free and self.window_blocks.reserved <= self.window_blocks.free:
            return True
        self.free(allocation)
        return False

    def trace(self, allocation: Allocation, after_tool: bool) -> None:
        """Find the conversation that a newly admitted prompt goes on with, and take over its resume points."""
        resumed = allocation.computed
        allocation.inherited, allocation.user_turn = {resumed}, allocation.prompt_ends[0]
        if not self._prefix_cache:
            return
        if allocation.prompt_length >= LONG and (closest := self._lineage.closest(allocation)):
            allocation.shared, ancestor = closest
            changed = allocation.shared < ancestor.prompt_length - BLOCK
            allocation.expected = allocation.prompt_length if changed else allocation.shared
            allocation.continues = ancestor.user_turn <= allocation.shared
            if allocation.continues and after_tool:
                allocation.user_turn = ancestor.user_turn
            if passed := [position for position in ancestor.resume_points if position <= resumed]:
                allocation.first_point = passed[0]
                allocation.inherited.add(passed[0])
            for position in passed:
                self.states.value(allocation.hash_at(position), STATE_INTERVAL)
            if not changed:
                self._drop_dead_ends(allocation, ancestor)
        self.resume(allocation, allocation.fork)

    def resume(self, allocation: Allocation, found: int) -> None:
        """It goes on from where the cache has brought it. An earlier sequence had its first `found` blocks."""
        allocation.fork, resumed = max(allocation.fork, found), allocation.computed
        allocation.inherited.add(resumed)
        if resumed and not allocation.continues:
            self.states.mark_fork(allocation.hash_at(resumed))
        if allocation.prompt_length >= LONG:
            self._keep_resume_points(allocation)

    def retire(self, allocation: Allocation) -> None:
        """Free a sequence that has run, and favour what its conversation's next turn will need."""
        if self._prefix_cache and allocation.computed >= BLOCK:
            points = self._keep_resume_points(allocation)
            if allocation.computed >= LONG:
                self._lineage.add(allocation, points)
        self.free(allocation)

    def reuse(self, allocation: Allocation, reusable: int) -> int:
        """Skip ahead over what the prefix cache has of the first `reusable` positions. Returns how far."""
        position, most = allocation.position, reusable // BLOCK
        first = position // BLOCK
        if not self._prefix_cache or most <= first:
            return 0
        hashes = allocation.hash_blocks(most)
        found = next((index for index in range(first, most) if hashes[index] not in self.blocks.by_hash), most)
        if found == first:
            return 0
        allocation.fork = max(allocation.fork, found)
        cached = {name: pool.by_hash for name, pool in self.pools.items()}
        if (count := self.resumable(allocation, first, found, cached)) == first:
            return 0
        self.cancel(allocation)
        before = len(allocation.blocks)
        held = [self.blocks.hold(key) for key in hashes[first:count]]
        self.blocks.release(allocation.blocks[first:])
        allocation.blocks = allocation.blocks[:first] + array("i", held)
        if self._window:
            self._resume_window(allocation, first, count)
        if self.states.size:
            key = hashes[count - 1]
            self._set_state(allocation, self.states.hold(key) if key in self.states.by_hash else -1)
        allocation.computed, allocation.cached_blocks = count * BLOCK, count
        self._reserve(allocation, allocation.reserved[0] - (count - before), allocation.reserved[1])
        return allocation.computed - position

    def room(self, allocation: Allocation) -> int:
        """The furthest that its next chunk could stop."""
        count = len(allocation.blocks) + self.blocks.free
        if self._window:
            count = min(count, len(allocation.window_blocks) + self.window_blocks.free)
        return count * BLOCK

    def extend(
        self,
        allocation: Allocation,
        stop: int,
        outputs: int,
        speculative_tokens: Sequence[int] = (),
        rewinds: bool = False,
    ) -> ScheduledChunk | None:
        """Its next chunk, or None if there is no room. If it `rewinds`, its last position may be computed again.

        The blocks that it will fill are cached at once, so others can read them in this same step.
        """
        if stop > len(allocation.blocks) * BLOCK and not self.grow(allocation, stop):
            return None
        launched = allocation.launched
        chunk = ScheduledChunk(
            allocation.sequence,
            allocation.tokens,
            launched.stop if launched else allocation.computed,
            stop,
            allocation.blocks,
            allocation.spans,
            outputs,
            allocation.window_blocks if self._window else None,
            launched.saves[-1][1] if launched and launched.saves else allocation.state,
            (),
            allocation.adapter,
            allocation.rotary_offset,
            speculative_tokens,
        )
        if self.states.size and not self._plan_saves(allocation, chunk, rewinds):
            return None
        if stop // BLOCK > allocation.cached_blocks:
            self._cache_blocks(allocation, min(stop, len(allocation.tokens)) // BLOCK)
        allocation.launched = chunk
        return chunk

    def add_draft(self, allocation: Allocation, chunk: ScheduledChunk, draft: list[int]) -> None:
        """Lengthen its latest chunk by as much of a draft as there is room for."""
        stop = min(chunk.stop + len(draft), self.room(allocation))
        if self.states.size:
            # Half, so that a draft never takes the slot that another sequence needs for its next step.
            stop = min(stop, chunk.stop + self.states.free // 2)
            if self._abridges:
                chunk.abridged_from = min(chunk.abridged_from, chunk.stop + 1)
            self._take_slots(chunk, range(chunk.stop + 1, stop + 1))
        self.grow(allocation, stop)
        chunk.drafted = stop - chunk.stop
        chunk.speculative_tokens = [*chunk.speculative_tokens, *draft[: chunk.drafted]]
        chunk.outputs += chunk.drafted
        chunk.stop = stop

    def speculation_limit(self, allocation: Allocation) -> int:
        """The position that a draft may not pass, since a longer sequence is computed anew."""
        return self._rotary_switch if self._rotary_switch and not allocation.rotary_offset else 2**31

    def commit(self, allocation: Allocation, chunk: ScheduledChunk, computed: int) -> None:
        """The chunk has run, and the first `computed` positions turned out right."""
        if allocation.launched is chunk:
            allocation.launched = None
        allocation.computed = computed
        for position, slot in chunk.saves:
            if self._prefix_cache and position % BLOCK == 0 and position <= computed:
                self._cache_state(allocation, position, slot)
        if chunk.saves:
            self._take_state(allocation, chunk)
        if self._window and (start := self.first_visible(computed) - _WINDOW_LAG) > allocation.window_start:
            self._slide_window(allocation, start)

    def cancel(self, allocation: Allocation) -> None:
        """Drop the result of its chunk in flight. Its slots can be given out, since the device runs steps in order."""
        if chunk := allocation.launched:
            chunk.cancelled, allocation.launched = True, None
            self.states.release([slot for _, slot in chunk.saves])

    def invalidate_from(self, allocation: Allocation, position: int) -> None:
        """Take all from this position on out of the prefix cache, since it was not computed or may be wrong."""
        for key in allocation.hashes[position // BLOCK :]:
            for name, pool in self.pools.items():
                pool.forget(key)
                allocation.useless.append((name, key))
        allocation.cached_blocks = min(allocation.cached_blocks, position // BLOCK)
        allocation.computed = min(allocation.computed, position)

    def free(self, allocation: Allocation) -> None:
        """Give back all that it holds. What it computed stays in the prefix cache."""
        self.cancel(allocation)
        self._cache_blocks(allocation, allocation.computed // BLOCK)
        self.blocks.release(allocation.blocks)
        self.window_blocks.release(allocation.window_blocks[allocation.window_start :])
        self._set_state(allocation, -1)
        self._reserve(allocation, 0, 0)
        allocation.blocks, allocation.window_blocks = array("i"), array("i")
        allocation.computed = allocation.cached_blocks = allocation.window_start = 0

    def _reserve(self, allocation: Allocation, blocks: int, window_blocks: int) -> None:
        before, allocation.reserved = allocation.reserved, (max(0, blocks), max(0, window_blocks))
        self.blocks.reserved += allocation.reserved[0] - before[0]
        self.window_blocks.reserved += allocation.reserved[1] - before[1]

    def grow(self, allocation: Allocation, positions: int) -> bool:
        """Give it blocks for so many positions, or say that there is no room."""
        if positions > self.room(allocation):
            return False
        missing = range(blocks_for(positions) - len(allocation.blocks))
        # In ascending order, neighbours in a sequence are mostly neighbours in memory.
        allocation.blocks.extend(sorted([self.blocks.take() for _ in missing]))
        if self._window:
            allocation.window_blocks.extend(sorted([self.window_blocks.take() for _ in missing]))
        if allocation.reserved != (0, 0):
            self._reserve(allocation, *(count - len(missing) for count in allocation.reserved))
        return True

    def _cache_blocks(self, allocation: Allocation, count: int) -> None:
        if self._prefix_cache:
            hashes = allocation.hash_blocks(count)
            for index in range(allocation.cached_blocks, count):
                self.blocks.cache(allocation.blocks[index], hashes[index])
                if self._window and index >= allocation.window_start:
                    self.window_blocks.cache(allocation.window_blocks[index], hashes[index])
        allocation.cached_blocks = max(allocation.cached_blocks, count)

    def resumable(
        self, allocation: Allocation, first: int, found: int, cached: Mapping[PoolName, Container[bytes]]
    ) -> int:
        """The most blocks, up to `found`, after which the window and the state are among the `cached` too."""
        hashes, best, missing = allocation.hashes, first, -1
        for index in range(first, found):
            if self._window and hashes[index] not in cached["window_blocks"]:
                missing = index
            has_window = missing < self.first_visible((index + 1) * BLOCK)
            if has_window and (not self._needs_state or hashes[index] in cached["states"]):
                best = index + 1
        return best

    def first_visible(self, position: int) -> int:
        """The first block that the query at this position reads in a layer with a window."""
        return max(0, position - self._window + 1) // BLOCK

    def _resume_window(self, allocation: Allocation, first: int, count: int) -> None:
        start = max(first, self.first_visible(count * BLOCK))
        held = [self.window_blocks.hold(key) for key in allocation.hashes[start:count]]
        self.window_blocks.release(allocation.window_blocks[first:])
        allocation.window_blocks = allocation.window_blocks[:first] + array("i", [0] * (start - first) + held)
        if start > first:
            self._slide_window(allocation, first)
            allocation.window_start = start

    def _slide_window(self, allocation: Allocation, start: int) -> None:
        """Free the blocks before `start`. Only those that another sequence is likely to resume after stay cached."""
        near_end = self.first_visible(allocation.prompt_length - WINDOW_REUSE), blocks_for(allocation.prompt_length)
        before_fork = self.first_visible(allocation.fork * BLOCK), allocation.fork
        for index in range(allocation.window_start, start):
            wanted = any(low <= index < high for low, high in (near_end, before_fork))
            self.window_blocks.release((allocation.window_blocks[index],), keep_cached=wanted)
        allocation.window_start = start

    def _plan_saves(self, allocation: Allocation, chunk: ScheduledChunk, rewinds: bool) -> bool:
        """Give the chunk slots for the states that it needs and, while there are more, for those worth caching."""
        start, stop = chunk.start, chunk.stop
        needed = {stop - 1, stop} - {start} if rewinds else {stop}
        if self.states.free < len(needed):
            return False
        if self._prefix_cache and stop - start > 1:
            stride = max(1, self.state_tokens // STATE_INTERVAL) * STATE_INTERVAL
            regular = range(stop - stop % STATE_INTERVAL, start, -stride)
            wanted = dict.fromkeys([*self._own_points(allocation), stop - stop % BLOCK, *regular])
            needed.update([n for n in wanted if start < n < stop and n not in needed][: (self.states.free - 1) // 2])
        if self._abridges:
            self._abridge(allocation, chunk, len(needed))
        self._take_slots(chunk, sorted(needed))
        return True

    def _take_slots(self, chunk: ScheduledChunk, positions: Iterable[int]) -> None:
        chunk.saves = [*chunk.saves, *((n, self.states.take(chunk.is_abridged(n))) for n in positions)]

    @staticmethod
    def _own_points(allocation: Allocation) -> tuple[int, ...]:
        """The end of its prompt, and where that left an earlier one. The most useful comes first."""
        next_turn, same_prompt = allocation.prompt_ends
        return next_turn, allocation.fork * BLOCK, same_prompt

    def _keep_resume_points(self, allocation: Allocation) -> tuple[int, ...]:
        """Hold off the eviction of its states and windows at these positions, which it returns in order."""
        points = {*allocation.inherited, allocation.user_turn, *self._own_points(allocation), allocation.latest_state}
        kept = sorted(position for position in points if 0 < position <= allocation.computed)
        if self._needs_state:
            kept = [position for position in kept if allocation.hash_at(position) in self.states.by_hash]
        weight = _LIKELIER if allocation.continues else 1
        # Each is worth the tokens that it saves over the one before. The first saves the most, so it is renewed last.
        for position, before in pairwise([*reversed(kept), 0]):
            self.states.value(allocation.hash_at(position), weight * (position - before))
            if self._window:
                for key in allocation.hashes[self.first_visible(position) : position // BLOCK]:
                    self.window_blocks.renew(key)
        return tuple(kept)

    def _cache_state(self, allocation: Allocation, position: int, slot: int) -> None:
        key, previous = allocation.hash_at(position), allocation.latest_state
        if self.states.cache(slot, key):
            allocation.latest_state = position
            self.states.value(key, STATE_INTERVAL)
            if position == allocation.fork * BLOCK and not allocation.continues:
                self.states.mark_fork(key)
            if previous % STATE_INTERVAL and previous != position and previous not in self._own_points(allocation):
                self.states.forget(allocation.hash_at(previous))
            elif self.state_tokens:
                self._thin_states(allocation)
            if position in self._own_points(allocation):
                self._keep_resume_points(allocation)

    def saved_states(self, allocation: Allocation) -> dict[int, int]:
        """By position, the slot of each state that the prefix cache has of what it has computed."""
        count, slots = allocation.computed // BLOCK, self.states.by_hash
        hashes = allocation.hash_blocks(count)[:count]
        return {BLOCK * index: slots[key] for index, key in enumerate(hashes, 1) if key in slots}

    def _thin_states(self, allocation: Allocation) -> None:
        """Keep its states within the memory of its keys and values, but for those that a next turn is sure to need."""
        saved, length = self.saved_states(allocation), len(allocation.tokens)
        needed = {allocation.first_point, allocation.user_turn, allocation.prompt_ends[0], allocation.latest_state}
        needed.update(position for position, slot in saved.items() if slot in self.states.forks)
        for position in surplus(list(saved), needed, length // self.state_tokens, length):
            self._drop_state(allocation, allocation.hash_at(position))

    def _drop_dead_ends(self, allocation: Allocation, ancestor: Ancestor) -> None:
        """A turn that writes the last answer differently leaves the state at that answer's end of no use.

        Two chats with one system prompt and a few words each look alike, but share nothing that is new to the first.
        """
        if self.state_tokens and ancestor.shared + 2 * BLOCK <= allocation.shared < allocation.prompt_length - BLOCK:
            for position, key in ancestor.resume_points.items():
                if position > allocation.shared:
                    self._drop_state(allocation, key)

    def _drop_state(self, allocation: Allocation, key: bytes) -> None:
        self.states.forget(key)
        allocation.useless.append(("states", key))

    def _abridge(self, allocation: Allocation, chunk: ScheduledChunk, saves: int) -> None:
        """Most decodes save only an update. Their base holds one more slot, so not where drafts would then lack one."""
        launched = allocation.launched
        chunk.base, chunk.updates = (
            launched.base_after(chunk.start) if launched else (allocation.base, allocation.updates)
        )
        decodes = chunk.stop - chunk.start == 1 and chunk.state >= 0
        if decodes and chunk.updates < _MOST_UPDATES and self.states.free - saves > self.states.size // 3:
            chunk.abridged_from = chunk.stop

    def _take_state(self, allocation: Allocation, chunk: ScheduledChunk) -> None:
        """Keep what the chunk has saved of the state after the computed positions, and release all other slots."""
        slots = [allocation.base, allocation.state, *(slot for _, slot in chunk.saves)]
        if (state := dict(chunk.saves).get(allocation.computed)) is not None:
            allocation.state = state
            allocation.base, allocation.updates = chunk.base_after(allocation.computed)
        self.states.release([slot for slot in slots if slot not in (-1, allocation.base, allocation.state)])

    def _set_state(self, allocation: Allocation, slot: int) -> None:
        """To a whole one."""
        self.states.release([each for each in (allocation.base, allocation.state) if each >= 0])
        allocation.state, allocation.base, allocation.updates = slot, -1, 0
