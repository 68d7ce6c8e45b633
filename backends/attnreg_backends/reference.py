"""Attention in plain torch, one request at a time: the yardstick for the other backends."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from attnreg import AttentionBackend, AttentionCall, AttentionSpec, Step, opaque


class ReferenceBackend(AttentionBackend[None]):
    """Computes in float32, whatever the inputs' dtype."""

    clears_padding = True

    def attend(self, metadata: None, step: Step, call: AttentionCall) -> None:
        # The loop over requests needs their lengths on the host. The CPU's device tensors are
        # there already, and a graph finds them refreshed; elsewhere we are never in a graph.
        device, cache = step.device, call.cache
        lengths = device if call.query.is_cpu else step.host
        opaque(
            _attend_batch,
            self.spec,
            (lengths.query_starts, lengths.seq_lens, lengths.page_starts),
            device.pages,
            call.query,
            (cache.keys, cache.key_scale),
            (cache.values, cache.value_scale),
            call.sinks,
            call.out,
        )


def _attend_batch(
    spec: AttentionSpec,
    lengths: Sequence[Any],
    pages: torch.Tensor,
    query: torch.Tensor,
    keys: tuple[torch.Tensor, float],
    values: tuple[torch.Tensor, float],
    sinks: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    query_starts, seq_lens, page_starts = (each.tolist() for each in lengths)
    out.zero_()
    for request, seq_len in enumerate(seq_lens):
        if not seq_len:
            continue  # padding
        rows = slice(query_starts[request], query_starts[request + 1])
        own_pages = pages[page_starts[request] : page_starts[request + 1]]
        key, value = (_gather(*each, own_pages)[:seq_len] for each in (keys, values))
        out[rows] = attend(spec, query[rows].float(), key, value, sinks)


def _gather(cache: torch.Tensor, scale: float, pages: torch.Tensor) -> torch.Tensor:
    return cache[pages].flatten(0, 1).float() * scale


def attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """One request's attention. Its queries are its last tokens; all are `[tokens, heads, dim]`."""
    key_at = torch.arange(len(key), device=key.device)
    query_at = key_at[-len(query) :, None]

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
    scores = scores.masked_fill(~visible, -math.inf)

    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.view(spec.cache_heads, -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - log_total).exp(), value).flatten(1, 2)
