"""The attention kernel: one program for each work item and KV head."""

import math

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton.schedule import FIELDS, first_visible
from attnreg_backends.triton.write import store_rows

LOG2_E = tl.constexpr(math.log2(math.e))
# Stands for the logarithm of zero. Being finite, it keeps a row that sees no key free of NaN.
NOTHING = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["writes"])
def attend(
    table,
    items,
    pages,
    slots,
    queries,
    new,
    cache,
    sinks,
    out,
    partials,
    scale,
    writes,
    L: tl.constexpr,
    T: tl.constexpr,
    NEW_TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With `writes`, each program first stores those new tokens that it is about to read."""
    await_inputs(OVERLAP)
    index, kv_head = tl.program_id(0) // L.kv_heads, tl.program_id(0) % L.kv_heads
    item = items + index * FIELDS
    first_token, query_len, seq_len = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    first_page, first_row = tl.load(item + 3), tl.load(item + 4)
    low, high, part = tl.load(item + 5), tl.load(item + 6), tl.load(item + 7)
    if index >= tl.load(table):
        return

    context = seq_len - query_len
    row = first_row + tl.arange(0, T.rows)
    is_row = row < query_len * L.group
    position = context + row // L.group
    token, head = (first_token + row // L.group).to(tl.int64), kv_head * L.group + row % L.group
    query, token_stride, head_stride = queries
    query += token * token_stride + head.to(tl.int64) * head_stride
    q = _load_rows(query, is_row, L.dim, L.dim_block)
    q_rope = _load_rows(query + L.dim, is_row, L.rope, L.rope_block) if L.rope else q

    if NEW_TOKENS:  # noqa: SIM102 (the outer test is made at compile time)
        if (writes != 0) & (high > tl.maximum(context, low)):
            fresh = tl.arange(0, NEW_TOKENS)
            wanted = (context + fresh >= low) & (context + fresh < high)
            store_rows(new, cache, slots, first_token + fresh, kv_head + 0 * fresh, wanted, L)
            tl.debug_barrier()

    # The running maximum and total of a streaming softmax, in base 2.
    top, total = tl.full((T.rows,), NOTHING, tl.float32), tl.zeros((T.rows,), tl.float32)
    if sinks is not None:
        top = tl.where(part <= 0, tl.load(sinks + head) * LOG2_E, top)
        total = tl.where(part <= 0, 1.0, total)
    state = (tl.zeros((T.rows, L.dim_block), tl.float32), top, total)

    keys, values, key_scale, value_scale = cache
    keys += kv_head.to(tl.int64) * L.key_head_stride
    values += kv_head.to(tl.int64) * L.value_head_stride
    tile = (q, q_rope, position, scale * key_scale, keys, values, pages + first_page)
    if not NEW_TOKENS:
        # Wide tiles are bound by arithmetic, so blocks that every row sees skip the mask.
        earliest = context + first_row // L.group
        if L.window:
            hidden = first_visible(earliest + tl.cdiv(T.rows, L.group), L.window, L.chunked) - low
            edge = tl.minimum(low + tl.cdiv(tl.maximum(hidden, 0), T.keys) * T.keys, high)
            state = _accumulate(state, tile, low, edge, L, T, True)
            low = edge
        edge = low + tl.maximum(tl.minimum(earliest + 1, high) - low, 0) // T.keys * T.keys
        state = _accumulate(state, tile, low, edge, L, T, False)
        low = edge
    weighted, top, total = _accumulate(state, tile, low, high, L, T, True)

    total = tl.where(total > 0, total, 1.0)
    result = weighted * (value_scale / total)[:, None]
    column = tl.arange(0, L.dim_block)[None, :]
    mask = is_row[:, None] & (column < L.dim)
    if part < 0:
        target = out + (token * (L.kv_heads * L.group) + head) * L.dim
        tl.store(target[:, None] + column, result.to(out.dtype.element_ty), mask=mask)
    else:
        results, log_totals = partials
        place = tl.program_id(0) * T.rows + tl.arange(0, T.rows)
        tl.store(results + place[:, None] * L.dim + column, result, mask=mask)
        tl.store(log_totals + place, top + tl.log2(total), mask=is_row)


@triton.jit
def _accumulate(state, tile, low, high, L: tl.constexpr, T: tl.constexpr, MASKED: tl.constexpr):
    """Fold the keys from `low` to `high` into the softmax's state."""
    weighted, top, total = state
    q, q_rope, position, scale, keys, values, pages = tile
    for start in range(low, high, T.keys):
        key_at = start + tl.arange(0, T.keys)
        # Past the end, read the last key again: what lies there need not be finite.
        read_at = (tl.minimum(key_at, high - 1) if MASKED else key_at).to(tl.uint32)
        page = tl.load(pages + read_at // L.page_size).to(tl.int64)
        offset = (read_at % L.page_size).to(tl.int64)

        key = keys + (page * L.key_page_stride + offset * L.key_token_stride)
        k = _load_rows(key, None, L.dim, L.dim_block).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if L.rope:
            k_rope = _load_rows(key + L.dim, None, L.rope, L.rope_block).to(q.dtype)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        scores, to_log2 = _shape_scores(scores, scale, position, L)
        if MASKED:
            visible = key_at[None, :] <= tl.minimum(position, high - 1)[:, None]
            if L.window:
                visible &= key_at[None, :] >= first_visible(position, L.window, L.chunked)[:, None]
            scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1) * to_log2)
        weights, decay = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
        if L.rope:
            v = k
        else:
            value = values + (page * L.value_page_stride + offset * L.value_token_stride)
            v = _load_rows(value, None, L.dim, L.dim_block).to(q.dtype)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    return weighted, top, total


@triton.jit
def _shape_scores(scores, scale, position, L: tl.constexpr):
    """The scores, and a factor to base 2 that is kept apart to fuse with the exponent's shift."""
    if L.soft_cap:
        tanh = 1 - 2 / (1 + tl.exp2(scores * (2 * LOG2_E / L.soft_cap * scale)))
        scores, scale = tanh, L.soft_cap
    if L.temperature_len:
        past = tl.maximum(position, L.temperature_len).to(tl.float32)
        scores *= (tl.log2(past) / tl.log2(tl.full((), L.temperature_len, tl.float32)))[:, None]
    return scores, scale * LOG2_E


@triton.jit
def _load_rows(rows, wanted, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A tile from pointers to its rows, with zeros past `WIDTH` and in rows not `wanted`."""
    column = tl.arange(0, BLOCK)[None, :]
    if wanted is not None:
        tile = tl.load(rows[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)
    elif WIDTH < BLOCK:
        tile = tl.load(rows[:, None] + column, mask=column < WIDTH, other=0.0)
    else:
        tile = tl.load(rows[:, None] + column)
    return tile
