"""An indexer's kernels: storing its keys, scoring them, and choosing the best."""

import torch
import triton
import triton.language as tl

from attnreg import IndexerCall, Step
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.sparse_sizes import SCORE_RUN, Scoring, score_width
from attnreg_backends.triton.write import load_rows

_STORED_ROWS = 16
# However many tokens a step has, one long request is shared between so many programs.
_LEAST_PARTS = 16
_LEAST_BLOCKS = tl.constexpr(2)
_SIGN = tl.constexpr(2**31)
# Scores that each lane of the top-k loads at once.
_DEPTH = tl.constexpr(4)
_RUN = tl.constexpr(SCORE_RUN)


def select_tokens(
    step: Step,
    call: IndexerCall,
    requests: torch.Tensor,
    scratch: torch.Tensor,
    tiles: Scoring,
    programs: int,
) -> None:
    """`requests` has each token's request, and `programs` of the scoring kernel fill the device."""
    keys, tokens, device = call.cache.index_keys, step.shape.tokens, step.device
    assert keys is not None
    cache, page_size = (keys, *keys.stride()[:2]), keys.shape[1]
    new = (device.counts, step.slot_mapping, (call.key, call.key.stride(0)))
    launch(_store_keys, -(-tokens // _STORED_ROWS), *new, cache, page_size, tiles, _STORED_ROWS)

    width = score_width(step.shape.max_seq_len)
    most = len(scratch) // (8 * width)
    scores, places = scratch[: 8 * width * most].view(torch.int32).chunk(2)
    known = (device.counts, device.positions, requests)
    for first in range(0, tokens, most):
        rows = min(most, tokens - first)
        if step.shape.max_seq_len > tiles.top_k or not step.num_requests:
            spans = -(-step.shape.max_seq_len // (_LEAST_BLOCKS.value * tiles.keys))
            parts = min(max(_LEAST_PARTS, programs // rows), spans)
            launch(
                _score,
                rows * parts,
                scores,
                width,
                first,
                rows,
                known,
                step.page_table,
                step.page_table.stride(0),
                (call.query, *call.query.stride()[:2], call.weights, call.weights.stride(0)),
                cache,
                page_size,
                tiles,
                num_stages=3,
            )
        arguments = scores, places, width, first, known, call.out, tiles
        launch(_choose, rows, *arguments, num_warps=tiles.warps)


@triton.jit
def visible_keys(known, token):
    """How many keys a token sees. Padding sees none."""
    counts, positions, _ = known
    return tl.where(token < tl.load(counts + 1), tl.load(positions + token) + 1, 0)


@triton.jit
def _store_keys(
    counts,
    slots,
    new,
    cache,
    PAGE: tl.constexpr,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    await_inputs(OVERLAP)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_real = token < tl.load(counts + 1)
    slot = tl.load(slots + token, mask=is_real, other=0).to(tl.int64)
    key = load_rows(new[0] + token.to(tl.int64) * new[1], is_real, S.dim, S.dim_block)
    column = tl.arange(0, S.dim_block)[None, :]
    target = cache[0] + slot // PAGE * cache[1] + slot % PAGE * cache[2]
    tl.store(target[:, None] + column, key, mask=is_real[:, None] & (column < S.dim))


@triton.jit(
    do_not_specialize=["first", "rows", "table_stride"],
    do_not_specialize_on_alignment=["page_table"],
)
def _score(
    scores,
    width,
    first,
    rows,
    known,
    page_table,
    table_stride,
    queries,
    cache,
    PAGE: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One part of one token's keys. Neighbouring programs of a prompt read the same part."""
    row, part = tl.program_id(0) % rows, tl.program_id(0) // rows
    token = (first + row).to(tl.int64)
    length, request = visible_keys(known, token), tl.load(known[2] + token)
    blocks = tl.cdiv(length, S.keys * (tl.num_programs(0) // rows))
    span = tl.maximum(blocks, _LEAST_BLOCKS) * S.keys
    low, high = part * span, tl.minimum((part + 1) * span, length)
    if length <= S.top_k or low >= high:
        await_inputs(OVERLAP)
        return

    query, token_stride, head_stride, weights, weight_stride = queries
    head = tl.arange(0, S.head_block)
    query += token * token_stride + head.to(tl.int64) * head_stride
    q = tl.trans(load_rows(query, head < S.heads, S.dim, S.dim_block))
    weight = tl.load(weights + token * weight_stride + head, mask=head < S.heads, other=0.0)
    keys, page_stride, key_stride = cache
    pages = page_table + request.to(tl.int64) * table_stride
    lane, column = tl.arange(0, S.keys), tl.arange(0, S.dim_block)[None, :]
    scores += row.to(tl.int64) * width

    next_page = tl.load(pages + tl.minimum(low + lane, high - 1) // PAGE)
    await_inputs(OVERLAP)  # the last kernel stores the new keys, or reads the last round's scores
    for start in range(low, high, S.keys):
        offset = tl.minimum(start + lane, high - 1) % PAGE
        key = keys + (next_page.to(tl.int64) * page_stride + offset.to(tl.int64) * key_stride)
        next_page = tl.load(pages + tl.minimum(start + S.keys + lane, high - 1) // PAGE)
        k = tl.load(key[:, None] + column, mask=column < S.dim, other=0.0)
        by_head = tl.maximum(tl.dot(k, q, input_precision="ieee"), 0.0) * weight[None, :]
        tl.store(scores + start + lane, _in_order(tl.sum(by_head, 1)), mask=start + lane < high)


@triton.jit
def _in_order(score):
    """Bits that, as unsigned integers, sort as the floats do. They are above 0, which is no key."""
    bits = tl.where(score == 0, 0.0, score).to(tl.uint32, bitcast=True)
    bits = tl.where(bits >= _SIGN, ~bits, bits | _SIGN)
    return tl.maximum(bits, 1).to(tl.int32, bitcast=True)


@triton.jit(do_not_specialize=["first"])
def _choose(scores, places, width, first, known, out, S: tl.constexpr, OVERLAP: tl.constexpr):
    """One token's top k.

    Each lane keeps the best score that falls to it. The k-th of those is a floor for the k-th of
    all, and usually so close to it that the scores above it fit in registers for the exact search.
    """
    row = tl.program_id(0).to(tl.int64)
    length, lane = visible_keys(known, first + row), tl.arange(0, S.lanes)
    await_inputs(OVERLAP)
    scores, places, out = scores + row * width, places + row * width, out + (first + row) * S.top_k
    if length <= S.top_k:
        tl.store(out + lane, tl.where(lane < length, lane, -1), mask=lane < S.top_k)
        return

    best = tl.full((S.lanes,), 0, tl.uint32)
    in_tile = tl.arange(0, _DEPTH)[:, None] * S.lanes + lane
    for start in range(0, length, _DEPTH * S.lanes):
        best = tl.maximum(best, tl.max(_tile(scores, start + in_tile, length), 0))
    top = tl.max(best)
    floor = _threshold(best, (scores, places, 0), tl.min(best), top, S.top_k // 8, S)
    count = _list_candidates(places, scores, length, tl.maximum(floor, 1), S)
    tl.debug_barrier()

    candidates = (scores, places, count)
    place, block = _block(candidates, 0, S)
    threshold = _threshold(block, candidates, floor, top, 0, S)
    ties_wanted = S.top_k - _count_above(threshold, threshold, block, candidates, S)[0]
    above, ties = 0, 0
    for start in range(0, count, S.lanes):
        # One scan counts both kinds.
        kinds = (block > threshold).to(tl.int32) + ((block == threshold).to(tl.int32) << 16)
        running, total = tl.cumsum(kinds), tl.sum(kinds)
        tie = ties + (running >> 16)
        at = above + (running & 0xFFFF) + tl.minimum(tie, ties_wanted) - 1
        is_chosen = (block > threshold) | ((block == threshold) & (tie <= ties_wanted))
        tl.store(out + at, place, mask=is_chosen & (start + lane < count) & (at < S.top_k))
        above, ties = above + (total & 0xFFFF), ties + (total >> 16)
        place, block = _block(candidates, start + S.lanes, S)


@triton.jit
def _list_candidates(places, scores, length, floor, S: tl.constexpr):
    """Store in order the positions whose scores reach `floor`, and count them.

    Few do, so a run of keys becomes a word of bits. The scan and the stores then go by words.
    """
    run, bit = tl.arange(0, _DEPTH * S.lanes // _RUN), tl.arange(0, _RUN)[None, :]
    count = 0
    for start in range(0, length, _DEPTH * S.lanes):
        first = start + run * _RUN
        kept = (_tile(scores, first[:, None] + bit, length) >= floor).to(tl.int32)
        both = tl.sum((kept << bit) + (kept << _RUN), 1)
        kept_in_run = both >> _RUN
        word = both - (kept_in_run << _RUN)
        at = count + tl.cumsum(kept_in_run) - kept_in_run
        count += tl.sum(kept_in_run)
        for turn in range(tl.max(kept_in_run)):
            lowest = word & -word
            exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(places + at + turn, first + exponent, mask=word != 0)
            word -= lowest
    return count


@triton.jit
def _threshold(block, candidates, low, high, SLACK: tl.constexpr, S: tl.constexpr):
    """A value that `top_k` scores reach. It is the largest, unless at most `SLACK` more do.

    They reach `low`, and none is above `high`. Each round keeps a third of that range.
    """
    reached = tl.full((), 2**31 - 1, tl.int32)
    while (low < high) & (reached > S.top_k + SLACK):
        third = (high - low) // 3
        lower, upper = low + third, high - third - 1
        above_lower, above_upper = _count_above(lower, upper, block, candidates, S)
        if above_upper >= S.top_k:
            low, reached = upper + 1, above_upper
        elif above_lower >= S.top_k:
            low, high, reached = lower + 1, upper, above_lower
        else:
            high = lower
    return low


@triton.jit
def _count_above(lower, upper, block, candidates, S: tl.constexpr):
    """How many candidates' scores are above each value. The first `block` is in registers."""
    above_lower, above_upper = _count_in(block, lower, upper)
    for start in range(S.lanes, candidates[2], S.lanes):
        later = _count_in(_block(candidates, start, S)[1], lower, upper)
        above_lower, above_upper = above_lower + later[0], above_upper + later[1]
    return above_lower, above_upper


@triton.jit
def _count_in(block, lower, upper):
    both = tl.sum((block > lower).to(tl.int32) + ((block > upper).to(tl.int32) << 16))
    return both & 0xFFFF, both >> 16


@triton.jit
def _block(candidates, start, S: tl.constexpr):
    """The positions and scores of the candidates from `start` on."""
    scores, places, count = candidates
    at = start + tl.arange(0, S.lanes)
    place = tl.load(places + at, mask=at < count, other=0)
    return place, tl.load(scores + place, mask=at < count, other=0).to(tl.uint32, bitcast=True)


@triton.jit
def _tile(scores, at, length):
    """A row has room for whole runs, and a mask that keeps them whole lets the loads be wide."""
    tile = tl.load(scores + at, mask=at < tl.cdiv(length, _RUN) * _RUN, other=0)
    return tl.where(at < length, tile, 0).to(tl.uint32, bitcast=True)
