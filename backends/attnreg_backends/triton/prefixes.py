"""Finding the requests of a decode that share a prefix, from the page table, on the device.

Each request joins at most one group. It chooses by probing the table at a few depths, so that a
long document that some requests share wins over a short system prompt that all do. The group's
prefix is then what its members' rows have in common, compared page by page.
"""

import torch
import triton
import triton.language as tl

from attnreg import Step
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.tiling import GROUP_FIELDS

# A request's row: the column that it probed and its page there, and its group's first request.
# That leader's row also has the group's size, and the length of its prefix.
COLUMN, PAGE, LEADER, MEMBERS, LENGTH = map(tl.constexpr, range(GROUP_FIELDS))
WIDTH = tl.constexpr(GROUP_FIELDS)
_PROBES, _PROBES_PER_DOUBLING = tl.constexpr(32), tl.constexpr(3)
_REQUESTS, _COLUMNS = tl.constexpr(64), tl.constexpr(1024)
# A group's results take a detour through `merge`, so it must save so many shortest prefixes.
_LEAST_SAVING = tl.constexpr(4)


def find_groups(groups: torch.Tensor, step: Step, page_size: int, shortest: int) -> None:
    """Fill `groups`. No prefix is shorter than `shortest` tokens."""
    device, requests = step.device, step.shape.requests
    lengths = (device.query_starts, device.seq_lens, step.shares_pages)
    table = (step.page_table, step.page_table.stride(0))
    launch(_probe, requests, groups, *table, lengths, requests, page_size, shortest)
    launch(_join, requests, groups, *table, requests, page_size)


@triton.jit
def group_of(groups, request, exists):
    """A request's leader, its group's size, and its prefix, which is 0 if it is alone."""
    rows, were_found = groups
    exists = tl.where(were_found, exists, False)
    leader = tl.load(rows + request * WIDTH + LEADER, mask=exists, other=0)
    members = tl.load(rows + leader * WIDTH + MEMBERS, mask=exists, other=1)
    length = tl.load(rows + leader * WIDTH + LENGTH, mask=exists, other=0)
    return tl.where(exists, leader, request), members, tl.where(members > 1, length, 0)


@triton.jit(
    do_not_specialize=["table_stride", "requests"], do_not_specialize_on_alignment=["page_table"]
)
def _probe(
    groups,
    page_table,
    table_stride,
    lengths,
    requests,
    PAGE_SIZE: tl.constexpr,
    SHORTEST: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Each request finds the depth at which sharing would save it the most."""
    await_inputs(OVERLAP)
    request = tl.program_id(0)
    own_row = page_table + request.to(tl.int64) * table_stride
    own_pages = _settled_pages(lengths, request, requests, PAGE_SIZE)
    first_page = tl.load(own_row, mask=own_pages > 0, other=-1)
    doublings = tl.arange(0, _PROBES).to(tl.float32) / _PROBES_PER_DOUBLING
    column = ((SHORTEST * tl.exp2(doublings) + 0.5).to(tl.int32) - 1) // PAGE_SIZE
    page = tl.load(own_row + column, mask=column < own_pages, other=-1)

    sharers = tl.zeros((_PROBES,), tl.int32)
    for start in range(0, requests, _REQUESTS):
        other = start + tl.arange(0, _REQUESTS)
        rows = page_table + other.to(tl.int64) * table_stride
        pages = _settled_pages(lengths, other, requests, PAGE_SIZE)
        # Where nothing is shared, this is all that is read of the other rows.
        pages = tl.where(tl.load(rows, mask=pages > 0, other=-2) == first_page, pages, 0)
        theirs = tl.load(rows[:, None] + column, mask=column < pages[:, None], other=-2)
        sharers += tl.sum((theirs == page).to(tl.int32), 0)

    saved = (sharers - 1).to(tl.float32) * ((column + 1) * PAGE_SIZE)
    each = tl.where(saved >= _LEAST_SAVING * SHORTEST, saved / tl.maximum(sharers, 1), 0.0)
    is_best = (each == tl.max(each)) & (each > 0)
    best = tl.max(tl.where(is_best, column, -1))
    group = groups + request * WIDTH
    tl.store(group + COLUMN, best)
    tl.store(group + PAGE, tl.max(tl.where(column == best, page, -1)))
    tl.store(group + LEADER, request)
    tl.store(group + MEMBERS, 1)
    tl.store(group + LENGTH, own_pages * PAGE_SIZE)


@triton.jit
def _settled_pages(lengths, request, requests, PAGE_SIZE: tl.constexpr):
    """How many of a request's pages no request writes to in this step."""
    query_starts, seq_lens, shares_pages = lengths
    exists = request < requests
    query_len = tl.load(query_starts + request + 1, mask=exists, other=0)
    query_len -= tl.load(query_starts + request, mask=exists, other=0)
    context = tl.maximum(tl.load(seq_lens + request, mask=exists, other=0) - query_len, 0)
    is_settled = (tl.load(shares_pages + request, mask=exists, other=1) == 0) & (query_len > 0)
    return tl.where(is_settled, context // PAGE_SIZE, 0)


@triton.jit(
    do_not_specialize=["table_stride", "requests"], do_not_specialize_on_alignment=["page_table"]
)
def _join(
    groups, page_table, table_stride, requests, PAGE_SIZE: tl.constexpr, OVERLAP: tl.constexpr
):
    """Each request joins the first that chose as it did, if their rows agree that far."""
    await_inputs(OVERLAP)
    request = tl.program_id(0)
    group = groups + request * WIDTH
    column, page = tl.load(group + COLUMN), tl.load(group + PAGE)
    leader = request
    for start in range(0, tl.where(column < 0, 0, request), _COLUMNS):
        other = start + tl.arange(0, _COLUMNS)
        is_alike = tl.load(groups + other * WIDTH + COLUMN, other < request, other=-1) == column
        is_alike &= tl.load(groups + other * WIDTH + PAGE, other < request, other=-1) == page
        leader = tl.minimum(leader, tl.min(tl.where(is_alike, other, request)))
    if leader == request:
        return

    # Another member may have lowered the leader's length by now. The least of them is the same.
    length = groups + leader * WIDTH + LENGTH
    common = tl.minimum(tl.load(group + LENGTH), tl.atomic_add(length, 0)) // PAGE_SIZE
    own_row = page_table + request.to(tl.int64) * table_stride
    their_row = page_table + leader.to(tl.int64) * table_stride
    start = 0
    while start < common:
        at = start + tl.arange(0, _COLUMNS)
        own, theirs = tl.load(own_row + at, at < common), tl.load(their_row + at, at < common)
        common = tl.min(tl.where((at < common) & (own != theirs), at, common))
        start += _COLUMNS
    if common > column:
        tl.store(group + LEADER, leader)
        tl.atomic_add(groups + leader * WIDTH + MEMBERS, 1)
        tl.atomic_min(length, common * PAGE_SIZE)
