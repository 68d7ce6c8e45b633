"""The causal convolution.

Only a request's first tokens see its state. `conv_update` takes those, and moves the state on.
`conv_chunks` takes the rest, in the schedule's chunks, each shifted past those first ones.
"""

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton_state.requests import (
    DECODE,
    clear_rows,
    count_accepted,
    count_items,
    held_row,
    load_floats,
    load_weight,
    read_request,
)


@triton.jit
def conv_update(
    out,
    batch,
    schedule,
    memory,
    x,
    weight,
    bias,
    SILU: tl.constexpr,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    PHASE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With a channel for each thread. It loads all that it can before it stores anything."""
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = L.conv_width
    BLOCKS: tl.constexpr = (L.channels + BLOCK - 1) // BLOCK
    FIRST: tl.constexpr = L.drafts + (1 if PHASE == DECODE else WIDTH)
    RUN: tl.constexpr = FIRST if FIRST < 8 else 8
    for item in range(tl.program_id(0), count_items(schedule, BLOCKS, PHASE), tl.num_programs(0)):
        start, count, computed, slot = read_request(batch, item // BLOCKS)
        channel = item % BLOCKS * BLOCK + tl.arange(0, BLOCK)
        target, exists = out + start.to(tl.int64) * L.channels + channel, channel < L.channels
        if computed < 0:
            clear_rows(target, count, L.channels, exists)
        else:
            accepted = count_accepted(memory, slot, computed, L)
            request = (start, count, computed, slot, accepted)
            taps, shift = _taps(weight, channel, L), load_weight(bias, channel, exists)
            oldest = count - tl.minimum(accepted + count, L.drafts) - WIDTH
            kept = _inputs_from(x, memory, request, oldest, WIDTH, channel, L)
            for first in range(0, FIRST, RUN):
                seen = _inputs_from(
                    x, memory, request, first + 1 - WIDTH, RUN + WIDTH - 1, channel, L
                )
                for offset in tl.static_range(RUN):
                    total = shift
                    for tap in tl.static_range(WIDTH):
                        total += seen[offset + tap] * taps[tap]
                    is_due = _only_if(first + offset < tl.minimum(count, FIRST), channel, L)
                    tl.store(target + (first + offset) * L.channels, _activate(total, SILU), is_due)

            column = tl.arange(0, L.conv_block)[None, :]
            window = tl.zeros_like(channel[:, None] + column).to(tl.float32)
            for tap in tl.static_range(WIDTH):
                window = tl.where(column == tap, kept[tap][:, None], window)
            tl.debug_barrier()  # another thread may still be reading what this one overwrites
            place = memory[0] + slot * memory[1] + channel[:, None] * WIDTH + column
            tl.store(place, window, mask=exists[:, None] & (column < WIDTH))


@triton.jit
def conv_chunks(
    out,
    schedule,
    x,
    weight,
    bias,
    SILU: tl.constexpr,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = L.conv_width
    BLOCKS: tl.constexpr = (L.channels + BLOCK - 1) // BLOCK
    for item in range(tl.program_id(0), tl.load(schedule[0] + 2) * BLOCKS, tl.num_programs(0)):
        chunk = schedule[2] + item // BLOCKS * 2
        channel = item % BLOCKS * BLOCK + tl.arange(0, BLOCK)
        taps, shift = _taps(weight, channel, L), load_weight(bias, channel, channel < L.channels)
        begin = tl.load(chunk) + L.drafts + WIDTH
        end = tl.minimum(begin + L.chunk, tl.load(chunk + 1))
        for first in range(begin, end, ROWS):
            token = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
            mask = (token < end) & (channel[None, :] < L.channels)
            total = tl.zeros(mask.shape, tl.float32) + shift
            for tap in tl.static_range(WIDTH):
                source = x[0] + (token + (tap + 1 - WIDTH)) * x[1] + channel[None, :]
                total += load_floats(source, mask) * taps[tap][None, :]
            tl.store(out + token * L.channels + channel[None, :], _activate(total, SILU), mask)


@triton.jit
def _inputs_from(x, memory, request, first, COUNT: tl.constexpr, channel, L: tl.constexpr):
    """A run of inputs, placed by their distance from the request's first new token.

    Each comes from the step, from the drafts or from the state.
    """
    start, count, computed, slot, accepted = request
    window = memory[0] + slot * memory[1] + (channel + 1) * L.conv_width + accepted
    inputs = ()
    for index in tl.static_range(COUNT):
        offset = first + index
        new = x[0] + (start + offset).to(tl.int64) * x[1] + channel
        found = load_floats(new, _only_if((offset < count) & (offset >= 0), channel, L))
        is_folded = (offset < -accepted) & (computed > 0)
        found += load_floats(window + offset, _only_if(is_folded, channel, L))
        if L.drafts > 0:
            held = held_row(memory, slot, computed + offset, L.channels, L) + channel
            found += load_floats(held, _only_if((offset >= -accepted) & (offset < 0), channel, L))
        inputs += (found,)
    return inputs


@triton.jit
def _only_if(condition, channel, L: tl.constexpr):
    return channel < tl.where(condition, L.channels, 0)


@triton.jit
def _taps(weight, channel, L: tl.constexpr):
    column = tl.arange(0, L.conv_block)[None, :]
    inside = (channel[:, None] < L.channels) & (column < L.conv_width)
    weights, taps = load_floats(weight + channel[:, None] * L.conv_width + column, inside), ()
    for tap in tl.static_range(tl.constexpr(L.conv_width)):
        taps += (tl.sum(tl.where(column == tap, weights, 0.0), 1),)
    return taps


@triton.jit
def _activate(total, SILU: tl.constexpr):
    return total * tl.sigmoid(total) if SILU else total
