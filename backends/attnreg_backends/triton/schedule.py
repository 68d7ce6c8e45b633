"""Listing a step's work items, on the device, so that a graph redoes it at each replay."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attnreg import AttentionSpec, Step, StepShape
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.tiling import ITEM_FIELDS, Tiling

# A work list is a table of rows of this many int32s. Row 0 holds the number of items and the
# number of split tiles. A row for each possible split tile follows, and then the items.
FIELDS = tl.constexpr(ITEM_FIELDS)
_BLOCK = 256


@dataclass(frozen=True)
class Rule:
    """Which query lengths a list takes, and what decides their key ranges."""

    shortest: int
    longest: int
    group: int
    window: int
    chunked: bool


class WorkList:
    """The items of the requests whose query lengths are in `lengths`, under one tiling.

    Long requests are split into parts of about equal work, so that one cannot hold up the rest.
    Parts come first in the list, and a part's place there is also its place in the scratch memory.
    """

    def __init__(
        self,
        tiling: Tiling,
        lengths: range,
        spec: AttentionSpec,
        rows: int,
        device: torch.device,
    ) -> None:
        self.tiling, self.lengths, self._spec = tiling, lengths, spec
        self._group = spec.num_heads // spec.cache_heads
        self.table = torch.zeros((rows, FIELDS.value), dtype=torch.int32, device=device)
        self.items = self.table[1 + tiling.target :]

    def max_tiles(self, shape: StepShape) -> int:
        rows, longest = self.tiling.rows, min(shape.max_query_len, self.lengths[-1])
        requests = min(shape.requests, shape.tokens // self.lengths[0])
        return min(
            requests * -(-longest * self._group // rows),
            requests + shape.tokens * self._group // rows,
        )

    def may_split(self, shape: StepShape) -> bool:
        return shape.max_seq_len >= 2 * self.tiling.least_span

    def max_items(self, shape: StepShape) -> int:
        return self.max_tiles(shape) + self.may_split(shape) * self.tiling.target

    def build(self, step: Step) -> None:
        device, tiling, spec = step.device, self.tiling, self._spec
        launch(
            _schedule,
            step.shape.requests,
            self.table,
            self.items,
            (device.query_starts, device.seq_lens),
            step.shape.requests,
            Rule(self.lengths[0], self.lengths[-1], self._group, spec.window or 0, spec.chunked),
            tiling,
            _BLOCK,
        )


@triton.jit(do_not_specialize=["requests"])
def _schedule(
    table,
    items,
    lengths,
    requests,
    R: tl.constexpr,
    T: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program a request. Each sums over all requests for itself, to need no second launch."""
    await_inputs(OVERLAP)
    request = tl.program_id(0)
    work = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, requests, BLOCK):
        tiles, span = _measure(lengths, start + tl.arange(0, BLOCK), requests, R, T)
        work += tiles.to(tl.int64) * span
    total = tl.maximum(tl.sum(work), 1)
    own_tiles, own_span = _measure(lengths, request, requests, R, T)
    own_parts = _parts(own_span, total, T)

    # Counts over all requests, and over those that go before this one: the longer ones, so that
    # the device finishes on short items.
    all_parts, all_split, all_whole = 0, 0, 0
    parts_before, split_before, whole_before = 0, 0, 0
    for start in range(0, requests, BLOCK):
        other = start + tl.arange(0, BLOCK)
        tiles, span = _measure(lengths, other, requests, R, T)
        parts = _parts(span, total, T)
        split = tl.where(parts > 1, tiles, 0)
        before = tl.where(span == own_span, other < request, span > own_span).to(tl.int32)
        all_parts += tl.sum(split * parts)
        all_split += tl.sum(split)
        all_whole += tl.sum(tiles - split)
        parts_before += tl.sum(split * parts * before)
        split_before += tl.sum(split * before)
        whole_before += tl.sum((tiles - split) * before)
    if request == 0:
        tl.store(table, all_parts + all_whole)
        tl.store(table + 1, all_split)

    first = tl.where(own_parts > 1, parts_before, all_parts + whole_before)
    query_starts, seq_lens = lengths
    first_token = tl.load(query_starts + request)
    query_len = tl.load(query_starts + request + 1) - first_token
    seq_len = tl.load(seq_lens + request)
    table_row = tl.where(seq_len > 0, request, 0)  # padding may have none, and reads no key
    for start in range(0, own_tiles * own_parts, BLOCK):
        index = start + tl.arange(0, BLOCK)
        wanted = index < own_tiles * own_parts
        # A request's last tile sees the most keys, so it goes first.
        first_row = (own_tiles - 1 - index // own_parts) * T.rows
        part = index % own_parts
        low, high = _key_range(first_row, query_len, seq_len, part, own_parts, R, T)
        rank = tl.where(own_parts > 1, part, -1)
        item = (first_token, query_len, seq_len, table_row, first_row, low, high, rank)
        _store_row(items + (first + index) * FIELDS, item, wanted)
        tile = (first_token, query_len, first_row, first + index, own_parts)
        row = 1 + split_before + index // own_parts
        _store_row(table + row * FIELDS, tile, wanted & (rank == 0))


@triton.jit
def _measure(lengths, request, requests, R: tl.constexpr, T: tl.constexpr):
    """A request's tiles, and about how many keys each sees. Another list's request has none."""
    query_starts, seq_lens = lengths
    exists = request < requests
    end = tl.load(query_starts + request + 1, mask=exists, other=0)
    query_len = end - tl.load(query_starts + request, mask=exists, other=0)
    span = tl.maximum(tl.load(seq_lens + request, mask=exists, other=0) - query_len // 2, 0)
    if R.window:
        span = tl.minimum(span, R.window)
    ours = (query_len >= R.shortest) & (query_len <= R.longest)
    return tl.where(ours, tl.cdiv(query_len * R.group, T.rows), 0), span


@triton.jit
def _parts(span, total, T: tl.constexpr):
    """A tile's share of the device, rounded down: a second wave costs more than idle room does."""
    share = tl.minimum(span.to(tl.int64) * T.target // total, span // T.least_span)
    return tl.maximum(share, 1).to(tl.int32)


@triton.jit
def _key_range(first_row, query_len, seq_len, part, parts, R: tl.constexpr, T: tl.constexpr):
    """The keys of one part of a tile. Padding has no length, and so gets none."""
    context = seq_len - query_len
    start = first_visible(tl.maximum(context + first_row // R.group, 0), R.window, R.chunked)
    end = tl.minimum(context + (first_row + T.rows - 1) // R.group + 1, seq_len)
    end = tl.maximum(end, start)
    blocks = tl.cdiv(end - start, T.keys).to(tl.int64)
    low = start + (blocks * part // parts).to(tl.int32) * T.keys
    return low, tl.minimum(start + (blocks * (part + 1) // parts).to(tl.int32) * T.keys, end)


@triton.jit
def first_visible(position, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    """The first key that the query at `position` sees."""
    if CHUNKED:
        first = position - position % WINDOW
    elif WINDOW:
        first = tl.maximum(position - WINDOW + 1, 0)
    else:
        first = position * 0
    return first


@triton.jit
def _store_row(row, fields, wanted):
    for field in tl.static_range(len(fields)):
        tl.store(row + field, fields[field], mask=wanted)
