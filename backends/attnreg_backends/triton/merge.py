"""Joining the parts of the tiles that were split."""

from typing import Any

import triton
import triton.language as tl

from attnreg_backends.triton import softmax
from attnreg_backends.triton.launch import await_inputs, launch, start_next
from attnreg_backends.triton.layer import Layer
from attnreg_backends.triton.schedule import FIELDS, WorkList, read_row

_ROW_ELEMENTS, _STRIP_ELEMENTS = tl.constexpr(8192), tl.constexpr(4096)
_STRIP = tl.constexpr(4)  # a row for each warp
_COLUMNS = tl.constexpr(128)


def merge_parts(
    work: WorkList, tiles: int, outputs: Any, rows: int, layer: Layer, sm_count: int
) -> None:
    """At most `tiles` were split by the kernel that was launched last."""
    pieces = tiles * layer.kv_heads * rows * -(-layer.value_block // _COLUMNS.value)
    launch(merge, max(1, min(pieces, 3 * sm_count)), work.table, outputs, rows, layer, work.tiling)


@triton.jit(do_not_specialize=["rows"])
def merge(table, outputs, rows, L: tl.constexpr, T: tl.constexpr, OVERLAP: tl.constexpr):
    """A fixed grid walks the split tiles, of which only the first `rows` rows can be in use.

    The work list is older than the attention kernel, so it is read while that still runs.
    """
    # Many steps split nothing, so the next kernel starts at once, in the room that idle programs
    # leave. Started so early, tall tiles would crowd onto the few idle multiprocessors.
    if not T.is_tall:
        start_next(OVERLAP)
    tiles, most_parts = tl.load(table + 1), tl.load(table + 3)
    # Single rows suit tiles of many parts, and strips suit many tiles. Rounds of loads decide.
    narrow: tl.constexpr = min(L.value_block, _COLUMNS)
    deep: tl.constexpr = _ROW_ELEMENTS // narrow
    shallow: tl.constexpr = max(1, _STRIP_ELEMENTS // L.value_block // _STRIP)
    units, programs = tiles * L.kv_heads, tl.num_programs(0)
    by_row = tl.cdiv(units * rows * (L.value_block // narrow), programs) + tl.cdiv(most_parts, deep)
    by_strip = tl.cdiv(units * tl.cdiv(rows, _STRIP), programs) + tl.cdiv(most_parts, shallow)
    if by_row < by_strip:
        _merge_strips(table, outputs, tiles, rows, L, T, 1, narrow, deep, OVERLAP)
    else:
        _merge_strips(table, outputs, tiles, rows, L, T, _STRIP, L.value_block, shallow, OVERLAP)
    if tl.program_id(0) == 0:  # it may have had no strip
        await_inputs(OVERLAP)


@triton.jit
def _merge_strips(
    table,
    outputs,
    tiles,
    rows,
    L: tl.constexpr,
    T: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Each program takes `WIDTH` columns of `ROWS` rows, `PARTS` parts at a time."""
    strips = tl.cdiv(rows, ROWS)
    pieces: tl.constexpr = L.value_block // WIDTH
    for piece in range(tl.program_id(0), tiles * L.kv_heads * strips * pieces, tl.num_programs(0)):
        unit, column = piece // pieces, piece % pieces * WIDTH + tl.arange(0, WIDTH)
        tile = table + (1 + unit // (L.kv_heads * strips)) * FIELDS
        first_token, query_len, seq_len, first_row, first_slot, parts, _, _ = read_row(tile)
        kv_head, in_tile = unit // strips % L.kv_heads, unit % strips * ROWS + tl.arange(0, ROWS)
        token, head, _position, is_row = softmax.locate_rows(
            first_token, query_len, seq_len, first_row + in_tile, kv_head, L
        )
        # In a mixed step, most strips of a decode's tile are empty.
        parts = tl.where(first_row + unit % strips * ROWS < query_len * L.group, parts, 0)

        await_inputs(OVERLAP)
        top, total = tl.full((ROWS,), softmax.NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
        weighted = tl.full((ROWS, WIDTH), 0, tl.float32)
        for start in range(0, parts, PARTS):
            # Triton spreads the first axis over the warps. With the parts there, their sum would go
            # through shared memory, and take three times as long.
            part = start + tl.arange(0, PARTS)[None, :]
            place = softmax.partial_index(first_slot + part, kv_head, in_tile[:, None], L, T)
            wanted = (part < parts) & is_row[:, None]
            log_total = tl.load(outputs.log_totals + place, mask=wanted, other=softmax.NOTHING)
            mask = wanted[:, :, None] & (column < L.value_dim)
            results = outputs.partials + place[:, :, None] * L.value_dim + column
            result = tl.load(results, mask=mask, other=0.0)
            new_top = tl.maximum(top, tl.max(log_total, 1))
            weights, decay = tl.exp2(log_total - new_top[:, None]), tl.exp2(top - new_top)
            weighted = weighted * decay[:, None] + tl.sum(result * weights[:, :, None], 1)
            top, total = new_top, total * decay + tl.sum(weights, 1)

        factor, joined = softmax.normalise(top, total, outputs.sinks, head)
        index = softmax.output_index(token, head, L)
        softmax.store_result(outputs.out, weighted * factor[:, None], index, is_row, column, L)
        softmax.store_lse(outputs.lse, joined, index, is_row)
