"""The reference's formulas, on plain tensors that know nothing of steps or caches."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Attention, Norm, Routing

MOST_SCORES = 2**25  # that attention computes at a time

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Over each run of values as long as the norm's weight."""
    if norm is None:
        return x
    size = norm.weight.shape
    runs = x.unflatten(-1, (-1, *size))
    if norm.centered:
        return functional.layer_norm(runs, size, norm.weight, norm.bias, norm.eps).flatten(-2)
    return functional.rms_norm(runs, size, norm.weight, norm.eps).flatten(-2)


def activate(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, -1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return ACTIVATIONS[activation](gate) * up


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, [rows, top_k], best first."""

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    scores = logits.softmax(-1) if routing.scores == "softmax" else logits.sigmoid()
    ranking = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = ranking.unflatten(1, (routing.groups, -1))
        group_scores = grouped.topk(2).values.sum(-1)
        kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best(group_scores, routing.top_groups), True)
        ranking = grouped.masked_fill(~kept[..., None], -math.inf).flatten(1)
    chosen = best(ranking, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)  # [rows, 1, r / 2]
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def mix(q: Tensor, k: Tensor, v: Tensor, visible: Callable[[slice], Tensor], attention: Attention) -> Tensor:
    """One chunk's attention, from tensors [rows or positions, heads, size]. `visible` gives the mask of some rows.

    torch may hold every score at once, and a copy of the keys for each query head. So it gets a few rows at a time,
    and a group's heads as further rows of their key head.
    """
    group, height = attention.heads // attention.kv_heads, max(1, MOST_SCORES // (attention.heads * len(k)))
    k, v, results = k.transpose(0, 1)[None], v.transpose(0, 1)[None], []
    for start in range(0, len(q), height):
        rows = slice(start, start + height)
        grouped = q[rows].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]
        mixed = _softmax_mix(grouped, k, v, visible(rows).repeat_interleave(group, 0), attention)
        results.append(mixed[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2))
    return torch.cat(results)


def _softmax_mix(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, attention: Attention) -> Tensor:
    """Of tensors [1, key heads, rows or positions, size]."""
    if not attention.soft_cap and attention.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, visible, scale=attention.scale)
    scores = q.float() @ k.float().mT * attention.scale
    if attention.soft_cap:
        scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
    scores = scores.masked_fill(~visible, -math.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.view(attention.kv_heads, -1)
        scores = torch.cat([scores, sinks.repeat(1, q.shape[2] // sinks.shape[1])[None, ..., None]], -1)
    return scores.softmax(-1)[..., : v.shape[2]] @ v.float()
