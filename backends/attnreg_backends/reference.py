"""Attention in plain torch, one request at a time: the yardstick for the other backends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnreg import (
    AttentionBackend,
    AttentionCall,
    AttentionExtras,
    AttentionSpec,
    IndexerCall,
    Step,
    UpProjection,
    opaque,
)
from attnreg_backends.expansion_sizes import is_worth_expanding

# A long prompt is taken in blocks of queries, each with about this many scores.
_SCORES_AT_ONCE = 2**23


class Queries(NamedTuple):
    """What has a row for each new token. All but the first two may be absent."""

    query: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None
    indices: torch.Tensor | None
    lookahead: torch.Tensor | None
    tree_mask: torch.Tensor | None
    positions: torch.Tensor | None

    def rows(self, start: int, end: int) -> "Queries":
        optional = (None if each is None else each[start:end] for each in self[2:])
        return Queries(self.query[start:end], self.out[start:end], *optional)


class ReferenceBackend(AttentionBackend[None]):
    """Computes in float32, whatever the inputs' dtype. It reads no key that no query sees."""

    clears_padding = True

    def attend(self, metadata: None, step: Step, call: AttentionCall) -> None:
        self.forward_extended(metadata, step, call, AttentionExtras(writes=False))

    def forward_extended(
        self, metadata: None, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        if extras.writes:
            self.write(metadata, step, call)
        cache, up = call.cache, extras.up_projection
        lookahead, config = step.lookahead if self.spec.spans else None, self.context.config
        trees = (step.tree_mask, step.device.positions) if config.tree_drafts else (None, None)
        opaque(
            _attend_batch,
            self.spec,
            _lengths(step),
            Queries(call.query, call.out, extras.lse, extras.indices, lookahead, *trees),
            config.query_len,
            ((cache.keys, cache.key_scale), (cache.values, cache.value_scale)),
            (call.sinks, extras.slopes),
            (up.weight, up.plain_dim) if up else None,
        )

    def select_tokens(self, metadata: None, step: Step, call: IndexerCall) -> None:
        keys, slots, size = call.cache.index_keys, step.slot_mapping, self.context.page_size
        assert keys is not None
        keys[slots // size, slots % size] = call.key
        opaque(_select_batch, _lengths(step), call.query, call.weights, keys, call.out)


def _lengths(step: Step) -> Sequence[Any]:
    # The loop over requests needs their lengths on the host. The CPU's device tensors are there
    # already, and a graph finds them refreshed; elsewhere we are never in a graph.
    lengths = step.device if step.page_table.is_cpu else step.host
    return lengths.query_starts, lengths.seq_lens, step.page_table


def _requests(lengths: Sequence[Any]) -> Iterator[tuple[int, int, int, torch.Tensor]]:
    """Each real request's first row, end, length and pages."""
    query_starts, seq_lens, page_table = lengths
    starts = query_starts.tolist()
    for request, seq_len in enumerate(seq_lens.tolist()):
        if seq_len:
            yield starts[request], starts[request + 1], seq_len, page_table[request]


def _attend_batch(
    spec: AttentionSpec,
    lengths: Sequence[Any],
    queries: Queries,
    tree_size: int,
    cache: Sequence[Any],
    by_head: Sequence[Any],
    projection: tuple[torch.Tensor, int] | None,
) -> None:
    queries.out.zero_()
    up = projection and UpProjection(weight=projection[0].float(), plain_dim=projection[1])
    for start, end, seq_len, pages in _requests(lengths):
        own, past = queries.rows(start, end), seq_len - (end - start)
        if end - start > tree_size:  # a chain
            own = own._replace(tree_mask=None, positions=None)
        oldest = _first_visible(spec, past)
        key, value = (_gather(stored, pages, oldest, seq_len, scale) for stored, scale in cache)
        if not up:
            _attend_request(spec, own, key, value, by_head, oldest)
        elif is_worth_expanding(spec, end - start, past):
            _attend_expanded(spec, own, key, up, by_head[0])
        else:
            out, values = (value.new_empty((*own.out.shape[:2], n)) for n in _value_dims(spec))
            absorbed = own._replace(query=up.absorb(own.query.float()), out=out)
            _attend_request(spec, absorbed, key, value, by_head, oldest)
            up.project(out, values)
            own.out.copy_(values)


def _value_dims(spec: AttentionSpec) -> tuple[int, int]:
    return spec.value_dim, spec.head_value_dim


def _attend_expanded(
    spec: AttentionSpec,
    queries: Queries,
    latent: torch.Tensor,
    up: UpProjection,
    sinks: torch.Tensor | None,
) -> None:
    """One head at a time, whose keys and values take less memory than the latents do."""
    key, value = (latent.new_empty(len(latent), 1, n) for n in (spec.head_dim, spec.head_value_dim))
    query, out, lse, *masks = queries
    for head in range(spec.num_heads):
        one = slice(head, head + 1)
        replace(up, weight=up.weight[one]).expand(latent, key, value)
        own = Queries(query[:, one], out[:, one], None if lse is None else lse[:, one], *masks)
        _attend_request(spec, own, key, value, (None if sinks is None else sinks[one], None), 0)


def _attend_request(
    spec: AttentionSpec,
    queries: Queries,
    key: torch.Tensor,
    value: torch.Tensor,
    by_head: Sequence[Any],
    oldest: int,
) -> None:
    """`key` and `value` run from position `oldest` to the request's end."""
    (new, heads, _), seq_len = queries.query.shape, oldest + len(key)
    at = torch.arange(oldest, seq_len, device=key.device)
    if queries.positions is not None:
        _attend_block(spec, queries, key, value, queries.positions[:, None], at, *by_head)
        return
    block = max(1, _SCORES_AT_ONCE // (heads * seq_len))
    for first in range(0, new, block):
        own, position = queries.rows(first, first + block), seq_len - new + first
        high = seq_len if spec.spans else position + len(own.query)
        seen = slice(_first_visible(spec, position) - oldest, high - oldest)
        query_at = at[position - oldest :][: len(own.query), None]
        _attend_block(spec, own, key[seen], value[seen], query_at, at[seen], *by_head)


def _attend_block(
    spec: AttentionSpec,
    queries: Queries,
    key: torch.Tensor,
    value: torch.Tensor,
    query_at: torch.Tensor,
    key_at: torch.Tensor,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None,
) -> None:
    kv_heads = key.shape[1]
    grouped = queries.query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * spec.softmax_scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if limit := spec.temperature_len:
        scores = scores * query_at.clamp(min=limit).log2() / math.log2(limit)
    if slopes is not None:
        scores = scores - slopes.view(kv_heads, -1, 1, 1) * (query_at - key_at)
    scores = scores.masked_fill(~_visible(spec, queries, query_at, key_at), -math.inf)

    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.view(kv_heads, -1, 1, 1))
    weights = (scores - log_total).exp()
    queries.out.copy_(torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2))
    if queries.lse is not None:
        queries.lse.copy_(log_total.flatten(0, 1)[..., 0].T)


def _visible(
    spec: AttentionSpec, queries: Queries, query_at: torch.Tensor, key_at: torch.Tensor
) -> torch.Tensor:
    ahead = 0 if queries.lookahead is None else queries.lookahead[:, None]
    visible = key_at <= query_at + ahead
    if window := spec.window:
        first = query_at - query_at % window if spec.chunked else query_at - window + 1
        visible &= key_at >= first
    if queries.tree_mask is not None:
        node = torch.arange(len(query_at), device=key_at.device)
        visible[:, -len(node) :] = queries.tree_mask[:, node // 32] >> node % 32 & 1 != 0
    if queries.indices is not None:
        # Column 0 takes the entries that name no key.
        chosen = visible.new_zeros(len(query_at), 1 + len(key_at))
        visible &= chosen.scatter_(1, queries.indices.long() + 1, True)[:, 1:]
    return visible


def _select_batch(
    lengths: Sequence[Any],
    query: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    out: torch.Tensor,
) -> None:
    out.fill_(-1)
    for start, end, seq_len, pages in _requests(lengths):
        keys, key_at = _gather(cache, pages, 0, seq_len), torch.arange(seq_len, device=out.device)
        block = max(1, _SCORES_AT_ONCE // (query.shape[1] * seq_len))
        for first in range(start, end, block):
            rows = slice(first, min(first + block, end))
            query_at = key_at[seq_len - (end - first) :][: rows.stop - first, None]
            scores = (weights[rows, None] @ (query[rows].float() @ keys.T).relu())[:, 0]
            scores = scores.masked_fill(key_at > query_at, -math.inf)
            best = scores.argsort(descending=True, stable=True)[:, : out.shape[1]].sort().values
            out[rows, : best.shape[1]] = best.masked_fill(best > query_at, -1)


def _gather(
    stored: torch.Tensor,
    pages: torch.Tensor,
    low: int,
    high: int,
    scale: float | torch.Tensor = 1.0,
) -> torch.Tensor:
    """One request's rows of a cache, from position `low` up to `high`."""
    page_size = stored.shape[1]
    own = pages[low // page_size : -(-high // page_size)]
    rows = stored[own].flatten(0, 1)[low % page_size :][: high - low].float()
    return rows * (scale[:, None] if isinstance(scale, torch.Tensor) else scale)


def _first_visible(spec: AttentionSpec, position: int) -> int:
    if not spec.window:
        return 0
    return position - position % spec.window if spec.chunked else max(0, position - spec.window + 1)
