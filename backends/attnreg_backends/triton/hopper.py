"""The attention kernel for Hopper's prefills and mixed steps, in Gluon.

One program stays on each multiprocessor and draws work items from a counter. Its warps have roles:
four copy queries, keys and values into shared memory, running ahead into the next item, while two
groups of four each multiply half of the tile's rows. A group overlaps one block's softmax with
the last block's product. Rows are copied one by one, so pages may have any size and strides.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnreg_backends.triton import softmax
from attnreg_backends.triton.schedule import FIELDS, read_row
from attnreg_backends.triton.write import cache_rows, head_scale

REGISTERS = 168
"""A thread's share at launch. The copying warps then give most of theirs to the others."""
_THREADS = gl.constexpr(128)
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Two float16s that were fp8, so that no bit is lost: shift them, and correct the exponents' bias.
# The conversion instructions would take as long as the softmax does.
_TO_BFLOAT16 = gl.constexpr("""{ .reg .b32 moved, bias;
    shr.u32 moved, $1, 3; and.b32 moved, moved, 0x0fff0fff;
    lop3.b32 moved, $1, 0x80008000, moved, 0xea;
    mov.b32 bias, 0x77807780; mul.bf16x2 $0, moved, bias; }""")
# Renamed in Triton 3.7.
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit(
    do_not_specialize=["table_stride", "follows_write"],
    do_not_specialize_on_alignment=["page_table"],
)
def attend_hopper(
    table,
    items,
    page_table,
    table_stride,
    queries,
    cache,
    rests,
    outputs,
    scale,
    follows_write,
    L: gl.constexpr,
    T: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """It takes the arguments of `attend`, for 16-bit queries and rows aligned to 16 bytes."""
    dtype: gl.constexpr = outputs.out.dtype.element_ty
    half: gl.constexpr = T.rows // 2
    q = _tiles(dtype, 2 * T.query_stages, half, L.dim_block)
    k = _tiles(dtype, T.stages, T.keys, L.dim_block)
    q_rest, k_rest = q, k
    if L.rest:
        q_rest = _tiles(dtype, 2 * T.query_stages, half, L.rest_block)
        k_rest = _tiles(dtype, T.stages, T.keys, L.rest_block)
    v = _tiles(dtype, T.stages, T.keys, L.value_block)
    drawn = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = (drawn, q, q_rest, k, k_rest, v)
    writers: gl.constexpr = 1 if L.limit > 0 else _THREADS
    q_ring, k_ring = _ring(T.query_stages, _THREADS), _ring(T.stages, writers)
    rings = (_ring(2, 1), q_ring, k_ring, _ring(T.stages, writers))

    # The KV write lets this kernel start only when all before it is done, and changes only the
    # cache. So the work list, the page table and the queries can be read while it runs.
    if follows_write == 0:
        gdc_wait()
    keys, values = cache[0], cache[1]
    sources = (queries, keys, keys + L.dim if rests is None else rests, values)
    scales = (scale, cache[2], cache[3])
    work = (items, gl.load(table) * L.kv_heads)
    gl.warp_specialize(
        [
            (_copy, (buffers, rings, work, table + 2, page_table, table_stride, sources, L, T)),
            (_multiply, (buffers, rings, work, outputs, scales, 0, L, T)),
            (_multiply, (buffers, rings, work, outputs, scales, 1, L, T)),
        ],
        [4, 4],
        [T.registers, T.registers],
    )


@gluon.jit
def _tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _ring(STAGES: gl.constexpr, WRITERS: gl.constexpr):
    """For each of a ring's buffers, a barrier for "full" and one for "both halves are done"."""
    return _barriers(STAGES, WRITERS), _barriers(STAGES, 2)


@gluon.jit
def _await_free(ring, use):
    stages: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(use % stages), (use // stages + 1) % 2)
    return use % stages


@gluon.jit
def _await_full(ring, use):
    stages: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(use % stages), use // stages % 2)
    return use % stages


@gluon.jit
def _mark_full(ring, stage, STORED: gl.constexpr):
    """After stores from registers, or else when each thread's copies have arrived."""
    if STORED:
        hopper.fence_async_shared()
        mbarrier.arrive(ring[0].index(stage))
    else:
        async_copy.mbarrier_arrive(ring[0].index(stage), increment_count=False)


@gluon.jit
def _release(ring, use):
    mbarrier.arrive(ring[1].index(use % ring[1].shape[0]))


@gluon.constexpr_function
def _copy_layout(width):
    """Each thread takes 16 bytes, and neighbours take up to 128 of one row."""
    across = min(8, width // 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _copy(
    buffers, rings, work, counter, page_table, stride, sources, L: gl.constexpr, T: gl.constexpr
):
    drawn, q, q_rest, k, k_rest, v = buffers
    drawn_ring, q_ring, k_ring, v_ring = rings
    queries, keys, rests, values = sources
    items, count = work
    narrowest: gl.constexpr = min(L.value_block, L.rest_block if L.rest else L.dim_block)
    layout: gl.constexpr = _copy_layout(narrowest)
    in_block = gl.arange(0, T.keys, gl.SliceLayout(1, layout))

    index, done, block = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    item = read_row(items + index // L.kv_heads * FIELDS)
    while index < count:
        _announce(drawn, drawn_ring, done, index)
        kv_head = index % L.kv_heads
        first_token, query_len, seq_len, request, first_row, low, high, _slot = item
        pages = page_table + request.to(gl.int64) * stride
        at = (low + in_block).to(gl.uint32)
        page = gl.load(pages + at // L.page_size, mask=at < high, other=0)

        q_stage = _await_free(q_ring, done)
        for half in gl.static_range(2):
            row = gl.arange(0, T.rows // 2, gl.SliceLayout(1, layout)) + half * (T.rows // 2)
            token, head, _position, is_row = softmax.locate_rows(
                first_token, query_len, seq_len, first_row + row, kv_head, L
            )
            query = queries[0] + token * queries[1] + head.to(gl.int64) * queries[2]
            _copy_rows(q.index(2 * q_stage + half), query, is_row, L.dim, layout)
            if L.rest:
                _copy_rows(q_rest.index(2 * q_stage + half), query + L.dim, is_row, L.rest, layout)
        _mark_full(q_ring, q_stage, False)

        gdc_wait()
        for start in range(low, gl.maximum(high, low + 1), T.keys):
            at = (start + in_block).to(gl.uint32)
            offset, exists = at % L.page_size, at < high
            key = cache_rows(keys, page, offset, kv_head, gl.constexpr(L.key_strides))
            value = cache_rows(values, page, offset, kv_head, gl.constexpr(L.value_strides))
            first = _fetch(key, exists, L.dim, L.dim_block, layout)
            stage = _await_free(k_ring, block)
            _deliver(k.index(stage), first, exists, L.dim, layout)
            if L.rest:
                rest = cache_rows(rests, page, offset, kv_head, gl.constexpr(L.rest_strides))
                second = _fetch(rest, exists, L.rest, L.rest_block, layout)
                _deliver(k_rest.index(stage), second, exists, L.rest, layout)
            _mark_full(k_ring, stage, L.limit > 0)

            fetched = _fetch(value, exists, L.value_dim, L.value_block, layout)
            if start + T.keys >= high:
                index = _draw(counter, count)
            page = gl.load(pages + (at + T.keys) // L.page_size, mask=at + T.keys < high, other=0)
            stage = _await_free(v_ring, block)
            _deliver(v.index(stage), fetched, exists, L.value_dim, layout)
            _mark_full(v_ring, stage, L.limit > 0)
            block += 1
        done, item = done + 1, read_row(items + gl.minimum(index, count - 1) // L.kv_heads * FIELDS)
    gdc_wait()  # a program that drew no item has not waited yet
    # Let in earlier, the next kernel's programs would crowd onto the few idle multiprocessors.
    gdc_launch_dependents()
    _announce(drawn, drawn_ring, done, index)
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
def _announce(drawn, ring, use, index):
    stage = _await_free(ring, use)
    drawn.index(stage).store(gl.full([1], 0, gl.int32, _SCALAR) + index)
    mbarrier.arrive(ring[0].index(stage))


@gluon.jit
def _next_item(drawn, ring, use):
    index = gl.max(drawn.index(_await_full(ring, use)).load(_SCALAR), 0)
    _release(ring, use)
    return index


@gluon.jit
def _fetch(rows, wanted, WIDTH: gl.constexpr, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    """fp8 rows are widened on the way, so they go through registers. Others stay where they are."""
    if rows.dtype.element_ty.is_fp8():
        column = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
        rows = gl.load(rows[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)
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
def _multiply(
    buffers, rings, work, outputs, scales, HALF: gl.constexpr, L: gl.constexpr, T: gl.constexpr
):
    drawn_ring, q_ring, k_ring, v_ring = rings
    items, count = work
    done, block = gl.to_tensor(0), gl.to_tensor(0)
    index = _next_item(buffers[0], drawn_ring, done)
    while index < count:
        item = items + index // L.kv_heads * FIELDS
        _token, query_len, _length, _request, first_row, low, high, _slot = read_row(item)
        blocks = gl.maximum(gl.cdiv(high - low, T.keys), 1)
        _await_full(q_ring, done)
        if HALF == 0 or first_row + T.rows // 2 < query_len * L.group:
            kv_head = index % L.kv_heads
            scale = scales[0] * head_scale(scales[1], kv_head)
            state = _attend(buffers, rings, done, block, item, scale, HALF, L, T)
            _finish(state, item, outputs, head_scale(scales[2], kv_head), kv_head, HALF, L, T)
        else:
            _release(q_ring, done)
            for idle in range(block, block + blocks):
                _await_full(k_ring, idle)
                _release(k_ring, idle)
                _await_full(v_ring, idle)
                _release(v_ring, idle)
        done, block = done + 1, block + blocks
        index = _next_item(buffers[0], drawn_ring, done)


@gluon.jit
def _attend(
    buffers, rings, done, block, item, scale, HALF: gl.constexpr, L: gl.constexpr, T: gl.constexpr
):
    """The weighted sum, top and total of one half of a tile's rows."""
    _drawn, q, q_rest, k, k_rest, v = buffers
    _drawn_ring, q_ring, k_ring, v_ring = rings
    half: gl.constexpr = T.rows // 2
    by_row: gl.constexpr = gl.SliceLayout(1, _product_layout(T.keys))
    summed: gl.constexpr = _product_layout(L.value_block)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, summed, 2)

    _token, query_len, seq_len, _request, first_row, low, high, _slot = read_row(item)
    context, first_row = seq_len - query_len, first_row + HALF * half
    position = context + (first_row + gl.arange(0, half, by_row)) // L.group
    first, last = context + first_row // L.group, context + (first_row + half - 1) // L.group
    view = (position, high, softmax.seen_by_all(first, last, high, L), scale)
    top = gl.full([half], softmax.NOTHING, gl.float32, by_row)
    total = gl.full([half], 0, gl.float32, by_row)
    own = done % T.query_stages * 2 + HALF
    operands = (q.index(own), q_rest.index(own), k, k_rest)

    products = _start_scores(operands, _await_full(k_ring, block), L, T)
    products = hopper.warpgroup_mma_wait(0, [products])
    _release(k_ring, block)
    weights, decay, top, total = _weigh(products, view, low, top, total, L, T)
    weighted = gl.full([half, L.value_block], 0, gl.float32, summed)
    _await_full(v_ring, block)
    for start in range(low + T.keys, high, T.keys):
        p = gl.convert_layout(weights.to(v.dtype), as_operand)
        weighted *= gl.convert_layout(decay, gl.SliceLayout(1, summed))[:, None]
        scoring = _start_scores(operands, _await_full(k_ring, block + 1), L, T)
        summing = hopper.warpgroup_mma(p, v.index(block % v.shape[0]), weighted, is_async=True)
        products = hopper.warpgroup_mma_wait(1, [scoring])
        _release(k_ring, block + 1)
        weights, decay, top, total = _weigh(products, view, start, top, total, L, T)
        # This wait is a loop, which keeps the assembler from moving the next above the softmax.
        _await_full(v_ring, block + 1)
        weighted, p = hopper.warpgroup_mma_wait(0, [summing, p])
        _release(v_ring, block)
        block += 1
    _release(q_ring, done)
    p = gl.convert_layout(weights.to(v.dtype), as_operand)
    weighted *= gl.convert_layout(decay, gl.SliceLayout(1, summed))[:, None]
    weighted = hopper.warpgroup_mma(p, v.index(block % v.shape[0]), weighted)
    _release(v_ring, block)
    return weighted, top, total


@gluon.jit
def _start_scores(operands, stage, L: gl.constexpr, T: gl.constexpr):
    q, q_rest, k, k_rest = operands
    unset = gl.full([T.rows // 2, T.keys], 0, gl.float32, _product_layout(T.keys))
    keys = k.index(stage).permute([1, 0])
    products = hopper.warpgroup_mma(q, keys, unset, use_acc=False, is_async=True)
    if L.rest:
        keys = k_rest.index(stage).permute([1, 0])
        products = hopper.warpgroup_mma(q_rest, keys, products, is_async=True)
    return products


@gluon.jit
def _weigh(products, view, start, top, total, L: gl.constexpr, T: gl.constexpr):
    position, high, unmasked, scale = view
    scores, to_log2 = softmax.shape_scores(products, gl.full_like(top, 1) * scale, position, L)
    if (start < unmasked[0]) | (start + T.keys > unmasked[1]):
        column = gl.arange(0, T.keys, gl.SliceLayout(0, _product_layout(T.keys)))
        scores = softmax.mask_scores(scores, position, start, column, high, L)
    return softmax.weigh(scores, to_log2, top, total)


@gluon.jit
def _finish(
    state, item, outputs, scale, kv_head, HALF: gl.constexpr, L: gl.constexpr, T: gl.constexpr
):
    """Store a whole tile's result, or a part's for `merge`."""
    half: gl.constexpr = T.rows // 2
    summed: gl.constexpr = _product_layout(L.value_block)
    by_row: gl.constexpr = gl.SliceLayout(1, summed)
    weighted = state[0]
    top, total = gl.convert_layout(state[1], by_row), gl.convert_layout(state[2], by_row)
    first_token, query_len, seq_len, _request, first_row, _low, _high, slot = read_row(item)
    row = HALF * half + gl.arange(0, half, by_row)
    token, head, _position, is_row = softmax.locate_rows(
        first_token, query_len, seq_len, first_row + row, kv_head, L
    )
    if slot >= 0:
        factor, log_total = softmax.normalise(top, total, None, None)
        place = softmax.partial_index(slot, kv_head, row, L, T)
        column = gl.arange(0, L.value_block, gl.SliceLayout(0, summed))
        softmax.store_result(
            outputs.partials, weighted * (factor * scale)[:, None], place, is_row, column, L
        )
        gl.store(outputs.log_totals + place, log_total, mask=is_row)
    else:
        factor, log_total = softmax.normalise(top, total, outputs.sinks, head)
        softmax.store_lse(outputs.lse, log_total, softmax.output_index(token, head, L), is_row)
        # In the products' layout, a thread's stores would be of 4 bytes.
        wide: gl.constexpr = _copy_layout(L.value_block)
        result = (weighted * (factor * scale)[:, None]).to(outputs.out.dtype.element_ty)
        rows = first_row + HALF * half + gl.arange(0, half, gl.SliceLayout(1, wide))
        located = softmax.locate_rows(first_token, query_len, seq_len, rows, kv_head, L)
        index = softmax.output_index(located[0], located[1], L)
        columns = gl.arange(0, L.value_block, gl.SliceLayout(0, wide))
        result = gl.convert_layout(result, wide)
        softmax.store_result(outputs.out, result, index, located[3], columns, L)
