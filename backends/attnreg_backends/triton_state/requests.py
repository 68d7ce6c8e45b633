"""Which tokens of which request a program takes.

Kernels share three arguments. `batch` is the step's query starts, lengths and slots. `schedule` is
its counts, long requests and chunks. `memory` is a call's state, drafts and lengths, each followed
by the distance between its slots.
"""

import triton
import triton.language as tl

from attnreg_backends.triton.launch import await_inputs

# What an `update` kernel is to do: a decode, the short requests and the long ones' last tokens in a
# mixed step, or the accepted drafts that come before a long request's chunks.
DECODE, MIXED, CATCH_UP = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# A larger loss is as good as total, and would cost the other tokens' decays their precision.
LEAST_LOG_DECAY = tl.constexpr(-60.0)


@triton.jit(do_not_specialize=["rows"])
def build_schedule(
    step_counts, batch, schedule, rows, L: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """List each long request with its first chunk, and each chunk with its request's end."""
    await_inputs(OVERLAP)
    counts, long_requests, chunks = schedule
    real = tl.load(step_counts)
    listed_long, listed_chunks = real * 0, real * 0
    for first in range(0, real, BLOCK):
        request = first + tl.arange(0, BLOCK)
        start = tl.load(batch[0] + request, mask=request < real, other=0)
        end = tl.load(batch[0] + request + 1, mask=request < real, other=0)
        is_long = end - start > L.drafts + 1
        own = tl.where(is_long, (end - start - L.drafts + L.chunk - 1) // L.chunk, 0)
        place = listed_long + tl.cumsum(is_long.to(tl.int32), 0) - 1
        first_chunk = listed_chunks + tl.cumsum(own, 0) - own
        tl.store(long_requests + 2 * place, request, mask=is_long)
        tl.store(long_requests + 2 * place + 1, first_chunk, mask=is_long)
        for chunk in range(tl.max(own, 0)):
            entry = chunks + 2 * (first_chunk + chunk)
            tl.store(entry, start + chunk * L.chunk, mask=chunk < own)
            tl.store(entry + 1, end, mask=chunk < own)
        listed_long += tl.sum(is_long.to(tl.int32), 0)
        listed_chunks += tl.sum(own, 0)
    # The first padding request owns all spare tokens, and has their outputs cleared.
    tl.store(counts, tl.minimum(real + 1, rows))
    tl.store(counts + 1, listed_long)
    tl.store(counts + 2, listed_chunks)


@triton.jit
def count_items(schedule, blocks, PHASE: tl.constexpr):
    """How many pairs of a request and a block there are. A decode has a program for each."""
    if PHASE == DECODE:
        return tl.num_programs(0)
    else:  # noqa: RET505
        return tl.load(schedule[0] + (1 if PHASE == CATCH_UP else 0)) * blocks


@triton.jit
def read_request(batch, request):
    """Its first token, its new tokens, its computed ones (negative for padding) and its slot."""
    query_starts, seq_lens, slots = batch
    start = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - start
    seq_len = tl.load(seq_lens + request)
    computed = tl.where(seq_len > 0, seq_len - count, -1)
    return start, count, computed, tl.load(slots + request).to(tl.int64)


@triton.jit
def read_long_request(batch, schedule, index, L: tl.constexpr):
    """The tokens that its chunks cover, its computed ones, its slot and its first chunk."""
    start, count, computed, slot = read_request(batch, tl.load(schedule[1] + 2 * index))
    first_chunk = tl.load(schedule[1] + 2 * index + 1)
    return start, start + count - L.drafts, computed, slot, first_chunk


@triton.jit
def count_accepted(memory, slot, computed, L: tl.constexpr):
    """How many of the drafts that a slot holds still stand."""
    accepted = computed * 0
    if L.drafts > 0:
        lengths = memory[4] + slot * memory[5]
        held = tl.load(lengths + 1)
        standing = tl.minimum(held - (tl.load(lengths) - computed), tl.minimum(held, computed))
        accepted = tl.maximum(tl.minimum(standing, L.drafts), 0)
    return accepted


@triton.jit
def held_row(memory, slot, position, width, L: tl.constexpr):
    return memory[2] + slot * memory[3] + position % L.drafts * width


@triton.jit
def read_update(batch, schedule, memory, index, L: tl.constexpr, PHASE: tl.constexpr):
    """An `update` kernel's share of a request: as `read_request`, and then two more numbers.

    They are the accepted drafts that go first, and how many of all those tokens are to be folded
    into the stored state, or -1 if that is to stay as it is.
    """
    request = tl.load(schedule[1] + 2 * index) if PHASE == CATCH_UP else index
    start, count, computed, slot = read_request(batch, request)
    accepted = count_accepted(memory, slot, computed, L)
    if PHASE == CATCH_UP:
        count = count * 0
    if PHASE == MIXED:
        chunked = tl.where((count > L.drafts + 1) & (computed >= 0), count - L.drafts, 0)
        start, count, computed = start + chunked, count - chunked, computed + chunked
        accepted = tl.where(chunked > 0, 0, accepted)
    folded = accepted + count - L.drafts
    folded = tl.where(folded > 0, folded, tl.where(computed == 0, 0, -1))
    return start.to(tl.int64), count, computed, slot, accepted, folded


@triton.jit
def clear_rows(first, count, width, mask):
    """Zero padding's outputs. `first` points into the first row."""
    for row in range(count):
        tl.store(first + row * tl.full((), width, tl.int64), 0.0, mask=mask)


@triton.jit
def load_floats(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_state(pointers, mask, computed):
    """A new request starts from zeros, whatever its slot holds."""
    return load_floats(pointers, tl.where(mask, computed, 0) > 0)


@triton.jit
def load_weight(weight, index, mask):
    """One that the call may have left out."""
    return 0.0 if weight is None else load_floats(weight + index, mask)


@triton.jit
def input_row(inputs, INDEX: tl.constexpr, token):
    """Where a token's row starts, in one of a scan's inputs."""
    return inputs[INDEX][0] + tl.cast(token, tl.int64) * inputs[INDEX][1]
