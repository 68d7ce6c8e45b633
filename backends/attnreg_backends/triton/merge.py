"""Joining the parts of the tiles that were split."""

import triton
import triton.language as tl

from attnreg_backends.triton.attend import NOTHING, store_output
from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton.schedule import FIELDS

_ELEMENTS = tl.constexpr(8192)
_STRIP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def merge(table, partials, out, rows, L: tl.constexpr, T: tl.constexpr, OVERLAP: tl.constexpr):
    """A fixed grid walks the split tiles, of which only the first `rows` rows can be in use."""
    await_inputs(OVERLAP)
    tiles = tl.load(table + 1)
    # Few tiles have many parts each, and many have few. Either way, aim at one round of loads.
    if tiles * L.kv_heads * rows <= tl.num_programs(0):
        _merge_strips(table, partials, out, tiles, rows, L, T, 1, _ELEMENTS // L.dim_block)
    else:
        _merge_strips(
            table,
            partials,
            out,
            tiles,
            rows,
            L,
            T,
            _STRIP,
            max(1, _ELEMENTS // L.dim_block // _STRIP // 2),
        )


@triton.jit
def _merge_strips(
    table,
    partials,
    out,
    tiles,
    rows,
    L: tl.constexpr,
    T: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Each program takes strips of `ROWS` rows, `PARTS` parts at a time."""
    strips = tl.cdiv(rows, ROWS)
    results, log_totals = partials
    column = tl.arange(0, L.dim_block)
    for unit in range(tl.program_id(0), tiles * L.kv_heads * strips, tl.num_programs(0)):
        tile = table + (1 + unit // (L.kv_heads * strips)) * FIELDS
        first_token, query_len, first_row = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        first_part, parts = tl.load(tile + 3), tl.load(tile + 4)
        kv_head, in_tile = unit // strips % L.kv_heads, unit % strips * ROWS + tl.arange(0, ROWS)
        row = first_row + in_tile
        is_row = row < query_len * L.group

        top, total = tl.full((ROWS,), NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
        weighted = tl.full((ROWS, L.dim_block), 0, tl.float32)
        for start in range(0, parts, PARTS):
            part = start + tl.arange(0, PARTS)[:, None]
            place = ((first_part + part) * L.kv_heads + kv_head) * T.rows + in_tile[None, :]
            wanted = (part < parts) & is_row[None, :]
            log_total = tl.load(log_totals + place, mask=wanted, other=NOTHING)
            mask = wanted[:, :, None] & (column < L.dim)
            result = tl.load(results + place[:, :, None] * L.dim + column, mask=mask, other=0.0)
            new_top = tl.maximum(top, tl.max(log_total, 0))
            weights, decay = tl.exp2(log_total - new_top[None, :]), tl.exp2(top - new_top)
            weighted = weighted * decay[:, None] + tl.sum(result * weights[:, :, None], 0)
            top, total = new_top, total * decay + tl.sum(weights, 0)

        store_output(out, weighted / total[:, None], first_token, row, is_row, kv_head, L)
