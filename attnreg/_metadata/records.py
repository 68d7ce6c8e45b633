"""The records that the Triton kernels read, and the helpers that all of them use."""

import triton
import triton.language as tl

from attnreg._metadata import faults
from attnreg._metadata.layout import GroupLayout
from attnreg._resolver.memory import HEADER_FIELDS

# The header's fields: first those of every step, then those of some, then each group's table's.
# An address of 0 means "none".
STEP_FIELDS = (
    TURN,
    NEXT_TURN,
    COPIES,  # of inputs, whose records follow the tables'
    REQUESTS,
    TOKENS,
    PADDED_REQUESTS,
    PADDED_TOKENS,
    MODEL_REQUESTS,
    MODEL_TOKENS,
    DECODE_LEN,  # 0 unless the step is a uniform decode
    ON_DECODE_BACKENDS,
    ON_SCRATCH,
) = tuple(map(tl.constexpr, range(12)))
EXTRA_FIELDS = (
    SEQ_LENS,
    SEQ_LENS_ITEMSIZE,
    SLOT_MAPPING,
    SLOT_MAPPING_ITEMSIZE,
    REJECTED,
    REJECTED_ITEMSIZE,
    PARENTS,
    PARENTS_ITEMSIZE,
    HELD,
    HELD_STRIDE,
    ADVANCE,
) = tuple(tl.constexpr(len(STEP_FIELDS) + at) for at in range(11))
TABLE_FIELDS = IDS, ITEMSIZE, ROW_STRIDE, COLUMN_STRIDE, ROWS = tuple(map(tl.constexpr, range(5)))
(
    CAPACITY,
    SIZE,
    SCRATCH,
    NEXT_IN_POOL,
    SPLIT,
    WINDOW,
    CHUNKED,
    PADS_QUERIES,
    NEEDS_HOST_LENGTHS,
    NEEDS_UNSHARED_DECODES,
    WIDTH,
    TABLE_AT,
    LIST_AT,
) = map(tl.constexpr, range(len(GroupLayout._fields)))
(
    SHARED_PAGE,
    OTHER_GROUP,
    PAGE_TWICE,
    SAME_SLOT,
    WRONG_SLOT,
    BAD_PAGE,
    BAD_LENGTH,
    BAD_PARENT,
    NOT_HELD,
    BAD_REJECTED,
    BAD_NODE,
) = (tl.constexpr(fault.value) for fault in faults.Fault)
KIND_SHIFT, GROUP_SHIFT, REQUEST_SHIFT = map(
    tl.constexpr, (faults.KIND_SHIFT, faults.GROUP_SHIFT, faults.REQUEST_SHIFT)
)
FIELDS = tl.constexpr(HEADER_FIELDS)


@triton.jit
def field(record, FIELD: tl.constexpr):
    return tl.load(record + FIELD).to(tl.int32)


@triton.jit
def layout_of(header, layouts, group):
    return layouts + (field(header, ON_DECODE_BACKENDS) * tl.num_programs(1) + group) * FIELDS


@triton.jit
def first_seen(layout, computed):
    window = field(layout, WINDOW)
    sliding = tl.maximum(computed - window + 1, 0)
    chunked = computed - computed % tl.maximum(window, 1)
    return tl.where(window == 0, 0, tl.where(field(layout, CHUNKED) != 0, chunked, sliding))


@triton.jit
def load_ints(address, itemsize, index, wanted):
    if itemsize == 8:
        values = tl.load(address.to(tl.pointer_type(tl.int64)) + index, mask=wanted, other=0)
    else:
        narrow = tl.load(address.to(tl.pointer_type(tl.int32)) + index, mask=wanted, other=0)
        values = narrow.to(tl.int64)
    return values


@triton.jit
def report(fault, kind, request, column):
    word = (kind.to(tl.int64) << KIND_SHIFT) + (tl.program_id(1).to(tl.int64) << GROUP_SHIFT)
    word += (request.to(tl.int64) << REQUEST_SHIFT) + column
    tl.store(fault + 0 * column, word, mask=kind != 0)
