"""Tiny models served on the GPU's kernels, and their answers beside transformers'."""

import pytest
import torch

from tests.families import TINY
from tests.tiny import END, tiny_network
from tokenloom.kernels import choose
from tokenloom.kernels.cuda.kernels import CudaKernels
from tokenloom.models import loading, surveying
from tokenloom.models.vision import loading as vision_loading

PROMPT = [(7 * i * i + 3) % 256 for i in range(37)]


def use_card(monkeypatch, card):
    for module in (loading, vision_loading):
        monkeypatch.setattr(
            module, "choose_kernels", lambda config, dtype, context: CudaKernels(card, dtype, config, context)
        )


def pass_for_a_gpu(monkeypatch, card):
    """Beyond `use_card`: surveys, plans and policies take a `Small` card for a GPU too."""

    def kernels(config, dtype, context):
        card.users.add(made := CudaKernels(card, dtype, config, context))
        made.device_type = "cuda"
        return made

    monkeypatch.setattr(choose, "_card", lambda config, device: card)
    monkeypatch.setattr(surveying, "choose_device", lambda config: torch.device("cuda"))
    for module in (loading, vision_loading):
        monkeypatch.setattr(module, "choose_kernels", kernels)


def small(case="llama", **options):
    """A case of tests/families.py with two heads, since the interpreter's time goes by the head."""
    family, released = TINY[case]
    grouped = {} if family in ("gpt2", "gptj", "gpt_neox") else {"num_key_value_heads": 1}
    return tiny_network(family, **{"hidden_size": 40, "num_attention_heads": 2} | grouped | released | options)


def plain(**options):
    """One layer of Llama with a head of its own."""
    return small(**{"num_hidden_layers": 1, "tie_word_embeddings": False} | options)


def ask(prompt=PROMPT, **fields):
    return {"prompt": prompt, "max_length": 3, "eos": [], "logprobs": True} | fields


@torch.no_grad()
def assert_right(network, prompt, answer, tolerance=1e-3, **inputs):
    assert answer.error is None
    logits = network(torch.tensor([prompt + answer.token_ids[:-1]]), **inputs).logits[0, len(prompt) - 1 :]
    for row, score in zip(logits.log_softmax(-1), answer.scores, strict=True):
        assert score.logprob == pytest.approx(row[score.token].item(), abs=tolerance)
        assert score.logprob >= row[: END + 1].max() - tolerance
