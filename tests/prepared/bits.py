from tests.models.steps import random_tokens
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.step import Chunk


def bits(loaded, adapter=0):
    """The logits of two steps, with blocks and a state far into the caches."""
    model, tokens = loaded.model, [token % 90 for token in random_tokens(24)]
    model.allocate(CacheSize(200, 200, 5))
    options = {"blocks": range(130, 140), "adapter": adapter}
    first = Chunk(0, tokens, 0, 20, outputs=20, saves=[(20, 3)], **options)
    second = Chunk(0, tokens, 20, 24, outputs=4, state=3, saves=[(24, 4)], **options)
    return b"".join(model.kernels.to_host(model.extend([chunk])).tobytes() for chunk in (first, second))
