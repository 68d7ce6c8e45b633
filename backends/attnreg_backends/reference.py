"""Attention in plain torch, one request at a time: the yardstick for the other backends."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from attnreg import AttentionBackend, AttentionCall, AttentionSpec, KVCache, Step, opaque

# A long prompt is taken in blocks of queries, each with about this many scores.
_SCORES_AT_ONCE = 2**23


class ReferenceBackend(AttentionBackend[None]):
    """Computes in float32, whatever the inputs' dtype. It reads no key that no query sees."""

    clears_padding = True

    def attend(self, metadata: None, step: Step, call: AttentionCall) -> None:
        # The loop over requests needs their lengths on the host. The CPU's device tensors are
        # there already, and a graph finds them refreshed; elsewhere we are never in a graph.
        lengths, cache = step.device if call.query.is_cpu else step.host, call.cache
        config = self.context.config
        opaque(
            _attend_batch,
            self.spec,
            (lengths.query_starts, lengths.seq_lens),
            step.page_table,
            call.query,
            (cache.keys, cache.values, cache.key_scale, cache.value_scale),
            call.sinks,
            call.out,
            (step.tree_mask, step.device.positions) if config.tree_drafts else None,
            config.query_len,
        )


def _attend_batch(
    spec: AttentionSpec,
    lengths: Sequence[Any],
    page_table: torch.Tensor,
    query: torch.Tensor,
    cache: Sequence[Any],
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    trees: Sequence[torch.Tensor] | None,
    tree_size: int,
) -> None:
    query_starts, seq_lens = (each.tolist() for each in lengths)
    out.zero_()
    for request, seq_len in enumerate(seq_lens):
        if not seq_len:
            continue  # padding
        start, end = query_starts[request : request + 2]
        block = max(1, _SCORES_AT_ONCE // (spec.num_heads * seq_len))
        oldest = _first_visible(spec, seq_len - (end - start))
        key, value = _gather(KVCache(*cache), page_table[request], oldest, seq_len)
        if trees and end - start <= tree_size:
            tree = [each[start:end] for each in trees]
            out[start:end] = attend(spec, query[start:end].float(), key, value, sinks, oldest, tree)
            continue
        for first in range(start, end, block):
            last = min(first + block, end)
            low, high = _first_visible(spec, seq_len - (end - first)), seq_len - (end - last)
            seen = slice(low - oldest, high - oldest)
            rows = query[first:last].float()
            out[first:last] = attend(spec, rows, key[seen], value[seen], sinks, first_key=low)


def _gather(cache: KVCache, pages: torch.Tensor, low: int, high: int) -> list[torch.Tensor]:
    """One request's keys and values from position `low` up to `high`."""
    page_size = cache.keys.shape[1]
    own = pages[low // page_size : -(-high // page_size)]
    return [
        stored[own].flatten(0, 1)[low % page_size :][: high - low].float()
        * (scale[:, None] if isinstance(scale, torch.Tensor) else scale)
        for stored, scale in ((cache.keys, cache.key_scale), (cache.values, cache.value_scale))
    ]


def _first_visible(spec: AttentionSpec, position: int) -> int:
    if not spec.window:
        return 0
    return position - position % spec.window if spec.chunked else max(0, position - spec.window + 1)


def attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    first_key: int = 0,
    tree: Sequence[torch.Tensor] | None = None,
) -> torch.Tensor:
    """Attention for the last tokens of a run of keys. All are `[tokens, heads, dim]`."""
    key_at = torch.arange(first_key, first_key + len(key), device=key.device)
    query_at = (tree[1] if tree else key_at[-len(query) :])[:, None]

    grouped = query.unflatten(1, (spec.cache_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * spec.softmax_scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if limit := spec.temperature_len:
        scores = scores * query_at.clamp(min=limit).log2() / math.log2(limit)

    visible = key_at <= query_at
    if window := spec.window:
        first = query_at - query_at % window if spec.chunked else query_at - window + 1
        visible &= key_at >= first
    if tree:
        node = torch.arange(len(query), device=key.device)
        visible[:, -len(query) :] = tree[0][:, node // 32] >> node % 32 & 1 != 0
    scores = scores.masked_fill(~visible, -math.inf)

    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.view(spec.cache_heads, -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - log_total).exp(), value).flatten(1, 2)
