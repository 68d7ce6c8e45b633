"""The Triton code that fetches a step's message and the model's inputs."""

import triton
import triton.language as tl

from attnreg._metadata.records import ADVANCE, COPIES

# Sizes are in int32 words.
COPY_FIELDS = SOURCE, TARGET, SIZE, PADDED_SIZE, PADDING_BITS = tuple(map(tl.constexpr, range(5)))
FIELDS = tl.constexpr(len(COPY_FIELDS))
PROGRAMS = 64
BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["message_size", "counts_size"])
def receive(ring, turn, received, message_size, write_counts, counts_size):
    """Copy this turn's message from pinned memory. A copy node could have only one source."""
    first, stride = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    message = ring + tl.load(turn) * message_size
    for block in range(first, message_size, stride):
        word = block + tl.arange(0, BLOCK)
        wanted = word < message_size
        tl.store(received + word, tl.load(message + word, mask=wanted), mask=wanted)
    _clear(write_counts, counts_size)


@triton.jit(do_not_specialize=["counts_size"])
def advance(header, write_counts, counts_size):
    """In place of `receive`: make the last message that of its loop's next pass."""
    if tl.program_id(0) == 0:
        tl.store(header + ADVANCE, tl.load(header + ADVANCE) + 1)
        tl.store(header + COPIES, 0)
    _clear(write_counts, counts_size)


@triton.jit
def _clear(words, size):
    for block in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        word = block + tl.arange(0, BLOCK)
        tl.store(words + word, 0, mask=word < size)


@triton.jit
def copy_inputs(copies, count):
    """Fill and pad the model's input buffers. All programs of the grid's first axis share it."""
    for index in range(count):
        copy = copies + index * FIELDS
        source = tl.load(copy + SOURCE).to(tl.pointer_type(tl.int32))
        target = tl.load(copy + TARGET).to(tl.pointer_type(tl.int32))
        size, end = tl.load(copy + SIZE).to(tl.int32), tl.load(copy + PADDED_SIZE).to(tl.int32)
        padding_bits = tl.load(copy + PADDING_BITS)
        for block in range(tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
            word = block + tl.arange(0, BLOCK)
            padding = (padding_bits >> (word % 2 * 32).to(tl.int64)).to(tl.int32)
            values = tl.load(source + word, mask=word < size)
            tl.store(target + word, tl.where(word < size, values, padding), mask=word < end)
