"""Generation from a bare network, on tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.engine.request import Request
from tokenloom.errors import GenerationError, RequestError
from tokenloom.kernels.reference_sampler import sample
from tokenloom.sampling.sampler import Sampler, SamplingBuilder, best_share


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each part gets its own mode back, since some may have been frozen."""
    modes = [(module, module.training) for _, module in network.named_modules(remove_duplicate=False)]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.train(training)


class AutoregressiveWrapper(nn.Module):
    """Adds `generate` to any module from ids [batch, time] to logits [batch, time, vocabulary]."""

    def __init__(self, net: nn.Module, max_seq_len: int = 2048, pad_value: int = 0) -> None:
        super().__init__()
        if max_seq_len < 1:
            raise RequestError("max_seq_len", "must be at least 1.")
        self.net = net
        self.max_seq_len = max_seq_len
        self.pad_value = pad_value

    def forward(self, tokens: Tensor, **kwargs: Any) -> Tensor:
        """The training loss: the mean cross-entropy of each token, given those before it."""
        logits = self._logits(tokens[:, :-1], kwargs)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten().long())

    @torch.no_grad()
    def generate(
        self,
        start_tokens: Tensor,
        seq_len: int,
        eos_token: int | None = None,
        temperature: float = 1.0,
        filter_thres: float = 0.9,
        **kwargs: Any,
    ) -> Tensor:
        """Up to `seq_len` new tokens for each row of `start_tokens`. `kwargs` go to the network.

        A row is filled with `pad_value` after its `eos_token`. Temperature 0 is greedy; any other samples
        among the best `1 - filter_thres` of the vocabulary, with a seed from torch's generator.
        """
        Request(prompt="", temperature=temperature, filter_thres=filter_thres)  # the same limits as over HTTP
        if seq_len < 0:
            raise RequestError("seq_len", "must be at least 0.")
        start = torch.as_tensor(start_tokens)
        if start.ndim not in (1, 2) or not start.numel() or start.is_floating_point():
            raise RequestError("start_tokens", "must be integer ids, [batch, time] or [time], and not empty.")
        window = torch.atleast_2d(start).long()
        seeds = torch.randint(2**62, (len(window),), device="cpu").tolist()
        rows: list[list[int]] = [[] for _ in seeds]
        live = list(range(len(rows)))
        with evaluating(self):
            for position in range(seq_len):
                # Ended rows stay in the batch, since `kwargs` may hold something for each row.
                window = window[:, -self.max_seq_len :].contiguous()
                logits = self._logits(window, kwargs)[live, -1]
                tokens = _choose(logits, [seeds[row] for row in live], position, temperature, filter_thres)
                for row, token in zip(live, tokens, strict=True):
                    rows[row].append(token)
                if not (live := [row for row in live if rows[row][-1] != eos_token]):
                    break
                # They are fed their end token again, since `pad_value` need not be a token.
                window = torch.cat([window, window.new_tensor([row[-1:] for row in rows])], 1)
        longest = max(map(len, rows))
        new: Tensor = window.new_tensor([row + [self.pad_value] * (longest - len(row)) for row in rows])
        return new if start.ndim == 2 else new[0]

    def _logits(self, tokens: Tensor, kwargs: dict[str, Any]) -> Tensor:
        output = self.net(tokens, **kwargs)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise RequestError("net", f"must return logits [batch, time, vocabulary], not {got}.")
        return logits


def _choose(logits: Tensor, seeds: list[int], position: int, temperature: float, filter_thres: float) -> list[int]:
    width = logits.shape[-1]
    top_k = best_share(filter_thres or 0, width)
    sampling = SamplingBuilder()
    for seed in seeds:
        sampling.sample(Sampler(seed=seed, temperature=temperature, top_k=top_k), range(position), 0)
    # The sampler sums in float64, which Apple's GPUs lack.
    tokens: list[int] = sample(logits.cpu() if logits.is_mps else logits, width, sampling.build()).tokens.tolist()
    if min(tokens) < 0:
        raise GenerationError(f"The network's logits for new token {position:,} are not finite.")
    return tokens
