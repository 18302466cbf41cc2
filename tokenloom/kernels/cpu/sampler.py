"""A step's draws in C."""

import numpy as np

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.draws import MAX_TOP, Draws, Picks
from tokenloom.kernels.ops import Floats


def sample(pool: ThreadPool, logits: Floats, size: int, draws: Draws) -> Picks:
    rows = len(draws.table)
    top_ids, top_logprobs = np.empty((rows, MAX_TOP), np.int32), np.empty((rows, MAX_TOP), np.float32)
    picks = Picks(np.empty(rows, np.int32), np.empty(rows, np.float32), top_ids, top_logprobs)
    given = (draws.table, draws.history, draws.bias_ids, draws.bias_values, draws.masks)
    addresses = (array.ctypes.data for array in (*given, picks.tokens, picks.logprobs, top_ids, top_logprobs))
    shape = (logits.strides[0] // logits.itemsize, rows, logits.shape[1], size, draws.masks.shape[1])
    if not pool.call(native.library().tl_sample, native.Sampling(logits.ctypes.data, *addresses, *shape)):
        raise MemoryError("The kernels could not allocate their scratch space.")
    return picks
