"""The attention kernel for every GPU: one program for each KV head of an item, or of a share."""

import triton
import triton.language as tl

from attnreg_backends.triton import cached, softmax
from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton.schedule import FIELDS, read_row
from attnreg_backends.triton.write import cache_rows, head_scale, load_rows, store_rows

SHARED_TOKENS = tl.constexpr(8)
_CLEARED_ROWS = tl.constexpr(8)
_NO_TREE = tl.constexpr(2**30)
_LINE_BITS = tl.constexpr(1024)
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")


@triton.jit(
    do_not_specialize=["table_stride", "is_list_new"],
    do_not_specialize_on_alignment=["page_table"],
)
def attend(
    table,
    items,
    page_table,
    table_stride,
    queries,
    cache,
    rests,
    outputs,
    scale,
    is_list_new,
    writes,
    shares,
    L: tl.constexpr,
    T: tl.constexpr,
    NEW_TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """In a decode step, each program first stores those of the `NEW_TOKENS` that it will read.

    Shared prefixes, with their taller tiles, run in this launch too, so that a batch with none
    pays for no other.
    """
    # Once one layer has waited for the work list and the page table, the others read them early.
    if is_list_new != 0:
        await_inputs(OVERLAP)
    index, kv_head = tl.program_id(0) // L.kv_heads, tl.program_id(0) % L.kv_heads
    operands = (page_table, table_stride, queries, cache, rests, outputs, scale, kv_head)
    if shares is None:
        item = read_row(items + index * FIELDS)
        if index < tl.load(table):
            _run_own(items + index * FIELDS, item, operands, writes, L, T, NEW_TOKENS, OVERLAP)
    else:
        share, tile = index // T.request_tiles, index % T.request_tiles
        padding = tl.load(table + 5), tl.load(table + 6)
        for each in range(tl.load(shares + share), tl.load(shares + share + 1)):
            place = items + (each * T.request_tiles + tile) * FIELDS
            item = read_row(place)
            if T.prefix is not None and item[2] < 0:
                _run_prefix(table, place, item, operands, L, T, OVERLAP)
            else:
                _run_own(place, item, operands, writes, L, T, NEW_TOKENS, OVERLAP)
    await_inputs(OVERLAP)  # a program that had no item has not waited yet
    if shares is not None:
        _clear_padding(outputs, padding, L)


@triton.jit
def _run_own(
    place,
    item,
    operands,
    writes,
    L: tl.constexpr,
    T: tl.constexpr,
    NEW: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A tile of one request's rows."""
    first_token, query_len, seq_len, request, first_row, low, high, _slot = item
    cache, outputs, kv_head = operands[3], operands[5], operands[7]
    context = seq_len - query_len
    row = first_row + tl.arange(0, T.rows)
    rows = softmax.locate_rows(first_token, query_len, seq_len, row, kv_head, L)
    first, last = context + first_row // L.group, context + (first_row + T.rows - 1) // L.group
    first_pages = _pages_of(_table_row(operands, item), low, high, L, T)
    if OVERLAP and T.prefetches:
        _prefetch(cache, first_pages, low, kv_head, L, T)
    await_inputs(OVERLAP)
    query = _load_query(operands, rows, L)
    if NEW:
        _write_first(writes, cache, request, first_token, context, low, high, L, NEW)
    if T.tree:
        first = tl.where(query_len <= T.tree, context - 1, first)
    unmasked = softmax.seen_by_all(first, last, high, L)
    state = _attend_rows(operands, item, first_pages, query, rows, unmasked, L, T)
    _finish(state, place, cache, outputs, kv_head, L, T)


@triton.jit
def _prefetch(cache, page, low, kv_head, L: tl.constexpr, T: tl.constexpr):
    """Bring the first block into the L2, which stays right whatever is written meanwhile."""
    offset = (low + tl.arange(0, T.keys)).to(tl.uint32) % L.page_size
    keys = cache_rows(cache[0], page, offset, kv_head, tl.constexpr(L.key_strides))
    values = cache_rows(cache[1], page, offset, kv_head, tl.constexpr(L.value_strides))
    _prefetch_rows(keys, L.dim + L.rest)
    _prefetch_rows(values, L.value_dim)


@triton.jit
def _prefetch_rows(rows, WIDTH: tl.constexpr):
    line: tl.constexpr = _LINE_BITS // rows.dtype.element_ty.primitive_bitwidth
    for column in tl.static_range(0, WIDTH, line):
        address = (rows + column).to(tl.int64)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [address], tl.int32, False, 1)


@triton.jit
def _clear_padding(outputs, padding, L: tl.constexpr):
    """A decode's padding has no items, so the programs take turns to zero its rows."""
    first, end = softmax.output_index(padding[0], 0, L), softmax.output_index(padding[1], 0, L)
    zeros, column = tl.full((_CLEARED_ROWS, 1), 0, tl.float32), tl.arange(0, L.value_block)
    first += tl.program_id(0) * _CLEARED_ROWS
    for start in range(first, end, tl.num_programs(0) * _CLEARED_ROWS):
        index = (start + tl.arange(0, _CLEARED_ROWS)).to(tl.int64)
        softmax.store_result(outputs.out, zeros, index, index < end, column, L)
        softmax.store_lse(outputs.lse, 0.0, index, index < end)


@triton.jit
def _run_prefix(
    table, place, item, operands, L: tl.constexpr, T: tl.constexpr, OVERLAP: tl.constexpr
):
    """A tile of the rows of several requests, over keys that they share."""
    cache, outputs, kv_head = operands[3], operands[5], operands[7]
    rows = _prefix_rows(table, item, kv_head, L, T)[0]
    tall: tl.constexpr = T.prefix
    first_pages = _pages_of(_table_row(operands, item), item[5], item[6], L, tall)
    await_inputs(OVERLAP)
    query = _load_query(operands, rows, L)
    unmasked = item[5], item[6]
    state = _attend_rows(operands, item, first_pages, query, rows, unmasked, L, tall)
    rows, index = _prefix_rows(table, read_row(place, AGAIN=True), kv_head, L, T)
    _store_part(state, cache, outputs, index, rows[3], kv_head, L)


@triton.jit
def _write_first(
    writes, cache, request, first_token, context, low, high, L: tl.constexpr, NEW: tl.constexpr
):
    new, slots, shares_pages, counts = writes
    kv_head = tl.program_id(0) % L.kv_heads
    shares = tl.load(shares_pages + request)
    fresh = tl.arange(0, NEW)
    wanted = (context + fresh >= low) & (context + fresh < high)
    store_rows(new, cache, slots, first_token + fresh, kv_head + 0 * fresh, wanted, L)
    if shares != 0:
        # It reads what another request writes. Storing the same values twice does no harm.
        tokens = tl.load(counts + 1)
        for start in range(0, tokens, SHARED_TOKENS):
            any_new = start + tl.arange(0, SHARED_TOKENS)
            store_rows(new, cache, slots, any_new, kv_head + 0 * any_new, any_new < tokens, L)
    tl.debug_barrier()


@triton.jit
def _prefix_rows(table, item, kv_head, L: tl.constexpr, T: tl.constexpr):
    """The rows of the requests that share a prefix, and where their partial results go."""
    first_member, members, _, _, first_row, _, _, part = item
    row = first_row + tl.arange(0, T.prefix.rows)
    member, row = row // T.slot_rows, row % T.slot_rows
    tile = table + (1 + first_member + tl.minimum(member, members - 1)) * FIELDS
    first_token, query_len, seq_len, _, first_slot, _, _, _ = read_row(tile)
    query_len = tl.where(member < members, query_len, 0)
    rows = softmax.locate_rows(first_token, query_len, seq_len, row, kv_head, L)
    return rows, softmax.partial_index(first_slot + part, kv_head, row, L, T)


@triton.jit
def _finish(state, item, cache, outputs, kv_head, L: tl.constexpr, T: tl.constexpr):
    """Store a whole tile's result, or a part's for `merge`."""
    first_token, query_len, seq_len, _, first_row, _, _, slot = read_row(item, AGAIN=True)
    row = tl.arange(0, T.rows)
    token, head, _position, is_row = softmax.locate_rows(
        first_token, query_len, seq_len, first_row + row, kv_head, L
    )
    if slot >= 0:
        places = softmax.partial_index(slot, kv_head, row, L, T)
        _store_part(state, cache, outputs, places, is_row, kv_head, L)
    else:
        weighted, top, total = state
        factor, log_total = softmax.normalise(top, total, outputs.sinks, head)
        result = weighted * (factor * head_scale(cache[3], kv_head))[:, None]
        index = softmax.output_index(token, head, L)
        softmax.store_result(outputs.out, result, index, is_row, tl.arange(0, L.value_block), L)
        softmax.store_lse(outputs.lse, log_total, index, is_row)


@triton.jit
def _store_part(state, cache, outputs, index, is_row, kv_head, L: tl.constexpr):
    weighted, top, total = state
    factor, log_total = softmax.normalise(top, total, None, None)
    result = weighted * (factor * head_scale(cache[3], kv_head))[:, None]
    softmax.store_result(outputs.partials, result, index, is_row, tl.arange(0, L.value_block), L)
    tl.store(outputs.log_totals + index, log_total, mask=is_row)


@triton.jit
def _load_query(operands, rows, L: tl.constexpr):
    query, token_stride, head_stride = operands[2]
    token, head, _, is_row = rows
    query += token * token_stride + head.to(tl.int64) * head_stride
    q = load_rows(query, is_row, L.dim, L.dim_block)
    return q, load_rows(query + L.dim, is_row, L.rest, L.rest_block) if L.rest else q


@triton.jit
def _attend_rows(operands, item, ids, query, rows, unmasked, L: tl.constexpr, T: tl.constexpr):
    """The weighted sum, top and total of a tile's rows over the item's keys.

    `ids` are the pages of the first block of those.
    """
    _, _, _, cache, _, outputs, scale, kv_head = operands
    pages, low, high = _table_row(operands, item), item[5], item[6]
    keys, values, key_scale, _ = cache
    q, q_rest = query
    scale = tl.full((T.rows,), scale, tl.float32) * head_scale(key_scale, kv_head)
    if L.limit > 0 and q.dtype == tl.bfloat16:
        # fp8 widens to float16 at a quarter of the cost. Queries are scaled to fit its range.
        largest = tl.maximum(tl.max(tl.abs(q), 1), tl.max(tl.abs(q_rest), 1)).to(tl.float32)
        largest = tl.maximum(largest, 1e-20)
        shrink, scale = (1 / largest)[:, None], scale * largest
        q, q_rest = (q * shrink).to(tl.float16), (q_rest * shrink).to(tl.float16)

    # Tall tiles have their operands read in place, so the widened rows go back to shared memory.
    pairs: tl.constexpr = L.has_pairs and not T.is_tall and q.dtype == tl.float16
    q, q_rest = cached.to_halves(q, pairs), (q_rest,)
    rests = keys + L.dim if operands[4] is None else operands[4]
    first_node = tl.where(item[1] <= T.tree, item[2] - item[1], _NO_TREE)
    tile = (q, q_rest, rows, first_node, outputs, scale, keys, rests, values, pages, kv_head)
    top = tl.full((T.rows,), softmax.NOTHING, tl.float32)
    # A short tile's keys are spread over the warps, which would have to meet for each block's sum.
    total = tl.full((T.rows,) if T.is_tall else (T.rows, T.keys), 0, tl.float32)
    state = (cached.to_halves(tl.full((T.rows, L.value_block), 0, tl.float32), pairs), top, total)
    if T.is_tall:
        # Blocks that every row sees skip the mask.
        if L.window:
            edge = low + tl.cdiv(tl.maximum(unmasked[0] - low, 0), T.keys) * T.keys
            edge = tl.minimum(edge, high)
            state = _accumulate(state, tile, ids, low, edge, L, T, True)
            low, ids = edge, _pages_of(pages, edge, high, L, T)
        edge = low + tl.maximum(unmasked[1] - low, 0) // T.keys * T.keys
        state = _accumulate(state, tile, ids, low, edge, L, T, False)
        low, ids = edge, _pages_of(pages, edge, high, L, T)
    weighted, top, total = _accumulate(state, tile, ids, low, high, L, T, True)
    return cached.to_whole(weighted), top, total if T.is_tall else tl.sum(total, 1)


@triton.jit
def _accumulate(
    state, tile, next_page, low, high, L: tl.constexpr, T: tl.constexpr, MASKED: tl.constexpr
):
    """Fold the keys from `low` to `high` into the softmax's state."""
    weighted, top, total = state
    q, q_rest, rows, first_node, outputs, scale, keys, rests, values, pages, kv_head = tile
    token, head, position, is_row = rows
    dtype: tl.constexpr = q[0].dtype
    pairs: tl.constexpr = len(q) == 2
    ahead = 0 if outputs.lookahead is None else tl.load(outputs.lookahead + token, is_row, 0)
    if outputs.positions is not None:  # in a tree, a token is stored ahead of its position
        ahead = position - tl.load(outputs.positions + token, is_row, 0)
        position -= ahead
    if outputs.slopes is not None:
        slope = tl.load(outputs.slopes + head) * softmax.LOG2_E
    in_block = tl.arange(0, T.keys)
    for start in range(low, high, T.keys):
        # Where blocks are whole pages, a row's place in its page never changes.
        offset = ((start if T.keys % L.page_size else low) + in_block).to(tl.uint32) % L.page_size
        # What lies past the end may not be finite.
        page, exists = next_page, in_block < high - start if MASKED else None
        # Fetched a step ahead by hand. Left to the compiler, it would take up a pipeline stage.
        next_page = _pages_of(pages, start + T.keys, high, L, T)

        key = cache_rows(keys, page, offset, kv_head, tl.constexpr(L.key_strides))
        k = cached.load_tile(key, exists, L.dim, L.dim_block, dtype, pairs)
        products = cached.times_keys(q, k)
        if L.rest:
            rest = cache_rows(rests, page, offset, kv_head, tl.constexpr(L.rest_strides))
            k_rest = cached.load_tile(rest, exists, L.rest, L.rest_block, dtype, False)
            products = cached.times_keys(q_rest, k_rest, products)
        scores, to_log2 = softmax.shape_scores(products, scale, position, L)
        if outputs.slopes is not None:
            distance = (position - start)[:, None] - in_block[None, :]
            scores -= (slope / to_log2)[:, None] * distance.to(tl.float32)
        if MASKED:
            scores = softmax.mask_scores(scores, position, start, in_block, high, L, ahead)
            if T.tree:
                node = start + in_block - first_node
                scores = softmax.mask_tree(scores, outputs.tree_mask, token, is_row, node, T.tree)
        weights, decay, top, total = softmax.weigh(scores, to_log2, top, total)

        if L.latent:
            v = k
        else:
            value = cache_rows(values, page, offset, kv_head, tl.constexpr(L.value_strides))
            v = cached.load_tile(value, exists, L.value_dim, L.value_block, dtype, pairs)
        weighted = cached.add_values(weighted, decay, weights.to(dtype), v)
    return weighted, top, total


@triton.jit
def _table_row(operands, item):
    return operands[0] + item[3].to(tl.int64) * operands[1]


@triton.jit
def _pages_of(pages, start, high, L: tl.constexpr, T: tl.constexpr):
    """The page of each key in the block at `start`."""
    positions = start + tl.arange(0, T.keys)
    return tl.load(pages + positions.to(tl.uint32) // L.page_size, mask=positions < high, other=0)
