"""Encoders of pictures on the GPU's kernels, against transformers."""

import pytest
import torch

from tests.gpu.cards import make_card
from tests.gpu.serving import use_card
from tests.vision.seeing import Seeing, encode, noise, picture_of, prompt_of
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cuda import check, graphs, rows
from tokenloom.kernels.step import Chunk
from tokenloom.models.loading import load_model
from tokenloom.models.vision.sight import sight_of

IMAGE = noise(26, 17)


@pytest.fixture
def opened(load, monkeypatch, tmp_path):
    def make(name, **changes):
        use_card(monkeypatch, make_card())
        model = Seeing(name, tmp_path, **changes)
        config = EngineConfig(model=model.folder, kernels="triton", context_length=128, deterministic=False)
        loaded = load_model(config)
        return model, loaded, sight_of(loaded, config)

    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    for name in ("check_sampler", "check_graphs"):
        monkeypatch.setattr(check, name, lambda *arguments: None)
    monkeypatch.setattr(check.Probe, "steps", lambda probe: [check.Step([probe.chunk(0, 1)])])
    return make


ONE_BLOCK = {"depth": 1, "deepstack_visual_indexes": [0]}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
BOTH_WAYS = TWO_LAYERS | {"use_bidirectional_attention": "vision"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_vl", {"vision": ONE_BLOCK, "text": {"num_hidden_layers": 2}}),
        ("gemma4 small", {"vision": {"num_hidden_layers": 1, "pooling_kernel_size": 2}, "text": BOTH_WAYS}),
    ],
)
def test_a_picture_gives_the_logits_of_transformers(opened, name, changes):
    pixels = {"pooling_kernel_size": 2} if "gemma" in name else {}
    model, loaded, sight = opened(name, pixels=pixels, **changes)
    prompt = encode(prompt_of(sight, loaded.tokenizer, "A", picture_of(IMAGE), "?"))
    loaded.model.allocate(CacheSize(8, 8, 1))
    logits = loaded.model.extend([Chunk(0, prompt.tokens, 0, len(prompt), range(8), prompt.spans, len(prompt))])
    assert sight.encoder().kernels.name == "triton"
    torch.testing.assert_close(logits.cpu(), model.expected_logits(prompt.tokens, [IMAGE]), atol=1e-3, rtol=0)


def test_an_encoder_s_kernels_are_checked_before_they_serve(opened, monkeypatch):
    combine = rows.combine
    monkeypatch.setattr(rows, "combine", lambda *given, **named: 2 * combine(*given, **named))
    with pytest.raises(StartupError, match="start-up check"):
        opened("qwen3_vl", vision=ONE_BLOCK)[2].encoder()
