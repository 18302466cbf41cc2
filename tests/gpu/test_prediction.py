"""A head for multi-token prediction drafts from graphs of its own, and changes no bit of an answer."""

import pytest
import torch

from tests.gpu.serving import PROMPT, ask
from tests.heads import expected_drafts, save_with_head
from tests.tiny import END, generate

SMALL = {"hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}


class Saved:
    """Stands for a network whose files are there already."""

    def save_pretrained(self, folder):
        pass


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3_5", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
        ("glm4_moe_lite", {}),
    ],
)
def test_drafts_are_transformers_and_the_answer_is_that_without_them(load, tmp_path, case, options):
    network, head = save_with_head(case, tmp_path, **SMALL | options)
    request, settings = ask(PROMPT[:5], max_length=3), {"kernels": "triton", "deterministic": True}
    runtime, drafts = load(Saved(), **settings), []
    predict = runtime.model.predict
    runtime.model.predict = lambda chunks: drafts.append(predict(chunks).clone()) or drafts[-1]
    (drafted,), (plain,) = (
        generate(runtime, [request]),
        generate(load(Saved(), **settings, speculation=False), [request]),
    )
    assert drafted.scores == plain.scores and runtime.worker.engine.stats().drafted
    expected = expected_drafts(network, head, PROMPT[:5] + plain.token_ids[:1], 1)
    torch.testing.assert_close(drafts[0].cpu()[:, :END], expected[:, :END], atol=5e-4, rtol=0)
