import math

import pytest
import torch
from scipy.stats import chisquare
from torch import nn

from tests.tiny import tiny_network
from tokenloom import AutoregressiveWrapper, RequestError, TokenloomError


class Counter(nn.Module):
    """Predicts the last token plus `step`, modulo 10, and records how it was called."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(100 * torch.eye(10), freeze=False)
        self.dropout = nn.Dropout()
        self.calls = []

    def forward(self, ids, step=1):
        self.calls.append((ids.clone(), self.training or self.dropout.training, torch.is_grad_enabled()))
        return self.table(ids).roll(step, -1)


class Fixed(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = torch.as_tensor(logits)

    def forward(self, ids):
        return self.logits.expand(*ids.shape, -1)


def test_greedy_tokens_are_those_of_transformers():
    network, start = tiny_network(), torch.tensor([[5, 6, 7], [90, 3, 41]])
    expected = network.generate(start, do_sample=False, max_new_tokens=12, eos_token_id=None)[:, 3:]
    assert AutoregressiveWrapper(network).generate(start, 12, temperature=0).equal(expected)


def test_only_new_tokens_come_back_in_the_shape_that_was_given():
    wrapper = AutoregressiveWrapper(Counter())
    assert wrapper.generate(torch.tensor([[0, 1], [4, 5]]), 3).tolist() == [[2, 3, 4], [6, 7, 8]]
    assert wrapper.generate(torch.tensor([0, 1]), 3).tolist() == [2, 3, 4]
    nothing = wrapper.generate(torch.tensor([[0, 1], [4, 5]]), 0)
    assert (nothing.shape, nothing.dtype) == ((2, 0), torch.long)


def test_keyword_arguments_reach_the_network():
    assert AutoregressiveWrapper(Counter()).generate(torch.tensor([[0]]), 3, step=3).tolist() == [[3, 6, 9]]


def test_the_network_sees_at_most_the_last_max_seq_len_tokens():
    network = Counter()
    AutoregressiveWrapper(network, max_seq_len=3).generate(torch.tensor([[0, 1, 2, 3, 4]]), 3)
    assert [ids.tolist() for ids, _, _ in network.calls] == [[[2, 3, 4]], [[3, 4, 5]], [[4, 5, 6]]]


@pytest.mark.parametrize("pad", [0, 7, -100])
def test_each_row_is_padded_after_its_own_end_and_work_stops_when_all_have_ended(pad):
    network = Counter()
    new = AutoregressiveWrapper(network, pad_value=pad).generate(torch.tensor([[9], [8], [6]]), 50, eos_token=0)
    assert new.tolist() == [[0, pad, pad, pad], [9, 0, pad, pad], [7, 8, 9, 0]]
    assert len(network.calls) == 4


def test_a_row_is_padded_even_if_another_never_ends():
    new = AutoregressiveWrapper(Counter(), pad_value=-1).generate(torch.tensor([[4], [0]]), 3, eos_token=5)
    assert new.tolist() == [[5, -1, -1], [1, 2, 3]]


def test_an_end_token_in_the_prompt_ends_nothing():
    new = AutoregressiveWrapper(Counter()).generate(torch.tensor([[5, 2], [1, 5]]), 3, eos_token=5)
    assert new.tolist() == [[3, 4, 5], [6, 7, 8]]


def test_it_runs_in_eval_mode_without_gradients_and_gives_each_part_its_mode_back():
    network = Counter()
    wrapper = AutoregressiveWrapper(network).train()
    network.table.eval()
    modes = [module.training for module in wrapper.modules()]
    wrapper.generate(torch.tensor([[1]]), 2)
    assert [call[1:] for call in network.calls] == [(False, False)] * 2
    assert [module.training for module in wrapper.modules()] == modes
    with pytest.raises(IndexError):
        wrapper.generate(torch.tensor([[10]]), 2)
    assert [module.training for module in wrapper.modules()] == modes


def test_torchs_seed_makes_sampling_repeatable_and_rows_are_independent():
    wrapper, start = AutoregressiveWrapper(Fixed(torch.zeros(50))), torch.zeros(2, 1, dtype=torch.long)
    torch.manual_seed(3)
    first, second = wrapper.generate(start, 20), wrapper.generate(start, 20)
    torch.manual_seed(3)
    assert wrapper.generate(start, 20).equal(first)
    assert not first.equal(second)
    assert not first[0].equal(first[1])


def test_samples_follow_the_tempered_softmax_of_the_best_share():
    logits = torch.tensor([0.0, 3.0, -1.0, 2.0, 0.5, 1.0, -2.0, 2.5])
    torch.manual_seed(0)
    start = torch.zeros(500, 1, dtype=torch.long)
    new = AutoregressiveWrapper(Fixed(logits)).generate(start, 8, temperature=2.0, filter_thres=0.5)
    counts, best = new.flatten().bincount(minlength=8), [1, 3, 5, 7]
    assert counts[best].sum() == 4000
    assert chisquare(counts[best], 4000 * (logits[best].double() / 2).softmax(0)).pvalue > 0.001


def test_the_filter_always_keeps_one_token():
    new = AutoregressiveWrapper(Fixed([0.0, 0.1, 0.0])).generate(torch.tensor([[0]]), 20, filter_thres=0.99)
    assert new.tolist() == [[1] * 20]


def test_calling_the_wrapper_gives_a_loss_that_can_train_on_its_own_output():
    network = tiny_network()
    wrapper = AutoregressiveWrapper(network)
    tokens = wrapper.generate(torch.tensor([[1], [2]]), 8)
    loss = wrapper(tokens)
    assert loss.item() == pytest.approx(network(tokens, labels=tokens).loss.item(), rel=1e-5)
    loss.backward()
    assert all(parameter.grad is not None for parameter in wrapper.parameters())


@pytest.mark.parametrize(
    "bad",
    [
        {"seq_len": -1},
        {"temperature": -1},
        {"temperature": math.nan},
        {"filter_thres": 1.5},
        {"start_tokens": torch.zeros(2, 0, dtype=torch.long)},
        {"start_tokens": torch.zeros(2, 2)},
        {"start_tokens": torch.zeros(1, 1, 1, dtype=torch.long)},
    ],
)
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(RequestError, match=f"^{next(iter(bad))}: "):
        AutoregressiveWrapper(Counter()).generate(**{"start_tokens": torch.tensor([[1]]), "seq_len": 2} | bad)


def test_a_network_that_gives_no_usable_logits_is_an_error_and_not_a_token():
    with pytest.raises(TokenloomError, match="not finite"):
        AutoregressiveWrapper(Fixed([0.0, math.nan])).generate(torch.tensor([[1]]), 2)
    with pytest.raises(RequestError, match=r"\[batch, time, vocabulary\], not \[1, 1\]"):
        AutoregressiveWrapper(nn.Identity()).generate(torch.tensor([[1]]), 2)
