"""What no output row depends on is left out, and no output changes."""

import pytest
import torch

from tests.families import TINY
from tests.tiny import save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cpu import native
from tokenloom.kernels.step import Chunk
from tokenloom.models.loading import load_model

LENGTHS = (230, 1, 40, 120, 17)


def loaded(name, folder):
    family, options = TINY[name]
    model = load_model(
        EngineConfig(model=str(save(tiny_network(family, **options), folder)), device="cpu", threads=3)
    ).model
    model.allocate(CacheSize(75, 75, 5))
    return model


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_neox", "granite-4-h", "deepseek_v3"])
def test_a_few_outputs_have_the_bits_that_they_have_among_all(name, tmp_path):
    model = loaded(name, tmp_path)

    def logits(seed, outputs):
        tokens = torch.randint(50, (len(LENGTHS), max(LENGTHS)), generator=torch.manual_seed(seed)).tolist()
        chunks = [
            Chunk(i, tokens[i], 0, length, range(15 * i, 15 * i + 15), outputs=count, outputs_first=i == 4)
            for i, (length, count) in enumerate(zip(LENGTHS, outputs, strict=True))
        ]
        return torch.tensor(model.extend(chunks)).split(outputs)

    whole = logits(0, LENGTHS)
    logits(1, LENGTHS)  # so that a row which is left out does not hold its right values by chance
    few = logits(0, (1, 1, 0, 7, 2))
    assert torch.cat(few).equal(torch.cat([whole[0][-1:], whole[1], whole[3][-7:], whole[4][:2]]))


def test_the_last_layer_makes_only_keys_and_values_of_the_other_rows(tmp_path):
    *earlier, qkv, attend, out = (op for op in loaded("llama", tmp_path)._run.code if not op.outputs_only)
    assert attend.kind == native.ATTEND
    assert (qkv.spared, attend.spared, out.spared) == (attend.width, attend.width, out.width)
    assert not any(op.spared for op in earlier)
