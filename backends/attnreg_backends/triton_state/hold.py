"""Keeping the inputs of the tokens that may yet be rejected."""

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton_state.requests import (
    count_accepted,
    count_items,
    held_row,
    load_floats,
    read_request,
)


@triton.jit
def hold(
    out,
    batch,
    schedule,
    memory,
    inputs,
    L: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PHASE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A call's last launch, since the others read what it overwrites.

    Each of `inputs` is a tensor, the distance between its rows, and their width.
    """
    await_inputs(OVERLAP)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for item in range(tl.program_id(0), count_items(schedule, BLOCKS, PHASE), tl.num_programs(0)):
        start, count, computed, slot = read_request(batch, item // BLOCKS)
        if computed >= 0:
            column = (item % BLOCKS * BLOCK + tl.arange(0, BLOCK))[None, :]
            for first in range(tl.maximum(count - L.drafts, 0), count, ROWS):
                offset = first + tl.arange(0, ROWS)[:, None]
                token, own = (start + offset).to(tl.int64), column
                rows = tl.zeros((ROWS, BLOCK), tl.float32)
                for index in tl.static_range(len(inputs)):
                    tensor, stride, width = inputs[index]
                    is_own = (offset < count) & (own >= 0) & (own < width)
                    rows += load_floats(tensor + token * stride + own, is_own)
                    own -= width
                place = held_row(memory, slot, computed + offset, WIDTH, L) + column
                tl.store(place, rows, mask=(offset < count) & (column < WIDTH))
            if item % BLOCKS == 0:
                held = tl.minimum(count_accepted(memory, slot, computed, L) + count, L.drafts)
                tl.store(memory[4] + slot * memory[5], computed + count)
                tl.store(memory[4] + slot * memory[5] + 1, held)
