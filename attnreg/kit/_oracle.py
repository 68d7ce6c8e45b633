"""Attention in float64, written apart from every backend, and data that leaves no slip hidden."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from attnreg._specs.layers import AttentionSpec

_SCORES_AT_ONCE = 2**22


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
    return exact_attention_and_lse(spec, query, keys, values, sinks)[0]


def exact_attention_and_lse(
    spec: AttentionSpec,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor,
    *,
    slopes: torch.Tensor | None = None,
    ahead: torch.Tensor | None = None,
    chosen: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query also sees so many tokens `ahead`, and only the keys that its row has `chosen`."""
    keys, values = (each.transpose(0, 1).double() for each in (keys, values))
    length, first = keys.shape[1], keys.shape[1] - len(query)
    block = max(1, _SCORES_AT_ONCE // (spec.num_heads * length))
    outputs, lses = [], []
    for start in range(first, length, block):
        rows = torch.arange(start, min(start + block, length), device=keys.device)[:, None]
        own = slice(start - first, start - first + len(rows))
        last = rows + (ahead[own, None] if spec.spans and ahead is not None else 0)
        seen = slice(int(first_visible(spec, torch.tensor(start))), int(last[-1]) + 1)
        columns = torch.arange(seen.start, seen.stop, device=keys.device)
        hidden = (columns > last) | (columns < first_visible(spec, rows))
        if spec.indexer and chosen is not None:
            hidden |= ~chosen[own, seen]
        heads = query[own].transpose(0, 1).double().reshape(spec.cache_heads, -1, spec.key_dim)
        scores = _scores(spec, (heads @ keys[:, seen].mT).view(spec.num_heads, len(rows), -1), rows)
        if spec.alibi and slopes is not None:
            scores -= slopes.double()[:, None, None] * (rows - columns)
        lses.append(_softmax(scores.masked_fill_(hidden, -math.inf), sinks if spec.sinks else None))
        out = scores.view(spec.cache_heads, -1, len(columns)) @ values[:, seen]
        outputs.append(out.view(spec.num_heads, len(rows), -1).transpose(0, 1))
    return torch.cat(outputs), torch.cat(lses)


def _scores(spec: AttentionSpec, scores: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`[heads, queries, keys]` products become scores, in place."""
    scores *= spec.softmax_scale
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    if spec.temperature_len:
        scores *= (rows.double().log() / math.log(spec.temperature_len)).clamp(min=1)
    return scores


def _softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Scores become weights, in place. Returns the `[queries, heads]` log-sum-exp."""
    top = scores.amax(2, keepdim=True)
    # Far below the top a weight is as good as zero, and exp is slow to say so.
    total = scores.sub_(top).clamp_(min=-200).exp_().sum(2, keepdim=True)
    lse = top + total.log()
    if sinks is not None:
        total += (sinks.double()[:, None, None] - top).exp()
        lse = lse.logaddexp(sinks.double()[:, None, None])
    scores.div_(total)
    return lse[..., 0].T


def best_keys(
    query: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, top_k: int
) -> torch.Tensor:
    """A `[queries, keys]` mask of what an indexer chooses. Its numbers must be small integers."""
    at, masks = torch.arange(len(keys), device=keys.device), []
    block = max(1, _SCORES_AT_ONCE // (query.shape[1] * len(keys)))
    blocks = (each.split(block) for each in (query, weights, at[-len(query) :]))
    for heads, weight, rows in zip(*blocks, strict=True):
        scores = (weight.double()[:, None] @ (heads.double() @ keys.double().T).relu())[:, 0]
        # The fraction gives a tie to the earlier key.
        scores = (scores - at.double() / len(keys)).masked_fill(at > rows[:, None], -math.inf)
        masks.append(scores >= scores.topk(min(top_k, len(keys))).values[:, -1:])
    return torch.cat(masks)


def probing_queries(
    spec: AttentionSpec,
    keys: torch.Tensor,
    positions: torch.Tensor,
    seams: torch.Tensor,
    noise: torch.Tensor,
    ahead: torch.Tensor | int = 0,
) -> torch.Tensor:
    """Queries that make single tokens matter where kernels are apt to lose or repeat one.

    Among a thousand random tokens, one too many or too few would vanish in bfloat16's rounding.
    So one head in four is turned towards the keys on each side of both ends of its view, until
    each weighs about as much as all the rest. Another is turned towards those on each side of
    `seams`, two positions for each query. The others stay spread out, and feel a part that is lost.
    """
    first = first_visible(spec, positions)
    score = (positions - first + 1).log()[:, None, None] + 1.5
    head = torch.arange(spec.num_heads, device=keys.device)[:, None]
    query = noise / math.sqrt(spec.key_dim)
    for turn, edges in (
        (0, torch.stack([first, positions + ahead + 1])),
        (2, seams.sort(0).values),
    ):
        sides = torch.stack([edges - 1, edges], 1).flatten(0, 1).clamp(0, len(keys) - 1)
        sides = sides.sort(0).values
        distinct = torch.cat([torch.ones_like(sides[:1]), sides.diff(dim=0)]) > 0
        towards = (keys[sides] * distinct[..., None, None]).sum(0) / spec.key_dim
        towards = towards.repeat_interleave(spec.num_heads // spec.cache_heads, 1)
        query += (head % 4 == turn) * score * towards
    return query / spec.softmax_scale


def misreadings(spec: AttentionSpec) -> Iterator[tuple[str, AttentionSpec]]:
    """Specs that a backend may be serving in place of `spec`, each with its mistake in words."""
    if window := spec.window:
        yield "the window is dropped", replace(spec, window=None, chunked=False)
        yield "the window is one token too long", replace(spec, window=window + 1)
        yield "the window is one token too short", replace(spec, window=max(1, window - 1))
    if window and not spec.spans:
        yield "sliding and chunked windows are confused", replace(spec, chunked=not spec.chunked)
    yield "the soft cap is dropped", replace(spec, soft_cap=None)
    yield "the sinks are dropped", replace(spec, sinks=False)
    yield "the temperature is dropped", replace(spec, temperature_len=None)
    yield "ALiBi is dropped", replace(spec, alibi=False)
    yield "the spans are dropped", replace(spec, spans=False)
    yield "the indices are dropped", replace(spec, indexer=None)
    yield "the default scale is used, not spec.softmax_scale", replace(spec, scale=None)
    yield "scores are not scaled", replace(spec, scale=1.0)
