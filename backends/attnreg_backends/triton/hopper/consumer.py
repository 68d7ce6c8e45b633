"""The warps that multiply. Each block's softmax overlaps the last block's product."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from attnreg_backends.triton import softmax
from attnreg_backends.triton.hopper.rings import await_full, copy_layout, next_item, release
from attnreg_backends.triton.schedule import FIELDS, read_row
from attnreg_backends.triton.write import head_scale

# A row keeps its top until a score exceeds it by so many powers of 2, so it is seldom rescaled.
_HEADROOM = gl.constexpr(8)


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def consume(
    buffers, rings, work, outputs, scales, HALF: gl.constexpr, L: gl.constexpr, T: gl.constexpr
):
    drawn_ring, q_ring, k_ring, v_ring = rings
    items, count = work
    done, block = gl.to_tensor(0), gl.to_tensor(0)
    index = next_item(buffers[0], drawn_ring, done)
    while index < count:
        item = items + index // L.kv_heads * FIELDS
        _token, query_len, _length, _request, first_row, low, high, _slot = read_row(item)
        blocks = gl.maximum(gl.cdiv(high - low, T.keys), 1)
        await_full(q_ring, done)
        if HALF == 0 or first_row + T.rows // 2 < query_len * L.group:
            kv_head = index % L.kv_heads
            scale = scales[0] * head_scale(scales[1], kv_head)
            state = _attend(buffers, rings, done, block, item, scale, HALF, L, T)
            _finish(state, item, outputs, head_scale(scales[2], kv_head), kv_head, HALF, L, T)
        else:
            release(q_ring, done)
            for idle in range(block, block + blocks):
                await_full(k_ring, idle)
                release(k_ring, idle)
                await_full(v_ring, idle)
                release(v_ring, idle)
        done, block = done + 1, block + blocks
        index = next_item(buffers[0], drawn_ring, done)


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

    products = _start_scores(operands, await_full(k_ring, block), L, T)
    products = hopper.warpgroup_mma_wait(0, [products])
    release(k_ring, block)
    weights, decay, top, total = _weigh(products, view, low, top, total, L, T)
    weighted = gl.full([half, L.value_block], 0, gl.float32, summed)
    await_full(v_ring, block)
    for start in range(low + T.keys, high, T.keys):
        p = gl.convert_layout(weights.to(v.dtype), as_operand)
        scoring = _start_scores(operands, await_full(k_ring, block + 1), L, T)
        summing = hopper.warpgroup_mma(p, v.index(block % v.shape[0]), weighted, is_async=True)
        products = hopper.warpgroup_mma_wait(1, [scoring])
        release(k_ring, block + 1)
        weights, decay, top, total = _weigh(products, view, start, top, total, L, T)
        # This wait is a loop, which keeps the assembler from moving the next above the softmax.
        await_full(v_ring, block + 1)
        weighted, p = hopper.warpgroup_mma_wait(0, [summing, p])
        release(v_ring, block)
        weighted = _rescale(weighted, gl.convert_layout(decay, gl.SliceLayout(1, summed)))
        block += 1
    release(q_ring, done)
    p = gl.convert_layout(weights.to(v.dtype), as_operand)
    weighted = hopper.warpgroup_mma(p, v.index(block % v.shape[0]), weighted)
    release(v_ring, block)
    return weighted, top, total


@gluon.constexpr_function
def _rescaling(count):
    """Assembly for a thread's `count` sums, which alternate in pairs between its two rows."""
    upper, lower = 2 * count, 2 * count + 2
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{ .reg .pred moved;
        setp.neu.f32 moved, ${upper}, 1.0; setp.neu.or.f32 moved, ${lower}, 1.0, moved;
        vote.sync.any.pred moved, moved, -1;
        @!moved bra.uni DONE; {products} DONE: }}"""


@gluon.constexpr_function
def _in_place(count):
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def _rescale(weighted, decay):
    """A warp in which no top has moved skips this. Gluon's own `if` is for all warps or none."""
    count: gl.constexpr = weighted.shape[1] // 2
    operands = [weighted, decay[:, None]]
    return gl.inline_asm_elementwise(
        _rescaling(count), _in_place(count), operands, gl.float32, True, count
    )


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
    return softmax.weigh(scores, to_log2, top, total, _HEADROOM)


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
        wide: gl.constexpr = copy_layout(L.value_block)
        result = (weighted * (factor * scale)[:, None]).to(outputs.out.dtype.element_ty)
        rows = first_row + HALF * half + gl.arange(0, half, gl.SliceLayout(1, wide))
        located = softmax.locate_rows(first_token, query_len, seq_len, rows, kv_head, L)
        index = softmax.output_index(located[0], located[1], L)
        columns = gl.arange(0, L.value_block, gl.SliceLayout(0, wide))
        result = gl.convert_layout(result, wide)
        softmax.store_result(outputs.out, result, index, located[3], columns, L)
