"""Listing a step's work items, on the device, so that a graph redoes it at each replay."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attnreg import AttentionSpec, Config, Step, StepShape
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.prefixes import find_groups, group_of
from attnreg_backends.triton.tiling import GROUP_FIELDS, ITEM_FIELDS, Tiling, work_list_rows

# A work list is a table of rows of this many int32s. Row 0 holds the number of items, the number
# of split tiles, and a persistent kernel's counter. The split tiles follow, and then the items.
#
#   A split tile:     first token, query length, length, first row, first slot, parts
#   An item:          first token, query length, length, table row, first row, keys from, to, slot
#   A prefix's item:  first member, members, -1, table row, first row, keys from, to, part
#
# A slot is a place for a partial result, and a tile that is whole has -1. The members of a group
# that shares a prefix are consecutive split tiles, whose first slots take the prefix's parts.
FIELDS = tl.constexpr(ITEM_FIELDS)
_BLOCK = tl.constexpr(256)


@dataclass(frozen=True)
class Rule:
    """What decides a tile's keys. With `context_only`, they end before the new tokens."""

    group: int
    window: int
    chunked: bool
    context_only: bool


class WorkList:
    """The items of the requests that one tiling takes.

    Long requests are split into parts of about equal work, so that one cannot hold up the rest.
    Shared prefixes come first in the list, then parts, then whole tiles.
    """

    def __init__(
        self,
        tiling: Tiling,
        spec: AttentionSpec,
        config: Config,
        device: torch.device,
        *,
        context_only: bool = False,
    ) -> None:
        self.tiling = tiling
        self._rule = Rule(
            spec.num_heads // spec.cache_heads, spec.window or 0, spec.chunked, context_only
        )
        self._has_spans = spec.spans
        rows = work_list_rows(tiling, config, spec)
        self.table = torch.zeros((rows, ITEM_FIELDS), dtype=torch.int32, device=device)
        self.items = self.table[1 + tiling.split_tiles :]
        self._groups = torch.zeros((tiling.sharers, GROUP_FIELDS), dtype=torch.int32, device=device)

    def max_tiles(self, shape: StepShape) -> int:
        tiling, group = self.tiling, self._rule.group
        requests = min(shape.requests, shape.tokens // tiling.shortest)
        return min(
            requests * -(-min(shape.max_query_len, tiling.longest) * group // tiling.rows),
            requests + shape.tokens * group // tiling.rows,
        )

    def may_split(self, shape: StepShape) -> bool:
        return shape.max_seq_len >= 2 * self.tiling.least_span or self._may_share(shape)

    def max_items(self, shape: StepShape) -> int:
        """Apart from those of shared prefixes, which are fewer than the requests."""
        return self.max_tiles(shape) + self.may_split(shape) * self.tiling.target

    def build(self, step: Step, page_size: int) -> None:
        device, requests = step.device, step.shape.requests
        if shares := self._may_share(step.shape):
            self.find_groups(step, page_size)
        lengths = (device.query_starts, device.seq_lens)
        arguments = (
            lengths,
            self.lookahead(step),
            self._groups,
            requests,
            int(shares),
            self._rule,
            self.tiling,
        )
        launch(_schedule, requests, self.table, self.items, *arguments)

    def lookahead(self, step: Step) -> torch.Tensor | None:
        return step.lookahead if self._has_spans and not step.shape.decode else None

    def _may_share(self, shape: StepShape) -> bool:
        prefix = self.tiling.prefix
        fits = 2 <= shape.requests <= self.tiling.sharers
        return prefix is not None and fits and shape.max_seq_len > prefix.least_span

    def find_groups(self, step: Step, page_size: int) -> None:
        if (prefix := self.tiling.prefix) and step.shape.requests <= self.tiling.sharers:
            find_groups(self._groups, step, page_size, prefix.least_span)


@triton.jit(do_not_specialize=["requests", "shares"])
def _schedule(
    table,
    items,
    lengths,
    lookahead,
    found,
    requests,
    shares,
    R: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program a request. Each sums over all requests for itself, to need no second launch."""
    await_inputs(OVERLAP)
    request, groups = tl.program_id(0), (found, shares != 0)
    work = tl.zeros((_BLOCK,), tl.int64)
    for start in range(0, requests, _BLOCK):
        other = start + tl.arange(0, _BLOCK)
        tiles, span, _, prefix, led = _measure(lengths, groups, other, requests, R, T)
        work += tiles.to(tl.int64) * span + led.to(tl.int64) * prefix
    total = tl.maximum(tl.sum(work), 1)
    own_tiles, own_span, own_leader, own_prefix, own_led = _measure(
        lengths, groups, request, requests, R, T
    )

    # Counts over all requests, and over those that go before this one. Longer requests' items go
    # first, so that the device finishes on short ones. Tiles and slots go group by group.
    prefix_items, parts, wholes, split_tiles = 0, 0, 0, 0
    first_prefix_item, first_part, first_whole, first_tile, first_slot = 0, 0, 0, 0, 0
    for start in range(0, requests, _BLOCK):
        other = start + tl.arange(0, _BLOCK)
        tiles, span, leader, prefix, led = _measure(lengths, groups, other, requests, R, T)
        each, shared = _parts(span, total, T), tl.where(prefix > 0, _parts(prefix, total, T), 0)
        divided, split = tl.where(each > 1, tiles, 0), tl.where(each + shared > 1, tiles, 0)
        is_longer = tl.where(span == own_span, other < request, span > own_span).to(tl.int32)
        is_earlier = tl.where(leader == own_leader, other < request, leader < own_leader)
        is_earlier = is_earlier.to(tl.int32)
        parts += tl.sum(divided * each)
        wholes += tl.sum(tiles - divided)
        split_tiles += tl.sum(split)
        first_part += tl.sum(divided * each * is_longer)
        first_whole += tl.sum((tiles - divided) * is_longer)
        first_tile += tl.sum(split * is_earlier)
        first_slot += tl.sum(split * (each + shared) * is_earlier)
        if T.prefix is not None:
            prefix_items += tl.sum(led * shared)
            first_prefix_item += tl.sum(led * shared * is_earlier)
    _store_row(table, (prefix_items + parts + wholes, split_tiles, 0), request == 0)

    own_parts = _parts(own_span, total, T)
    own_shared = tl.where(own_prefix > 0, _parts(own_prefix, total, T), 0)
    slots = own_parts + own_shared
    first_item = prefix_items + tl.where(own_parts > 1, first_part, parts + first_whole)
    query_starts, seq_lens = lengths
    first_token = tl.load(query_starts + request)
    query_len = tl.load(query_starts + request + 1) - first_token
    seq_len = tl.load(seq_lens + request)
    table_row = tl.where(seq_len > 0, request, 0)  # padding may have none, and reads no key
    for start in range(0, own_tiles * own_parts, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        wanted = index < own_tiles * own_parts
        tile, part = index // own_parts, index % own_parts
        # A request's last tile sees the most keys, so it goes first.
        first_row = (own_tiles - 1 - tile) * T.rows
        low, high = _seen_keys(first_row, query_len, seq_len, R, T)
        if lookahead is not None:  # no token of a tile sees further than its last one does
            last = tl.minimum((first_row + T.rows - 1) // R.group, query_len - 1)
            high += tl.load(lookahead + first_token + last, mask=wanted, other=0)
        low, high = _part_of(tl.maximum(low, own_prefix), high, part, own_parts, T)
        slot = tl.where(slots > 1, first_slot + tile * slots + own_shared + part, -1)
        item = (first_token, query_len, seq_len, table_row, first_row, low, high, slot)
        _store_row(items + (first_item + index) * FIELDS, item, wanted)
        row = (first_token, query_len, seq_len, first_row, first_slot + tile * slots, slots)
        is_first = wanted & (part == 0) & (slot >= 0)
        _store_row(table + (1 + first_tile + tile) * FIELDS, row, is_first)

    if T.prefix is not None:
        members = group_of(groups, request, request < requests)[1]
        for start in range(0, own_led * own_shared, _BLOCK):
            index = start + tl.arange(0, _BLOCK)
            # Tiles that read the same keys run side by side, to find them in the L2.
            part, first_row = index // own_led, index % own_led * T.prefix.rows
            low, high = _part_of(0, own_prefix, part, own_shared, T)
            shared_item = (first_tile, members, -1, request, first_row, low, high, part)
            place = items + (first_prefix_item + index) * FIELDS
            _store_row(place, shared_item, index < own_led * own_shared)


@triton.jit
def _measure(lengths, groups, request, requests, R: tl.constexpr, T: tl.constexpr):
    """A request's tiles, and about how many keys of its own each sees. Another list's has none.

    Then its group's leader, its shared prefix, and the prefix's tiles if it is that leader.
    """
    query_starts, seq_lens = lengths
    exists = request < requests
    end = tl.load(query_starts + request + 1, mask=exists, other=0)
    query_len = end - tl.load(query_starts + request, mask=exists, other=0)
    span = tl.maximum(tl.load(seq_lens + request, mask=exists, other=0) - query_len // 2, 0)
    if R.window:
        span = tl.minimum(span, R.window)
    ours = (query_len >= T.shortest) & (query_len <= T.longest)
    tiles = tl.where(ours, tl.cdiv(query_len * R.group, T.rows), 0)
    leader, prefix, led = request, 0 * request, 0 * request
    if T.prefix is not None:
        leader, members, prefix = group_of(groups, request, exists)
        is_leader = (leader == request) & (prefix > 0)
        led = tl.where(is_leader, tl.cdiv(members * T.slot_rows, T.prefix.rows), 0)
    return tiles, span - prefix, leader, prefix, led


@triton.jit
def _parts(span, total, T: tl.constexpr):
    """A tile's share of the device, rounded down: a second wave costs more than idle room does."""
    share = tl.minimum(span.to(tl.int64) * T.target // total, span // T.least_span)
    return tl.maximum(share, 1).to(tl.int32)


@triton.jit
def _seen_keys(first_row, query_len, seq_len, R: tl.constexpr, T: tl.constexpr):
    """The keys that any row of a tile sees. Padding has no length, and so gets none."""
    context = seq_len - query_len
    low = first_visible(tl.maximum(context + first_row // R.group, 0), R.window, R.chunked)
    high = tl.minimum(context + (first_row + T.rows - 1) // R.group + 1, seq_len)
    return low, tl.maximum(tl.minimum(high, context) if R.context_only else high, low)


@triton.jit
def _part_of(low, high, part, parts, T: tl.constexpr):
    blocks = tl.cdiv(high - low, T.keys).to(tl.int64)
    first, end = (blocks * part // parts).to(tl.int32), (blocks * (part + 1) // parts).to(tl.int32)
    return low + first * T.keys, tl.minimum(low + end * T.keys, high)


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
def read_row(row, AGAIN: tl.constexpr = False):
    """A row's fields. Reading them `AGAIN` after a loop spares it the registers to keep them."""
    return [tl.load(row + field, volatile=AGAIN) for field in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def _store_row(row, fields, wanted):
    for field in tl.static_range(len(fields)):
        tl.store(row + field, fields[field], mask=wanted)
