"""Joining the parts of the tiles that were split."""

import triton
import triton.language as tl

from attnreg_backends.triton.attend import NOTHING
from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton.schedule import FIELDS


@triton.jit(do_not_specialize=["strips"])
def merge(
    table,
    partials,
    out,
    strips,
    L: tl.constexpr,
    T: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A fixed grid walks the split tiles, in `strips` of `ROWS` rows, `PARTS` parts at a time."""
    await_inputs(OVERLAP)
    results, log_totals = partials
    column = tl.arange(0, L.dim_block)
    for unit in range(
        tl.program_id(0), tl.load(table + 1) * L.kv_heads * strips, tl.num_programs(0)
    ):
        tile = table + (1 + unit // (L.kv_heads * strips)) * FIELDS
        first_token, query_len, first_row = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        first_part, parts = tl.load(tile + 3), tl.load(tile + 4)
        kv_head, in_tile = unit // strips % L.kv_heads, unit % strips * ROWS + tl.arange(0, ROWS)
        row = first_row + in_tile
        is_row = row < query_len * L.group

        top, total = tl.full((ROWS,), NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
        weighted = tl.zeros((ROWS, L.dim_block), tl.float32)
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

        token, head = (first_token + row // L.group).to(tl.int64), kv_head * L.group + row % L.group
        target = out + (token * (L.kv_heads * L.group) + head) * L.dim
        merged = (weighted / total[:, None]).to(out.dtype.element_ty)
        tl.store(target[:, None] + column, merged, mask=is_row[:, None] & (column < L.dim))
