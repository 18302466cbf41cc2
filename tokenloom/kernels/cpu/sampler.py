"""A step's sampling in C."""

import numpy as np

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.sampling import MAX_TOP, SampledBatch, SamplingBatch


def sample(pool: ThreadPool, logits: Floats, size: int, sampling: SamplingBatch) -> SampledBatch:
    rows = len(sampling.table)
    top_ids, top_logprobs = np.empty((rows, MAX_TOP), np.int32), np.empty((rows, MAX_TOP), np.float32)
    sampled = SampledBatch(np.empty(rows, np.int32), np.empty(rows, np.float32), top_ids, top_logprobs)
    given = (sampling.table, sampling.history, sampling.bias_ids, sampling.bias_values, sampling.masks)
    addresses = (array.ctypes.data for array in (*given, sampled.tokens, sampled.logprobs, top_ids, top_logprobs))
    shape = (logits.strides[0] // logits.itemsize, rows, logits.shape[1], size, sampling.masks.shape[1])
    if not pool.call(native.library().tl_sample, native.Sampling(logits.ctypes.data, *addresses, *shape)):
        raise MemoryError("The kernels could not allocate their scratch space.")
    return sampled
