"""Running a model without the engine."""

import random

import torch

from tests.tiny import WIDTH
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.step import Chunk
from tokenloom.models.loading import load_model

KERNELS = ["reference", *instruction_sets()]


def model_of(folder, **settings):
    model = load_model(EngineConfig(model=str(folder), device="cpu", **settings)).model
    model.allocate(CacheSize(64, 64, 4))
    return model


def logits_after(model, *chunks):
    return torch.tensor(model.kernels.to_host(model.extend(chunks)))


def logits_in_steps(model, tokens, stops, spans=()):
    chunks = [
        Chunk(0, tokens, start, stop, range(64), spans, stop - start, state=0 if start else -1, saves=[(stop, 0)])
        for start, stop in zip([0, *stops], stops, strict=False)
    ]
    return torch.cat([logits_after(model, chunk) for chunk in chunks])


@torch.inference_mode()
def expected_logits(network, tokens):
    return network(torch.tensor([tokens])).logits[0].float()


def random_tokens(count):
    return random.Random(0).choices(range(WIDTH), k=count)


def drafts_after(model, tokens, stops, count):
    """The logits of each of so many greedy drafts by the head, once the model has read all but the last token."""
    logits_in_steps(model, tokens, [*stops, len(tokens) - 1])
    tokens, found = list(tokens), []
    for end in range(len(tokens), len(tokens) + count):
        chunk = Chunk(0, tokens, end - 1, end, range(64), state=int(bool(found)), saves=[(end, 1)])
        found.append(torch.tensor(model.kernels.to_host(model.predict([chunk])))[0])
        tokens.append(int(found[-1].argmax()))
    return torch.stack(found)
