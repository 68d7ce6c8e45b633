"""Latent attention over the tokens that an indexer has chosen."""

import math

import torch
import triton
import triton.language as tl

from attnreg import AttentionCall, AttentionExtras, AttentionSpec, Step
from attnreg_backends.triton.cached import load_tile
from attnreg_backends.triton.indexer import visible_keys
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.sparse_sizes import MOST_PARTS, Gathering
from attnreg_backends.triton.write import head_scale, load_rows, write_kv

_LOG2_E = tl.constexpr(math.log2(math.e))
# Stands for the logarithm of zero, and keeps a part that has no key free of NaN.
_NOTHING = tl.constexpr(-1e30)


def attend_sparse(
    step: Step,
    call: AttentionCall,
    extras: AttentionExtras,
    requests: torch.Tensor,
    partials: tuple[torch.Tensor, torch.Tensor],
    tiles: Gathering,
    spec: AttentionSpec,
) -> None:
    """Store the step's latents and attend.

    A small step's tokens are each shared between programs, for which `partials` has room.
    """
    write_kv(step, call, spec)
    keys, key_scale, tokens = call.cache.keys, call.cache.key_scale, step.shape.tokens
    units = tokens * tiles.tiles
    room = len(partials[1]) // tiles.rows
    parts = max(1, min(room // units, MOST_PARTS, tiles.top_k // (2 * tiles.keys)))
    results = (call.out, extras.lse)
    assert extras.indices is not None
    launch(
        _attend,
        units * parts,
        extras.indices,
        parts,
        (step.device.counts, step.device.positions, requests),
        step.page_table,
        step.page_table.stride(0),
        (call.query, *call.query.stride()[:2]),
        (keys, *keys.stride()[:2]),
        (key_scale, 0) if isinstance(key_scale, torch.Tensor) else (float(key_scale),),
        call.sinks,
        results,
        partials,
        float(spec.softmax_scale),
        keys.shape[1],
        tiles,
        num_warps=tiles.warps,
        num_stages=3,
    )
    if parts > 1:
        launch(_merge, tokens * tiles.heads, *partials, parts, results, tiles, MOST_PARTS)


@triton.jit(
    do_not_specialize=["parts", "table_stride"], do_not_specialize_on_alignment=["page_table"]
)
def _attend(
    indices,
    parts,
    known,
    page_table,
    table_stride,
    queries,
    cache,
    cache_scale,
    sinks,
    results,
    partials,
    scale,
    PAGE: tl.constexpr,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One tile of one token's heads, over one part of its chosen keys."""
    unit, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    token, head = (unit // G.tiles).to(tl.int64), unit % G.tiles * G.rows + tl.arange(0, G.rows)
    length, request = visible_keys(known, token), tl.load(known[2] + token)
    count, is_head = tl.minimum(length, G.top_k), head < G.heads
    span = tl.cdiv(count, parts * G.keys) * G.keys
    low, high = part * span, tl.minimum((part + 1) * span, count)

    query = queries[0] + token * queries[1] + head.to(tl.int64) * queries[2]
    q = load_rows(query, is_head, G.rank, G.rank_block)
    q_rope = load_rows(query + G.rank, is_head, G.rope, G.rope_block)
    top, total = tl.full((G.rows,), _NOTHING, tl.float32), tl.full((G.rows,), 0, tl.float32)
    if sinks is not None:
        top = tl.where(part == 0, tl.load(sinks + head, mask=is_head, other=0.0) * _LOG2_E, top)
        total = tl.where(part == 0, 1.0, total)
    weighted = tl.full((G.rows, G.rank_block), 0, tl.float32)
    stored_scale = head_scale(cache_scale, 0)
    to_log2 = scale * _LOG2_E * stored_scale

    keys, page_stride, key_stride = cache
    chosen, pages = indices + token * G.top_k, page_table + request.to(tl.int64) * table_stride
    # A key's address takes two loads, which run one and two steps ahead of the key's own.
    position = _positions(chosen, low, high, length, G)
    page = tl.load(pages + position // PAGE, mask=position < length, other=0)
    offset = position % PAGE
    next_position = _positions(chosen, low + G.keys, high, length, G)
    await_inputs(OVERLAP)  # the KV write came last, and changes only the cache
    for start in range(low, high, G.keys):
        key = keys + (page.to(tl.int64) * page_stride + offset.to(tl.int64) * key_stride)
        page, offset = tl.load(pages + next_position // PAGE), next_position % PAGE
        next_position = _positions(chosen, start + 2 * G.keys, high, length, G)

        k = load_tile(key, None, G.rank, G.rank_block, q.dtype, False)[0]
        k_rope = load_tile(key + G.rank, None, G.rope, G.rope_block, q.dtype, False)[0]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee") * to_log2
        scores = tl.where(start + tl.arange(0, G.keys)[None, :] < high, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weighted = tl.dot(weights.to(q.dtype), k, weighted * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.where(total > 0, total, 1.0)
    result, log_total = weighted * (stored_scale / total)[:, None], top + tl.log2(total)
    column = tl.arange(0, G.rank_block)[None, :]
    mask = is_head[:, None] & (column < G.rank)
    if parts == 1:
        out, lse = results
        row = token * G.heads + head
        tl.store(out + row[:, None] * G.rank + column, result.to(q.dtype), mask=mask)
        if lse is not None:
            tl.store(lse + row, log_total / _LOG2_E, mask=is_head)
    else:
        place = (token * G.heads + head) * parts + part
        tl.store(partials[0] + place[:, None] * G.rank + column, result, mask=mask)
        tl.store(partials[1] + place, log_total, mask=is_head)


@triton.jit
def _positions(chosen, start, high, length, G: tl.constexpr):
    """A block's positions. Whatever `indices` holds, they are among those that the token sees."""
    at = start + tl.arange(0, G.keys)
    position = tl.load(chosen + at, mask=at < high, other=0)
    return tl.maximum(tl.minimum(position, length - 1), 0)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial_results,
    log_totals,
    parts,
    results,
    G: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One head of one token."""
    await_inputs(OVERLAP)
    row, part, column = tl.program_id(0), tl.arange(0, PARTS), tl.arange(0, G.rank_block)
    place = row * parts + part
    log_total = tl.load(log_totals + place, mask=part < parts, other=float("-inf"))
    mask = (part < parts)[:, None] & (column < G.rank)[None, :]
    result = tl.load(partial_results + place[:, None] * G.rank + column, mask=mask, other=0.0)
    top = tl.max(log_total)
    weights = tl.exp2(log_total - top)
    total = tl.sum(weights)
    out, lse = results
    merged = tl.sum(result * weights[:, None], 0) / total
    tl.store(out + row * G.rank + column, merged.to(out.dtype.element_ty), mask=column < G.rank)
    if lse is not None:
        tl.store(lse + row, (top + tl.log2(total)) / _LOG2_E)
