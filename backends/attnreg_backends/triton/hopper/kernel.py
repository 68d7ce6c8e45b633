"""Launching the kernel, and giving its warps their roles."""

import functools
from typing import Any

import torch
import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from attnreg_backends.triton.hopper.consumer import consume
from attnreg_backends.triton.hopper.producer import produce
from attnreg_backends.triton.hopper.rings import THREADS, new_ring, new_tiles
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.layer import Layer
from attnreg_backends.triton.tiling import Tiling
from attnreg_backends.triton.write import Packed

# A thread's share at launch. The producer then gives most of its own to the consumers.
_REGISTERS = 168


def run_hopper(
    programs: int, arguments: tuple[Any, ...], packed: Packed | None, layer: Layer, tiling: Tiling
) -> None:
    """`arguments` are those that `attend` starts with, and then `follows_write`."""
    more: tuple[Any, ...] = (None, None, None, None, None, 0)
    if packed:
        keys, values, rests, slots, stores = packed
        rests = keys if rests is None else rests
        more = (
            tuple((each, *each.stride()[:2]) for each in (keys, rests, values)),
            _descriptor(keys, tiling.keys, layer.dim_block),
            _descriptor(rests, tiling.keys, layer.rest_block) if layer.rest else None,
            _descriptor(values, tiling.keys, layer.value_block),
            slots,
            int(stores),
        )
    options: dict[str, Any] = {"num_warps": 4, "maxnreg": _REGISTERS}
    launch(attend_hopper, programs, *arguments, *more, layer, tiling, **options)


def _descriptor(rows: torch.Tensor, keys: int, width: int) -> TensorDescriptor:
    """The TMA's view of `[tokens, heads, dim]`. Heads that are one and the same count once."""
    (tokens, heads, dim), (token_stride, head_stride, _) = rows.shape, rows.stride()
    shape = [heads if head_stride else 1, tokens, dim]
    strides = [head_stride or token_stride, token_stride, 1]
    return TensorDescriptor(rows, shape, strides, [1, keys, width], _block_layout(keys, width))


@functools.cache
def _block_layout(keys: int, width: int) -> Any:
    return gl.NVMMASharedLayout.get_default_for([1, keys, width], gl.float16)


@gluon.jit(
    do_not_specialize=["table_stride", "follows_write", "stores"],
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
    rows,
    key_blocks,
    rest_blocks,
    value_blocks,
    slots,
    stores,
    L: gl.constexpr,
    T: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """For 16-bit queries and rows aligned to 16 bytes. Triton takes no descriptor in a tuple."""
    dtype: gl.constexpr = outputs.out.dtype.element_ty
    half: gl.constexpr = T.rows // 2
    q = new_tiles(dtype, 2 * T.query_stages, half, L.dim_block)
    k = new_tiles(dtype, T.stages, T.keys, L.dim_block)
    q_rest, k_rest = q, k
    if L.rest:
        q_rest = new_tiles(dtype, 2 * T.query_stages, half, L.rest_block)
        k_rest = new_tiles(dtype, T.stages, T.keys, L.rest_block)
    v = new_tiles(dtype, T.stages, T.keys, L.value_block)
    drawn = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = (drawn, q, q_rest, k, k_rest, v)
    writers: gl.constexpr = 1 if L.limit > 0 else THREADS
    q_ring, k_ring = new_ring(T.query_stages, THREADS), new_ring(T.stages, writers)
    rings = (new_ring(2, 1), q_ring, k_ring, new_ring(T.stages, writers))

    # The KV write lets this kernel start only when all before it is done, and changes only the
    # cache. So the work list, the page table and the queries can be read while it runs.
    if follows_write == 0:
        gdc_wait()
    keys, values = cache[0], cache[1]
    paged = (page_table, table_stride, keys, keys + L.dim if rests is None else rests, values)
    packed = (rows, (key_blocks, rest_blocks, value_blocks), slots, stores)
    scales = (scale, cache[2], cache[3])
    work = (items, gl.load(table) * L.kv_heads)
    gl.warp_specialize(
        [
            (produce, (buffers, rings, work, table, queries, paged, packed, rests is None, L, T)),
            (consume, (buffers, rings, work, outputs, scales, 0, L, T)),
            (consume, (buffers, rings, work, outputs, scales, 1, L, T)),
        ],
        [4, 4],
        [T.registers, T.registers],
    )
