"""Attention in float64, written apart from every backend, and data that leaves no slip hidden."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from attnreg._specs.layers import AttentionSpec


def first_visible(spec: AttentionSpec, positions: torch.Tensor) -> torch.Tensor:
    """The earliest position that a query at each position sees."""
    if spec.window is None:
        return torch.zeros_like(positions)
    if spec.chunked:
        return positions // spec.window * spec.window
    return (positions + 1 - spec.window).clamp(min=0)


def exact_attention(
    spec: AttentionSpec,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor,
) -> torch.Tensor:
    """One request's output. Its queries are its last tokens; all are `[tokens, heads, dim]`."""
    columns = torch.arange(len(keys), device=keys.device)
    rows = columns[len(keys) - len(query) :, None]
    hidden = (columns > rows) | (columns < first_visible(spec, rows))
    heads = []
    for head in range(spec.num_heads):
        kv_head = head * spec.cache_heads // spec.num_heads
        scores = query[:, head].double() @ keys[:, kv_head].double().T * spec.softmax_scale
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        if spec.temperature_len:
            scores *= (rows.double().log() / math.log(spec.temperature_len)).clamp(min=1)
        sink = sinks[head].double() if spec.sinks else scores.new_tensor(-math.inf)
        scores = torch.cat([scores.masked_fill(hidden, -math.inf), sink.expand(len(query), 1)], 1)
        heads.append(scores.softmax(1)[:, :-1] @ values[:, kv_head].double())
    return torch.stack(heads, 1)


def probing_queries(
    spec: AttentionSpec, keys: torch.Tensor, positions: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    """Queries that make the tokens on each side of both ends of their view matter.

    Among a thousand random tokens, one too many or too few would vanish in bfloat16's rounding.
    So every other head is turned towards those four keys, until each weighs about as much as all
    the rest. The other heads stay spread out, and feel a part lost from the middle.
    """
    first = first_visible(spec, positions)
    ends = torch.stack([first - 1, first, positions, positions + 1]).clamp(0, len(keys) - 1)
    distinct = torch.cat([torch.ones_like(ends[:1]), ends.diff(dim=0)]) > 0
    towards = (keys[ends] * distinct[..., None, None]).sum(0) / spec.key_dim
    towards = towards.repeat_interleave(spec.num_heads // spec.cache_heads, 1)
    score = (positions - first + 1).log()[:, None, None] + 1.5
    turned = (torch.arange(spec.num_heads, device=keys.device) % 2 == 0)[:, None]
    return (noise / math.sqrt(spec.key_dim) + turned * score * towards) / spec.softmax_scale


def misreadings(spec: AttentionSpec) -> Iterator[tuple[str, AttentionSpec]]:
    """Specs that a backend may be serving in place of `spec`, each with its mistake in words."""
    if window := spec.window:
        yield "the window is dropped", replace(spec, window=None, chunked=False)
        yield "the window is one token too long", replace(spec, window=window + 1)
        yield "the window is one token too short", replace(spec, window=window - 1)
        yield "sliding and chunked windows are confused", replace(spec, chunked=not spec.chunked)
    yield "the soft cap is dropped", replace(spec, soft_cap=None)
    yield "the sinks are dropped", replace(spec, sinks=False)
    yield "the temperature is dropped", replace(spec, temperature_len=None)
    yield "the default scale is used, not spec.softmax_scale", replace(spec, scale=None)
    yield "scores are not scaled", replace(spec, scale=1.0)
