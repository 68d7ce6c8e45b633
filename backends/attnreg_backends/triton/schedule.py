"""Listing a step's work items, on the device, so that a graph redoes it at each replay."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attnreg import AttentionSpec, Config, Step, StepShape
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.tiling import ITEM_FIELDS, Tiling, work_list_rows

# A work list is a table of rows of this many int32s. Row 0 holds the number of items, the number
# of split tiles, a persistent kernel's counter, the most parts that a tile has, and in how many
# sections that kernel may take the heads. A decode's then has the tokens that its padding starts
# and ends at. The split tiles follow, and then the items.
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
    Parts come first in the list, and a part's place there is also its slot. Each item has a
    program of its own, unless the kernel is persistent.

    Attributes:
        is_new: No attention kernel has been launched since it was last built.
    """

    shares: torch.Tensor | None = None
    is_new = True

    def __init__(
        self,
        tiling: Tiling,
        spec: AttentionSpec,
        config: Config,
        device: torch.device,
        *,
        context_only: bool = False,
    ) -> None:
        self.tiling, self.split_tiles = tiling, tiling.split_tiles(config)
        self.partial_floats = tiling.partial_floats(config, spec)
        self._rule = Rule(
            spec.num_heads // spec.cache_heads, spec.window or 0, spec.chunked, context_only
        )
        self._has_spans = spec.spans
        rows = work_list_rows(tiling, config, spec)
        self.table = torch.zeros((rows, ITEM_FIELDS), dtype=torch.int32, device=device)
        self.items = self.table[1 + self.split_tiles :]

    def max_tiles(self, shape: StepShape) -> int:
        tiling, group = self.tiling, self._rule.group
        requests = min(shape.requests, shape.tokens // tiling.shortest)
        return min(
            requests * -(-min(shape.max_query_len, tiling.longest) * group // tiling.rows),
            requests + shape.tokens * group // tiling.rows,
        )

    def may_split(self, shape: StepShape) -> bool:
        return shape.max_seq_len >= 2 * self.tiling.least_span

    def programs(self, shape: StepShape) -> int:
        """For each KV head."""
        return max(1, self.max_tiles(shape) + self.may_split(shape) * self.tiling.target)

    def build(self, step: Step, page_size: int) -> None:
        self._list_items(step, page_size)
        self.is_new = True

    def _list_items(self, step: Step, page_size: int) -> None:
        requests, lengths = step.shape.requests, (step.device.query_starts, step.device.seq_lens)
        arguments = (lengths, self.lookahead(step), requests, self._rule, self.tiling)
        launch(_schedule, requests, self.table, self.items, *arguments)

    def lookahead(self, step: Step) -> torch.Tensor | None:
        return step.lookahead if self._has_spans and not self.tiling.request_tiles else None


@triton.jit(do_not_specialize=["requests"])
def _schedule(
    table,
    items,
    lengths,
    lookahead,
    requests,
    R: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program a request. Each sums over all requests for itself, to need no second launch."""
    await_inputs(OVERLAP)
    request = tl.program_id(0)
    work = tl.zeros((_BLOCK,), tl.int64)
    for start in range(0, requests, _BLOCK):
        tiles, span, _reach = _measure(lengths, start + tl.arange(0, _BLOCK), requests, R, T)
        work += tiles.to(tl.int64) * span
    total = tl.maximum(tl.sum(work), 1)
    own_tiles, own_span, _own_reach = _measure(lengths, request, requests, R, T)
    own_parts = _parts(own_span, total, T)

    # Counts over all requests, and over those that go before this one: the longer ones, so that
    # the device finishes on short items.
    all_parts, all_split, all_whole, most_parts, longest = 0, 0, 0, 0, 1
    parts_before, split_before, whole_before = 0, 0, 0
    for start in range(0, requests, _BLOCK):
        other = start + tl.arange(0, _BLOCK)
        tiles, span, reach = _measure(lengths, other, requests, R, T)
        parts = _parts(span, total, T)
        split = tl.where(parts > 1, tiles, 0)
        before = tl.where(span == own_span, other < request, span > own_span).to(tl.int32)
        all_parts += tl.sum(split * parts)
        all_split += tl.sum(split)
        most_parts = tl.maximum(most_parts, tl.max(tl.where(split > 0, parts, 0)))
        longest = tl.maximum(longest, tl.max(tl.where(tiles > 0, reach // parts, 0)))
        all_whole += tl.sum(tiles - split)
        parts_before += tl.sum(split * parts * before)
        split_before += tl.sum(split * before)
        whole_before += tl.sum((tiles - split) * before)
    # A section must outlast its longest item, or the last one would leave the device half idle.
    sections = (total // (2 * T.target) // longest).to(tl.int32)
    store_row(table, (all_parts + all_whole, all_split, 0, most_parts, sections), request == 0)

    first = tl.where(own_parts > 1, parts_before, all_parts + whole_before)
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
        low, high = _part_of(low, high, part, own_parts, T)
        slot = tl.where(own_parts > 1, first + index, -1)
        item = (first_token, query_len, seq_len, table_row, first_row, low, high, slot)
        store_row(items + (first + index) * FIELDS, item, wanted)
        row = (first_token, query_len, seq_len, first_row, slot, own_parts)
        is_first = wanted & (part == 0) & (slot >= 0)
        store_row(table + (1 + split_before + tile) * FIELDS, row, is_first)


@triton.jit
def _measure(lengths, request, requests, R: tl.constexpr, T: tl.constexpr):
    """A request's tiles, and the keys that they see on average and at most.

    Another list's request has no tiles.
    """
    query_starts, seq_lens = lengths
    exists = request < requests
    end = tl.load(query_starts + request + 1, mask=exists, other=0)
    query_len = end - tl.load(query_starts + request, mask=exists, other=0)
    reach = tl.load(seq_lens + request, mask=exists, other=0)
    span = tl.maximum(reach - query_len // 2, 0)
    if R.window:
        span, reach = tl.minimum(span, R.window), tl.minimum(reach, R.window)
    ours = (query_len >= T.shortest) & (query_len <= T.longest)
    return tl.where(ours, tl.cdiv(query_len * R.group, T.rows), 0), span, reach


@triton.jit
def _parts(span, total, T: tl.constexpr):
    """A tile's share of the device, rounded down: a second wave costs more than idle room does."""
    share = tl.minimum(span.to(tl.int64) * T.target // total, span // T.least_span)
    return tl.maximum(share, 1).to(tl.int32)


@triton.jit
def _seen_keys(first_row, query_len, seq_len, R: tl.constexpr, T: tl.constexpr):
    """The keys that any row of a tile sees. Padding has no length, and so gets none."""
    context = seq_len - query_len
    # In a tree, any token may be at the first one's depth.
    depth = tl.where(query_len <= T.tree, 0, first_row // R.group)
    low = first_visible(tl.maximum(context + depth, 0), R.window, R.chunked)
    high = tl.minimum(context + (first_row + T.rows - 1) // R.group + 1, seq_len)
    return low, tl.maximum(tl.minimum(high, context) if R.context_only else high, low)


@triton.jit
def _part_of(low, high, part, parts, T: tl.constexpr):
    blocks = tl.cdiv(high - low, T.keys).to(tl.int64)
    first, end = (blocks * part // parts).to(tl.int32), (blocks * (part + 1) // parts).to(tl.int32)
    return low + first * T.keys, tl.minimum(low + end * T.keys, high)


@triton.jit
def in_sections(ticket, count, sections, HEADS: tl.constexpr):
    """The `item * HEADS + head` to run as number `ticket` of `count`.

    A section of the heads runs all items before the next starts, so that its keys stay in the L2.
    """
    index = ticket
    if (sections > 1) & (ticket < count):
        items, parts = count // HEADS, tl.minimum(sections, HEADS)
        section = ((ticket // items + 1) * parts - 1) // HEADS
        first = section * HEADS // parts
        heads, within = (section + 1) * HEADS // parts - first, ticket - first * items
        index = within // heads * HEADS + first + within % heads
    return index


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
    cache: tl.constexpr = ".ca" if AGAIN else ""  # loads that differ in this are not merged
    return [tl.load(row + field, cache_modifier=cache) for field in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def store_row(row, fields, wanted):
    for field in tl.static_range(len(fields)):
        tl.store(row + field, fields[field], mask=wanted)
