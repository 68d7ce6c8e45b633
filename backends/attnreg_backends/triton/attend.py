"""The attention kernel: one program for each work item and KV head."""

import math

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton.schedule import FIELDS, first_visible
from attnreg_backends.triton.write import head_scale, load_rows, store_rows

LOG2_E = tl.constexpr(math.log2(math.e))
# Stands for the logarithm of zero. Being finite, it keeps a row that sees no key free of NaN.
NOTHING = tl.constexpr(-1e30)
SHARED_TOKENS = tl.constexpr(8)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["page_table"])
def attend(
    table,
    items,
    page_table,
    table_stride,
    writes,
    queries,
    new,
    cache,
    sinks,
    out,
    partials,
    scale,
    L: tl.constexpr,
    T: tl.constexpr,
    NEW_TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """In a decode step, each program first stores those of the `NEW_TOKENS` that it will read."""
    await_inputs(OVERLAP)
    index, kv_head = tl.program_id(0) // L.kv_heads, tl.program_id(0) % L.kv_heads
    item = items + index * FIELDS
    first_token, query_len, seq_len = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    request, first_row = tl.load(item + 3), tl.load(item + 4)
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
    q = load_rows(query, is_row, L.dim, L.dim_block)
    q_rope = load_rows(query + L.dim, is_row, L.rope, L.rope_block) if L.rope else q

    if NEW_TOKENS:
        slots, shares_pages, counts = writes
        if tl.load(shares_pages + request) != 0:
            # It reads what another request writes. Storing the same values twice does no harm.
            tokens = tl.load(counts + 1)
            for start in range(0, tokens, SHARED_TOKENS):
                any_new = start + tl.arange(0, SHARED_TOKENS)
                store_rows(new, cache, slots, any_new, kv_head + 0 * any_new, any_new < tokens, L)
            tl.debug_barrier()
        elif high > context:
            fresh = tl.arange(0, NEW_TOKENS)
            wanted = (context + fresh >= low) & (context + fresh < high)
            store_rows(new, cache, slots, first_token + fresh, kv_head + 0 * fresh, wanted, L)
            tl.debug_barrier()

    # The running maximum and total of a streaming softmax, in base 2.
    top, total = tl.full((T.rows,), NOTHING, tl.float32), tl.full((T.rows,), 0, tl.float32)
    if sinks is not None:
        top = tl.where(part <= 0, tl.load(sinks + head) * LOG2_E, top)
        total = tl.where(part <= 0, 1.0, total)
    state = (tl.full((T.rows, L.dim_block), 0, tl.float32), top, total)

    keys, values, key_scale, value_scale = cache
    keys += kv_head.to(tl.int64) * L.key_head_stride
    values += kv_head.to(tl.int64) * L.value_head_stride
    pages = page_table + request.to(tl.int64) * table_stride
    tile = (q, q_rope, position, scale * head_scale(key_scale, kv_head), keys, values, pages)
    if T.rows >= 64:
        # Tall tiles are bound by arithmetic, so blocks that every row sees skip the mask.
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

    _finish(item, weighted, top, total, head_scale(value_scale, kv_head), out, partials, L, T)


@triton.jit
def _finish(item, weighted, top, total, scale, out, partials, L: tl.constexpr, T: tl.constexpr):
    """Store a whole tile's result, or a part's for `merge`."""
    # Read again, so that the loops above need not keep these in registers.
    first_token, query_len = tl.load(item, volatile=True), tl.load(item + 1, volatile=True)
    first_row, part = tl.load(item + 4, volatile=True), tl.load(item + 7, volatile=True)
    row = first_row + tl.arange(0, T.rows)
    is_row = row < query_len * L.group
    total = tl.where(total > 0, total, 1.0)
    result = weighted * (scale / total)[:, None]
    if part < 0:
        store_output(out, result, first_token, row, is_row, tl.program_id(0) % L.kv_heads, L)
    else:
        results, log_totals = partials
        place = tl.program_id(0) * T.rows + tl.arange(0, T.rows)
        column = tl.arange(0, L.dim_block)[None, :]
        mask = is_row[:, None] & (column < L.dim)
        tl.store(results + place[:, None] * L.dim + column, result, mask=mask)
        tl.store(log_totals + place, top + tl.log2(total), mask=is_row)


@triton.jit
def store_output(out, result, first_token, row, is_row, kv_head, L: tl.constexpr):
    token, head = (first_token + row // L.group).to(tl.int64), kv_head * L.group + row % L.group
    column = tl.arange(0, L.dim_block)[None, :]
    target = out + (token * (L.kv_heads * L.group) + head)[:, None] * L.dim + column
    tl.store(target, result.to(out.dtype.element_ty), mask=is_row[:, None] & (column < L.dim))


@triton.jit
def _accumulate(state, tile, low, high, L: tl.constexpr, T: tl.constexpr, MASKED: tl.constexpr):
    """Fold the keys from `low` to `high` into the softmax's state."""
    weighted, top, total = state
    q, q_rope, position, scale, keys, values, pages = tile
    next_page = tl.load(pages + _clamped(low, high, T) // L.page_size)
    for start in range(low, high, T.keys):
        read_at = (
            _clamped(start, high, T) if MASKED else (start + tl.arange(0, T.keys)).to(tl.uint32)
        )
        page, offset = next_page.to(tl.int64), (read_at % L.page_size).to(tl.int64)
        # Fetched a step ahead by hand. Left to the compiler, it would take up a pipeline stage.
        next_page = tl.load(pages + _clamped(start + T.keys, high, T) // L.page_size)

        key = keys + (page * L.key_page_stride + offset * L.key_token_stride)
        k = _load_cached(key, L.dim, L.dim_block, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if L.rope:
            k_rope = _load_cached(key + L.dim, L.rope, L.rope_block, q.dtype)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        scores, to_log2 = _shape_scores(scores, scale, position, L)
        if MASKED:
            column = tl.arange(0, T.keys)[None, :]
            visible = column <= (tl.minimum(position, high - 1) - start)[:, None]
            if L.window:
                visible &= column >= (first_visible(position, L.window, L.chunked) - start)[:, None]
            scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1) * to_log2)
        weights, decay = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
        if L.rope:
            v = k
        else:
            value = values + (page * L.value_page_stride + offset * L.value_token_stride)
            v = _load_cached(value, L.dim, L.dim_block, q.dtype)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    return weighted, top, total


@triton.jit
def _clamped(start, high, T: tl.constexpr):
    """A block's positions. Past the end it repeats the last: what lies there may not be finite."""
    return tl.minimum(start + tl.arange(0, T.keys), tl.maximum(high - 1, 0)).to(tl.uint32)


@triton.jit
def _shape_scores(scores, scale, position, L: tl.constexpr):
    """The scores, and a factor to base 2 that is kept apart to fuse with the exponent's shift."""
    if L.soft_cap > 0:
        tanh = 1 - 2 / (1 + tl.exp2(scores * (2 * LOG2_E / L.soft_cap * scale)))
        scores, scale = tanh, L.soft_cap
    if L.temperature_len:
        past = tl.maximum(position, L.temperature_len).to(tl.float32)
        scores *= (tl.log2(past) / tl.log2(tl.full((), L.temperature_len, tl.float32)))[:, None]
    return scores, scale * LOG2_E


@triton.jit
def _load_cached(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    if WIDTH < BLOCK:
        tile = tl.load(rows[:, None] + column, mask=column < WIDTH, other=0.0)
    else:
        tile = tl.load(rows[:, None] + column)
    if tile.dtype == tl.float8e5:
        tile = tile.to(tl.float16)  # Triton's direct way to bfloat16 does not assemble before SM90
    return tile.to(DTYPE)
