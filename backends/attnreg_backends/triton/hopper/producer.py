"""The warps that draw work items and copy their queries, keys and values into shared memory.

Rows in the cache are copied one by one, so pages may have any size and strides. Where a block's
keys are also packed side by side, the TMA copies them, which makes a long prompt a tenth faster.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnreg_backends.triton import softmax
from attnreg_backends.triton.hopper.rings import (
    announce,
    await_free,
    copy_layout,
    expect_bytes,
    mark_full,
)
from attnreg_backends.triton.schedule import FIELDS, in_sections, read_row
from attnreg_backends.triton.write import cache_rows

# Two float16s that were fp8, so that no bit is lost: shift them, and correct the exponents' bias.
# The conversion instructions would take as long as the softmax does.
_TO_BFLOAT16 = gl.constexpr("""{ .reg .b32 moved, bias;
    shr.u32 moved, $1, 3; and.b32 moved, moved, 0x0fff0fff;
    lop3.b32 moved, $1, 0x80008000, moved, 0xea;
    mov.b32 bias, 0x77807780; mul.bf16x2 $0, moved, bias; }""")
# Both were renamed after Triton 3.6.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_STORED_ROWS = gl.constexpr(16)


@gluon.jit
def produce(
    buffers,
    rings,
    work,
    table,
    queries,
    paged,
    packed,
    IS_KEY_WHOLE: gl.constexpr,
    L: gl.constexpr,
    T: gl.constexpr,
):
    """`IS_KEY_WHOLE` says that a key's second piece follows its first in memory."""
    items, count = work
    rows, _blocks, slots, _stores = packed
    page_table, table_stride, keys, rests, values = paged
    narrowest: gl.constexpr = min(L.value_block, L.rest_block if L.rest else L.dim_block)
    layout: gl.constexpr = copy_layout(narrowest)
    sections = gl.load(table + 4)

    index = in_sections(gl.program_id(0), count, sections, L.kv_heads)
    done, block = gl.to_tensor(0), gl.to_tensor(0)
    item = read_row(items + index // L.kv_heads * FIELDS)
    while index < count:
        announce(buffers[0], rings[0], done, index)
        kv_head = index % L.kv_heads
        _token, query_len, seq_len, request, _row, low, high, _slot = item
        pages = page_table + request.to(gl.int64) * table_stride
        # An item that has no keys still has a block. Those from `edge` on are all packed.
        end = gl.maximum(high, low + 1)
        edge = end
        if rows is not None:
            first_packed = 0 if slots is None else seq_len - query_len
            edge = low + gl.cdiv(gl.maximum(first_packed - low, 0), T.keys) * T.keys
            edge = gl.minimum(edge, end)
        at = (low + gl.arange(0, T.keys, gl.SliceLayout(1, layout))).to(gl.uint32)
        page = gl.load(pages + at // L.page_size, mask=at < gl.minimum(edge, high), other=0)
        _copy_query(buffers, rings[1], done, queries, item, kv_head, layout, L, T)

        gdc_wait()
        ticket = count
        for start in range(low, edge, T.keys):
            at = (start + gl.arange(0, T.keys, gl.SliceLayout(1, layout))).to(gl.uint32)
            offset, exists = at % L.page_size, at < high
            key = cache_rows(keys, page, offset, kv_head, gl.constexpr(L.key_strides))
            rest = cache_rows(rests, page, offset, kv_head, gl.constexpr(L.rest_strides))
            value = cache_rows(values, page, offset, kv_head, gl.constexpr(L.value_strides))
            _copy_keys(buffers, rings[2], block, key, rest, exists, layout, L)
            fetched = _fetch(value, exists, L.value_dim, L.value_block, layout)
            if start + T.keys >= high:
                ticket = _draw(table + 2, count)
            page = gl.load(pages + (at + T.keys) // L.page_size, mask=at + T.keys < high, other=0)
            _copy_values(buffers, rings[3], block, fetched, exists, layout, L)
            block += 1
        if rows is not None:
            task = (item, kv_head, pages, edge, end, block, ticket)
            block, ticket = _copy_packed(
                buffers,
                rings,
                task,
                (table + 2, count),
                (keys, values),
                packed,
                layout,
                IS_KEY_WHOLE,
                L,
                T,
            )
        index = in_sections(ticket, count, sections, L.kv_heads)
        done, item = done + 1, read_row(items + gl.minimum(index, count - 1) // L.kv_heads * FIELDS)
    gdc_wait()  # a program that drew no item has not waited yet
    # Let in earlier, the next kernel's programs would crowd onto the few idle multiprocessors.
    gdc_launch_dependents()
    announce(buffers[0], rings[0], done, index)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _draw(counter, count):
    """The next item. Each item makes one draw, so the last draw can leave the counter at zero."""
    ticket = count
    if count > gl.num_programs(0):
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, mask=ticket == count - 1)
    return gl.num_programs(0) + ticket


@gluon.jit
def _copy_query(
    buffers,
    ring,
    use,
    queries,
    item,
    kv_head,
    LAYOUT: gl.constexpr,
    L: gl.constexpr,
    T: gl.constexpr,
):
    first_token, query_len, seq_len, _request, first_row, _low, _high, _slot = item
    q, q_rest, stage = buffers[1], buffers[2], await_free(ring, use)
    for half in gl.static_range(2):
        row = gl.arange(0, T.rows // 2, gl.SliceLayout(1, LAYOUT)) + half * (T.rows // 2)
        token, head, _position, is_row = softmax.locate_rows(
            first_token, query_len, seq_len, first_row + row, kv_head, L
        )
        query = _rows_of(queries, token, head)
        _copy_rows(q.index(2 * stage + half), query, is_row, L.dim, LAYOUT)
        if L.rest:
            _copy_rows(q_rest.index(2 * stage + half), query + L.dim, is_row, L.rest, LAYOUT)
    mark_full(ring, stage, False)


@gluon.jit
def _copy_packed(
    buffers,
    rings,
    task,
    counter,
    cache,
    packed,
    LAYOUT: gl.constexpr,
    IS_KEY_WHOLE: gl.constexpr,
    L: gl.constexpr,
    T: gl.constexpr,
):
    """An item's last blocks. While the rings are full, it stores its own tokens if it has to."""
    item, kv_head, pages, edge, end, block, ticket = task
    first_token, query_len, seq_len, _request, first_row, low, high, _slot = item
    rows, blocks, slots, stores = packed
    keys, rests, values = rows
    if slots is None:
        origin, limit = gl.load(pages), high
    else:
        origin, limit = first_token + query_len - seq_len, seq_len
    rest_column: gl.constexpr = L.dim if IS_KEY_WHOLE else 0
    stored = gl.where(stores != 0, gl.maximum(low, first_row // L.group), high)
    for start in range(edge, end, T.keys):
        # What follows a request's last key may not be finite, and only row copies can leave it out.
        is_whole, row = start + T.keys <= limit, origin + start
        in_block = gl.arange(0, T.keys, gl.SliceLayout(1, LAYOUT))
        if is_whole:
            stage = await_free(rings[2], block)
            width: gl.constexpr = L.dim_block + (L.rest_block if L.rest else 0)
            full = expect_bytes(rings[2], stage, 2 * T.keys * width)
            _copy_block(buffers[3].index(stage), blocks[0], (kv_head, row, 0), full)
            if L.rest:
                head = gl.where(rests[2] != 0, kv_head, 0)
                _copy_block(buffers[4].index(stage), blocks[1], (head, row, rest_column), full)
        else:
            key = _rows_of(keys, row + in_block, kv_head)
            rest = _rows_of(rests, row + in_block, kv_head) + rest_column
            _copy_keys(buffers, rings[2], block, key, rest, in_block < high - start, LAYOUT, L)
        if start + T.keys >= high:
            ticket = _draw(*counter)
        if is_whole:
            stage = await_free(rings[3], block)
            full = expect_bytes(rings[3], stage, 2 * T.keys * L.value_block)
            _copy_block(buffers[5].index(stage), blocks[2], (kv_head, row, 0), full)
        else:
            value = _rows_of(values, row + in_block, kv_head)
            _copy_values(buffers, rings[3], block, value, in_block < high - start, LAYOUT, L)
        block += 1
        if slots is not None:
            stop = high if start + T.keys >= high else gl.minimum(stored + _STORED_ROWS, high)
            for position in range(stored, stop, _STORED_ROWS):
                _store_rows(
                    rows, slots, cache, origin + position, high - position, kv_head, LAYOUT, L
                )
            stored = stop
    return block, ticket


@gluon.jit
def _store_rows(rows, slots, cache, first, count, kv_head, LAYOUT: gl.constexpr, L: gl.constexpr):
    """Write up to `_STORED_ROWS` of `count` new tokens' keys and values to the cache.

    `write.store_rows` cannot serve here, because in Gluon each range must name its layout.
    """
    row = gl.arange(0, _STORED_ROWS, gl.SliceLayout(1, LAYOUT))
    token, wanted = first + row, row < count
    slot = gl.load(slots + token, mask=wanted, other=0)
    page, offset = slot // L.page_size, slot % L.page_size
    key = _rows_of(rows[0], token, kv_head)
    # The loads go before the stores, which the compiler would not move them past.
    k = _load_rows(key, wanted, L.dim, L.dim_block, LAYOUT)
    if L.rest:
        k_rest = _load_rows(key + L.dim, wanted, L.rest, L.rest_block, LAYOUT)
    v = _load_rows(_rows_of(rows[2], token, kv_head), wanted, L.value_dim, L.value_block, LAYOUT)
    key = cache_rows(cache[0], page, offset, kv_head, gl.constexpr(L.key_strides))
    value = cache_rows(cache[1], page, offset, kv_head, gl.constexpr(L.value_strides))
    _put(key, k, wanted, L.dim, LAYOUT)
    if L.rest:
        _put(key + L.dim, k_rest, wanted, L.rest, LAYOUT)
    _put(value, v, wanted, L.value_dim, LAYOUT)


@gluon.jit
def _copy_keys(buffers, ring, use, key, rest, wanted, LAYOUT: gl.constexpr, L: gl.constexpr):
    first = _fetch(key, wanted, L.dim, L.dim_block, LAYOUT)
    stage = await_free(ring, use)
    _deliver(buffers[3].index(stage), first, wanted, L.dim, LAYOUT)
    if L.rest:
        second = _fetch(rest, wanted, L.rest, L.rest_block, LAYOUT)
        _deliver(buffers[4].index(stage), second, wanted, L.rest, LAYOUT)
    mark_full(ring, stage, L.limit > 0)


@gluon.jit
def _copy_values(buffers, ring, use, fetched, wanted, LAYOUT: gl.constexpr, L: gl.constexpr):
    stage = await_free(ring, use)
    _deliver(buffers[5].index(stage), fetched, wanted, L.value_dim, LAYOUT)
    mark_full(ring, stage, L.limit > 0)


@gluon.jit
def _copy_block(tile, descriptor, place, barrier):
    _tma_load(descriptor, place, barrier, tile.reshape([1, tile.shape[0], tile.shape[1]]))


@gluon.jit
def _rows_of(source, token, head):
    tensor, token_stride, head_stride = source
    return tensor + token.to(gl.int64) * token_stride + head.to(gl.int64) * head_stride


@gluon.jit
def _fetch(rows, wanted, WIDTH: gl.constexpr, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    """fp8 rows are widened on the way, so they go through registers. Others stay where they are."""
    if rows.dtype.element_ty.is_fp8():
        rows = _load_rows(rows, wanted, WIDTH, BLOCK, LAYOUT)
    return rows


@gluon.jit
def _deliver(tile, fetched, wanted, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    if fetched.dtype.is_ptr():
        _copy_rows(tile, fetched, wanted, WIDTH, LAYOUT)
    elif tile.dtype == gl.float16:
        tile.store(fetched.to(gl.float16))
    else:
        halves = fetched.to(gl.float16)
        tile.store(gl.inline_asm_elementwise(_TO_BFLOAT16, "=r,r", [halves], gl.bfloat16, True, 2))


@gluon.jit
def _copy_rows(tile, rows, wanted, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """What is not wanted, or lies past `WIDTH`, becomes zero."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    _async_load(tile, rows[:, None] + column, mask=wanted[:, None] & (column < WIDTH))


@gluon.jit
def _load_rows(rows, wanted, WIDTH: gl.constexpr, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(rows[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)


@gluon.jit
def _put(rows, tile, wanted, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(rows[:, None] + column, tile, mask=wanted[:, None] & (column < WIDTH))
