"""Mamba-1 and Mamba-2.

`inputs` is x, dt, B and C, each with the distance between its rows. `limit` bounds the step.
"""

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs
from attnreg_backends.triton_state.requests import (
    CATCH_UP,
    LEAST_LOG_DECAY,
    clear_rows,
    count_items,
    held_row,
    input_row,
    load_floats,
    load_state,
    load_weight,
    read_long_request,
    read_update,
)

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def mamba_update(
    out,
    batch,
    schedule,
    memory,
    inputs,
    A,
    D,
    dt_bias,
    limit,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    PHASE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Token by token, on `BLOCK` rows of a state. They share a B and a C, but need not a head."""
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = L.heads * L.value_dim
    GROUP_ROWS: tl.constexpr = WIDTH // L.groups
    PARTS: tl.constexpr = (GROUP_ROWS + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = L.groups * PARTS
    HELD: tl.constexpr = WIDTH + L.heads + L.groups * L.key_dim
    for item in range(tl.program_id(0), count_items(schedule, BLOCKS, PHASE), tl.num_programs(0)):
        start, count, computed, slot, accepted, folded = read_update(
            batch, schedule, memory, item // BLOCKS, L, PHASE
        )
        group, column = item % BLOCKS // PARTS, tl.arange(0, L.key_block)
        first = group * GROUP_ROWS + item % PARTS * BLOCK
        row, key = first + tl.arange(0, BLOCK), group * L.key_dim + column
        is_row, is_column = row < (group + 1) * GROUP_ROWS, column < L.key_dim
        # Where the rows are all one head's, its step is worked out once.
        head = (first if L.value_dim % BLOCK == 0 else row) // L.value_dim
        is_head = head < L.heads
        if computed < 0:
            clear_rows(out + start * WIDTH + row, count, WIDTH, is_row)
        elif accepted + count > 0:
            element = row[:, None] * L.key_dim + column[None, :]
            place, inside = memory[0] + slot * memory[1] + element, is_row[:, None] & is_column
            state = load_state(place, inside, computed)
            rate = (
                load_floats(A + element, inside)
                if L.channel_decay
                else load_floats(A + head, is_head)
            )
            bias, skip = load_weight(dt_bias, head, is_head), load_weight(D, head, is_head)

            if L.drafts > 0:
                for draft in range(accepted):
                    if PHASE != CATCH_UP and draft == folded:
                        tl.store(place, state, mask=inside)
                    held = held_row(memory, slot, computed - accepted + draft, HELD, L)
                    x = load_floats(held + row, is_row)
                    dt = load_floats(held + WIDTH + head, is_head)
                    b = load_floats(held + WIDTH + L.heads + key, is_column)
                    state = _advance(state, x, _step(dt + bias, limit), b, rate)
            if PHASE != CATCH_UP:
                for offset in range(count if L.drafts > 0 else 1):
                    if L.drafts > 0 and accepted + offset == folded:
                        tl.store(place, state, mask=inside)
                    token = start + offset
                    x = load_floats(input_row(inputs, 0, token) + row, is_row)
                    dt = load_floats(input_row(inputs, 1, token) + head, is_head)
                    b = load_floats(input_row(inputs, 2, token) + key, is_column)
                    c = load_floats(input_row(inputs, 3, token) + key, is_column)
                    state = _advance(state, x, _step(dt + bias, limit), b, rate)
                    y = tl.sum(state * c[None, :], 1) + skip * x
                    tl.store(out + token * WIDTH + row, y, mask=is_row)
            if L.drafts == 0 or PHASE == CATCH_UP:
                tl.store(place, state, mask=inside)


@triton.jit
def _advance(state, x, step, b, rate):
    """`rate` is A: one for all rows, one for each, or one for each element."""
    decay = tl.exp((step[:, None] if len(rate.shape) == 2 else step) * rate)
    decay = decay[:, None] if len(rate.shape) == 1 else decay
    return state * decay + (step * x)[:, None] * b[None, :]


@triton.jit
def mamba2_scan(
    out,
    batch,
    schedule,
    memory,
    inputs,
    A,
    D,
    dt_bias,
    limit,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Chunk by chunk, on `BLOCK` values of one head. The state is transposed in registers."""
    await_inputs(OVERLAP)
    PARTS: tl.constexpr = (L.value_dim + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = L.heads * PARTS
    dtype: tl.constexpr = out.dtype.element_ty
    for item in range(tl.program_id(0), tl.load(schedule[0] + 1) * BLOCKS, tl.num_programs(0)):
        start, end, computed, slot, _ = read_long_request(batch, schedule, item // BLOCKS, L)
        head, value = item % BLOCKS // PARTS, item % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
        offset, key = tl.arange(0, L.chunk), tl.arange(0, L.key_block)
        is_value, is_key = value < L.value_dim, key < L.key_dim
        value += head * L.value_dim
        place = memory[0] + slot * memory[1] + value * L.key_dim + key[:, None]
        state = load_state(place, is_key[:, None] & is_value, computed)
        key += head // (L.heads // L.groups) * L.key_dim
        rate = tl.load(A + head).to(tl.float32)
        bias, skip = load_weight(dt_bias, head, True), load_weight(D, head, True)

        # The pipeline cannot fetch values as narrow as dt, so it is read a chunk ahead.
        dt = tl.load(input_row(inputs, 1, tl.minimum(start + offset, end - 1)) + head)
        for first in range(start, end, L.chunk):
            token = first + offset
            rows, is_live = token[:, None], (token < end)[:, None]
            step = tl.where(token < end, _step(dt.to(tl.float32) + bias, limit), 0.0)
            dt = tl.load(input_row(inputs, 1, tl.minimum(token + L.chunk, end - 1)) + head)
            x = tl.load(input_row(inputs, 0, rows) + value, is_live & is_value, 0.0)
            b = tl.load(input_row(inputs, 2, rows) + key[None, :], is_live & is_key[None, :], 0.0)
            c = tl.load(input_row(inputs, 3, rows) + key[None, :], is_live & is_key[None, :], 0.0)
            losses = tl.maximum(step * rate, LEAST_LOG_DECAY) * _LOG2_E
            logs, total = tl.cumsum(losses, 0), tl.sum(losses, 0)
            origins = logs - tl.log2(step)  # which folds each token's step into its decays

            scores = tl.dot(c, tl.trans(b), input_precision=L.precision)
            scores *= tl.exp2(logs[:, None] - origins[None, :])
            scores = tl.where(offset[:, None] >= offset[None, :], scores, 0.0)
            scores = tl.where(offset[:, None] == offset[None, :], scores + skip, scores)
            y = tl.dot(c, state.to(dtype), input_precision=L.precision) * tl.exp2(logs)[:, None]
            y = tl.dot(scores.to(dtype), x, y, input_precision=L.precision)
            target = out + rows.to(tl.int64) * (L.heads * L.value_dim) + value
            tl.store(target, y, mask=is_live & is_value)

            gain = (x * tl.exp2(total - origins)[:, None]).to(dtype)
            state = tl.dot(tl.trans(b), gain, state * tl.exp2(total), input_precision=L.precision)
        tl.store(place, state, mask=is_key[:, None] & is_value)


@triton.jit
def mamba1_scan(
    out,
    batch,
    schedule,
    memory,
    inputs,
    A,
    D,
    dt_bias,
    limit,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Each element has its own decay, so no product of tiles applies, and tokens go in turn.

    They are read and written in runs, so that memory is waited for once a run.
    """
    await_inputs(OVERLAP)
    RUN: tl.constexpr = 16
    BLOCKS: tl.constexpr = (L.heads + BLOCK - 1) // BLOCK
    for item in range(tl.program_id(0), tl.load(schedule[0] + 1) * BLOCKS, tl.num_programs(0)):
        start, end, computed, slot, _ = read_long_request(batch, schedule, item // BLOCKS, L)
        row, column = item % BLOCKS * BLOCK + tl.arange(0, BLOCK), tl.arange(0, L.key_block)
        is_row, is_column = row < L.heads, column < L.key_dim
        element, inside = row[:, None] * L.key_dim + column[None, :], is_row[:, None] & is_column
        state = load_state(memory[0] + slot * memory[1] + element, inside, computed)
        rate = load_floats(A + element, inside)
        bias, skip = load_weight(dt_bias, row, is_row), load_weight(D, row, is_row)
        for first in range(start, end, RUN):
            loaded, run = (), tl.zeros(state.shape, tl.float32)
            for offset in tl.static_range(RUN):
                token = tl.minimum(first + offset, end - 1)
                x = load_floats(input_row(inputs, 0, token) + row, is_row)
                dt = load_floats(input_row(inputs, 1, token) + row, is_row)
                b = load_floats(input_row(inputs, 2, token) + column, is_column)
                c = load_floats(input_row(inputs, 3, token) + column, is_column)
                loaded += ((x, dt, b, c),)
            for offset in tl.static_range(RUN):
                x, dt, b, c = loaded[offset]
                step = tl.where(first + offset < end, _step(dt + bias, limit), 0.0)
                state = _advance(state, x, step, b, rate)
                y = tl.sum(state * c[None, :], 1) + skip * x
                run = tl.where(column[None, :] == offset, y[:, None], run)
            target = out + (first + column[None, :]).to(tl.int64) * L.heads + row[:, None]
            tl.store(target, run, mask=is_row[:, None] & (column < tl.minimum(end - first, RUN)))
        tl.store(memory[0] + slot * memory[1] + element, state, mask=inside)


@triton.jit
def _step(dt, limit):
    """Softplus. This series for `log(1 + e)` is quicker than a logarithm, and exact for small e."""
    e = tl.exp(-tl.abs(dt))
    z = e / (2 + e)
    s = z * z
    rest = z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11))))))
    return tl.minimum(tl.maximum(tl.maximum(dt, 0.0) + rest, limit[0]), limit[1])
