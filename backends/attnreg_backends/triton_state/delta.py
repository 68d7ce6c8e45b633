"""The gated delta rule.

`inputs` is the query, key, value, decay and beta, each with the distance between its rows.

Within a chunk, what token i writes to the state is `u_i = beta_i (v_i - k_i S_i)`, where `S_i`
depends on what the earlier ones wrote. `delta_prepare` solves that triangular system for all chunks
at once, leaving `u = u0 - w S` with `S` the state before the chunk. `delta_scan` then needs only
four products of tiles for each chunk in turn.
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
    read_long_request,
    read_update,
)


@triton.jit
def delta_update(
    out,
    batch,
    schedule,
    memory,
    inputs,
    scale,
    NORMALIZE: tl.constexpr,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    PHASE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Token by token, on `BLOCK` values of one head."""
    await_inputs(OVERLAP)
    KEYS: tl.constexpr = L.groups * L.key_dim
    WIDTH: tl.constexpr = L.heads * L.value_dim
    DECAYS: tl.constexpr = L.heads * (L.key_dim if L.channel_decay else 1)
    HELD: tl.constexpr = KEYS + WIDTH + DECAYS + L.heads
    PARTS: tl.constexpr = (L.value_dim + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = L.heads * PARTS
    for item in range(tl.program_id(0), count_items(schedule, BLOCKS, PHASE), tl.num_programs(0)):
        start, count, computed, slot, accepted, folded = read_update(
            batch, schedule, memory, item // BLOCKS, L, PHASE
        )
        head, column = item % BLOCKS // PARTS, item % PARTS * BLOCK + tl.arange(0, BLOCK)
        row = tl.arange(0, L.key_block)
        is_row, is_column = row < L.key_dim, column < L.value_dim
        key, value = head // (L.heads // L.groups) * L.key_dim + row, head * L.value_dim + column
        if computed < 0:
            clear_rows(out + start * WIDTH + value, count, WIDTH, is_column)
        elif accepted + count > 0:
            element = (head * L.key_dim + row[:, None]) * L.value_dim + column[None, :]
            place, inside = memory[0] + slot * memory[1] + element, is_row[:, None] & is_column
            state = load_state(place, inside, computed)
            if L.drafts > 0:
                for draft in range(accepted):
                    if PHASE != CATCH_UP and draft == folded:
                        tl.store(place, state, mask=inside)
                    held = held_row(memory, slot, computed - accepted + draft, HELD, L)
                    v = load_floats(held + KEYS + value, is_column)
                    gates = _gates(held + KEYS + WIDTH, held + KEYS + WIDTH + DECAYS, head, L)
                    state = _write(state, load_floats(held + key, is_row), v, gates, NORMALIZE)
            if PHASE != CATCH_UP:
                for offset in range(count if L.drafts > 0 else 1):
                    if L.drafts > 0 and accepted + offset == folded:
                        tl.store(place, state, mask=inside)
                    token = start + offset
                    v = load_floats(input_row(inputs, 2, token) + value, is_column)
                    gates = _gates(
                        input_row(inputs, 3, token), input_row(inputs, 4, token), head, L
                    )
                    q = load_floats(input_row(inputs, 0, token) + key, is_row)
                    k = load_floats(input_row(inputs, 1, token) + key, is_row)
                    state = _write(state, k, v, gates, NORMALIZE)
                    y = tl.sum(state * q[:, None], 0) * _inverse_norm(q, NORMALIZE)
                    tl.store(out + token * WIDTH + value, y * scale, mask=is_column)
            if L.drafts == 0 or PHASE == CATCH_UP:
                tl.store(place, state, mask=inside)


@triton.jit
def _gates(decays, betas, head, L: tl.constexpr):
    """One head's decay and beta, from pointers to a token's."""
    beta = tl.load(betas + head).to(tl.float32)
    if L.channel_decay:
        row = tl.arange(0, L.key_block)
        decay = tl.exp(load_floats(decays + head * L.key_dim + row, row < L.key_dim))[:, None]
    else:
        decay = tl.exp(tl.load(decays + head).to(tl.float32))
    return decay, beta


@triton.jit
def _write(state, k, v, gates, NORMALIZE: tl.constexpr):
    """The state after one token."""
    decay, beta = gates
    state, key = state * decay, (k * _inverse_norm(k, NORMALIZE))[:, None]
    return state + key * (beta * (v - tl.sum(state * key, 0)))[None, :]


@triton.jit
def _inverse_norm(x, NORMALIZE: tl.constexpr):
    squares = tl.sum(x.to(tl.float32) * x.to(tl.float32), len(x.shape) - 1)
    return tl.rsqrt(squares + 1e-6) if NORMALIZE else tl.full(squares.shape, 1.0, tl.float32)


@triton.jit
def delta_prepare(
    out,
    schedule,
    prepared,
    chunk_decays,
    inputs,
    scale,
    NORMALIZE: tl.constexpr,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    LEVELS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """For one chunk and head, put `u0` in `out`, and the rest in a row of `prepared` a token.

    That row is `w`, the query decayed since the chunk's start, the key decayed until its end, and
    the token's scores for what the chunk's tokens write.
    """
    await_inputs(OVERLAP)
    dtype: tl.constexpr = out.dtype.element_ty
    items = tl.load(schedule[0] + 2) * L.heads
    # Masks that were hoisted out of this loop would stay in registers, and push the tiles out.
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        chunk, head = schedule[2] + item // L.heads * 2, item % L.heads
        offset, channel = tl.arange(0, L.chunk), tl.arange(0, L.key_block)[None, :]
        later, earlier = offset[:, None], offset[None, :]
        token, end = tl.load(chunk) + offset, tl.load(chunk + 1) - L.drafts
        rows, is_live = token[:, None], (token < end)[:, None]
        key = head // (L.heads // L.groups) * L.key_dim + channel
        is_key = is_live & (channel < L.key_dim)
        q = tl.load(input_row(inputs, 0, rows) + key, is_key, 0.0)
        k = tl.load(input_row(inputs, 1, rows) + key, is_key, 0.0)
        beta = load_floats(input_row(inputs, 4, token) + head, token < end)
        q_norm, k_norm = _inverse_norm(q, NORMALIZE) * scale, _inverse_norm(k, NORMALIZE)
        target = prepared + (rows.to(tl.int64) * L.heads + head) * L.prepared_width

        if L.channel_decay:
            losses = load_floats(input_row(inputs, 3, rows) + head * L.key_dim + channel, is_key)
            losses = tl.maximum(losses, LEAST_LOG_DECAY)
            total = tl.sum(losses, 0, keep_dims=True)
            scores, inverse = _solve_by_channel(q, k, losses, beta * k_norm, k_norm, L, LEVELS)
            scores *= q_norm[:, None] * k_norm[None, :]
            tl.store(target + 3 * L.key_block + earlier, scores, mask=is_live)
            until = _decay_over(later < earlier, losses, L) * k_norm[:, None]
            tl.store(target + 2 * L.key_block + channel, k * until, mask=is_live)
            since = _decay_over(later >= earlier, losses, L)
            tl.store(target + L.key_block + channel, q * since * q_norm[:, None], mask=is_live)
            solve, k = inverse * beta[None, :], (k * since).to(dtype)
            solve_keys = solve * k_norm[None, :]
        else:
            losses = load_floats(input_row(inputs, 3, token) + head, token < end)
            losses = tl.maximum(losses, LEAST_LOG_DECAY)
            logs, total = tl.cumsum(losses, 0), tl.sum(losses, 0)
            until, since = tl.exp(total - logs) * k_norm, tl.exp(logs)
            tl.store(target + 2 * L.key_block + channel, k * until[:, None], mask=is_live)
            tl.store(target + L.key_block + channel, q * (since * q_norm)[:, None], mask=is_live)
            between = tl.where(later >= earlier, tl.exp(logs[:, None] - logs[None, :]), 0.0)
            between *= k_norm[None, :]
            scores = tl.dot(q, tl.trans(k), input_precision=L.precision) * between * q_norm[:, None]
            tl.store(target + 3 * L.key_block + earlier, scores, mask=is_live)
            overlaps = tl.dot(k, tl.trans(k), input_precision=L.precision) * between
            solve = _solve(overlaps * (beta * k_norm)[:, None], L, LEVELS) * beta[None, :]
            solve_keys = solve * (since * k_norm)[None, :]

        tl.store(chunk_decays + item * L.key_block + channel, tl.exp(total))
        w = tl.dot(solve_keys.to(dtype), k, input_precision=L.precision)
        tl.store(target + channel, w, mask=is_live)
        for first in tl.static_range(0, tl.constexpr(L.value_dim), BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            value, is_value = head * L.value_dim + column, is_live & (column < L.value_dim)
            v = tl.load(input_row(inputs, 2, rows) + value, is_value, 0.0)
            u = tl.dot(solve.to(dtype), v, input_precision=L.precision)
            tl.store(out + rows.to(tl.int64) * (L.heads * L.value_dim) + value, u, mask=is_value)


@triton.jit
def _solve(overlaps, L: tl.constexpr, LEVELS: tl.constexpr):
    """The inverse of the identity plus the part of `overlaps` below its diagonal."""
    inverse = _identity(L) - tl.where(_straddles(0, L), overlaps, 0.0)
    for level in range(1, LEVELS):
        inverse = _join(inverse, overlaps, level, L)
    return inverse


@triton.jit
def _solve_by_channel(q, k, losses, by_row, by_column, L: tl.constexpr, LEVELS: tl.constexpr):
    """The scores and that inverse, where the decay between two tokens is inside their product.

    It is split at the middle of the run that the two straddle, so that neither factor exceeds 1.
    The keys' products are scaled `by_row` and `by_column` afterwards, which spares a rounding.
    """
    later, earlier = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.chunk)[None, :]
    inverse = _identity(L)
    scores = inverse * tl.sum(q.to(tl.float32) * k.to(tl.float32), 1, keep_dims=True)
    for level in tl.range(LEVELS, disable_licm=True):
        towards_middle = (earlier <= later) == ((later >> level) % 2 == 1)
        decays = _decay_over(towards_middle & (later >> level == earlier >> level), losses, L)
        keys = (k * decays).to(k.dtype)
        products = tl.dot((q * decays).to(k.dtype), tl.trans(keys), input_precision=L.precision)
        scores = tl.where(_straddles(level, L), products, scores)
        overlaps = tl.dot(keys, tl.trans(keys), input_precision=L.precision)
        inverse = _join(inverse, overlaps * by_row[:, None] * by_column[None, :], level, L)
    return scores, inverse


@triton.jit
def _join(inverse, overlaps, level, L: tl.constexpr):
    """From the inverses of the diagonal blocks of side `2 ** level`, those of twice the side."""
    corners = tl.where(_straddles(level, L), overlaps, 0.0)
    corners = tl.dot(corners, inverse, input_precision=L.precision)
    return inverse - tl.dot(inverse, corners, input_precision=L.precision)


@triton.jit
def _straddles(level, L: tl.constexpr):
    """The pairs of tokens in the later and the earlier half of one run of `2 ** (level + 1)`."""
    later, earlier = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.chunk)[None, :]
    return ((later ^ earlier) >> level == 1) & (later > earlier)


@triton.jit
def _identity(L: tl.constexpr):
    return (tl.arange(0, L.chunk)[:, None] == tl.arange(0, L.chunk)[None, :]).to(tl.float32)


@triton.jit
def _decay_over(tokens, losses, L: tl.constexpr):
    """For each row of `tokens`, each channel's decay over the tokens that it marks."""
    return tl.exp(tl.dot(tokens.to(tl.float32), losses, input_precision=L.precision))


@triton.jit
def delta_scan(
    out,
    batch,
    schedule,
    memory,
    prepared,
    chunk_decays,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Chunk by chunk, on `BLOCK` values of one head."""
    await_inputs(OVERLAP)
    PARTS: tl.constexpr = (L.value_dim + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = L.heads * PARTS
    dtype: tl.constexpr = out.dtype.element_ty
    for item in range(tl.program_id(0), tl.load(schedule[0] + 1) * BLOCKS, tl.num_programs(0)):
        start, end, computed, slot, chunk = read_long_request(batch, schedule, item // BLOCKS, L)
        head, column = item % BLOCKS // PARTS, item % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
        offset, key = tl.arange(0, L.chunk), tl.arange(0, L.key_block)
        inside = (key[:, None] < L.key_dim) & (column < L.value_dim)
        place = memory[0] + slot * memory[1] + (head * L.key_dim + key[:, None]) * L.value_dim
        state = load_state(place + column, inside, computed)
        for index in tl.range(tl.cdiv(end - start, L.chunk), num_stages=STAGES):
            rows = (start + index * L.chunk + offset[:, None]).to(tl.int64)
            is_live = rows < end
            source = prepared + (rows * L.heads + head) * L.prepared_width
            w = tl.load(source + key[None, :], is_live, 0.0)
            q = tl.load(source + L.key_block + key[None, :], is_live, 0.0)
            k = tl.load(source + 2 * L.key_block + key[None, :], is_live, 0.0)
            scores = tl.load(source + 3 * L.key_block + offset[None, :], is_live, 0.0)
            decays = tl.load(chunk_decays + ((chunk + index) * L.heads + head) * L.key_block + key)
            target = out + (rows * L.heads + head) * L.value_dim + column
            u = load_floats(target, is_live & (column < L.value_dim))

            rounded = state.to(dtype)
            written = (u - tl.dot(w, rounded, input_precision=L.precision)).to(dtype)
            y = tl.dot(q, rounded, input_precision=L.precision)
            y = tl.dot(scores, written, y, input_precision=L.precision)
            state *= decays[:, None]
            state = tl.dot(tl.trans(k), written, state, input_precision=L.precision)
            tl.store(target, y, mask=is_live & (column < L.value_dim))
        tl.store(place + column, state, mask=inside)
