"""A decode's work list: each program of one wave gets an equal share of the step's keys.

The requests' keys are laid end to end and cut at equal distances, so a program may finish one
request and start the next. A cut near a request's end moves there, which saves a merge. Where
slightly larger shares allow it, the requests are aligned: each starts at a cut, and no program has
two. Prefixes that requests share get programs of their own, in proportion to their work. Padding
gets no items, since starting one takes a program as long as reading a short request does.
"""

import torch
import triton
import triton.language as tl

from attnreg import AttentionSpec, Config, Step, StepShape
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.prefixes import find_groups, group_of
from attnreg_backends.triton.schedule import FIELDS, WorkList, first_visible, store_row
from attnreg_backends.triton.tiling import GROUP_FIELDS, Tiling

_BLOCK = tl.constexpr(256)
_TRIED_LOADS = tl.constexpr(8)


class DecodeList(WorkList):
    """All tiles of a request are cut alike, so that they find each other's keys in the L2.

    Attributes:
        shares: Each program's first item, and then the end of the last one's.
    """

    def __init__(
        self, tiling: Tiling, spec: AttentionSpec, config: Config, device: torch.device
    ) -> None:
        super().__init__(tiling, spec, config, device)
        self.shares = torch.zeros(tiling.target + 1, dtype=torch.int32, device=device)
        self._sharers = tiling.sharers(config)
        self._groups = torch.zeros((self._sharers, GROUP_FIELDS), dtype=torch.int32, device=device)

    def may_split(self, shape: StepShape) -> bool:
        return shape.max_seq_len + self.tiling.start_cost > 2 * self.tiling.slack

    def programs(self, shape: StepShape) -> int:
        return self.tiling.target * self.tiling.request_tiles

    def _list_items(self, step: Step, page_size: int) -> None:
        tiling, device, requests = self.tiling, step.device, step.shape.requests
        prefix, may_share = tiling.prefix, False
        if prefix and 2 <= requests <= self._sharers:
            may_share = step.shape.max_seq_len > prefix.least_span
        if may_share:
            self.find_groups(step, page_size)
        launch(
            _balance,
            max(requests, tiling.target + 1),
            self.table,
            self.items,
            self.shares,
            (device.query_starts, device.seq_lens),
            self._groups,
            device.counts,
            step.shape.tokens,
            int(may_share),
            self._rule,
            tiling,
        )

    def find_groups(self, step: Step, page_size: int) -> None:
        if (prefix := self.tiling.prefix) and step.shape.requests <= self._sharers:
            find_groups(self._groups, step, page_size, prefix.least_span)


@triton.jit(do_not_specialize=["padded_tokens", "may_share"])
def _balance(
    table,
    items,
    shares,
    lengths,
    found,
    counts,
    padded_tokens,
    may_share,
    R: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Program `i` lists request `i`'s items, and finds where share `i` starts.

    Each sums over all requests for itself, to need no second launch.
    """
    await_inputs(OVERLAP)
    own, requests, tokens = tl.program_id(0), tl.load(counts), tl.load(counts + 1)
    batch = (lengths, (found, may_share != 0), requests)
    work, prefix_work = _totals(batch, R, T)
    allowed, prefix_items, prefix_programs = _divide(batch, work, prefix_work, R, T)
    load, is_aligned = _load(batch, work, T.target - prefix_programs, R, T)
    _, _, own_cost, own_leader, own_prefix, own_led = _measure(batch, own, R, T)

    # Items go in the order of the requests. Split tiles and their slots go group by group.
    place, own_place = 0 * load, 0 * load
    first_item, first_prefix_item, first_tile, first_slot = 0, 0, 0, 0
    share_start, tiles, most_parts = 0, 0, 0
    for start in range(0, requests, _BLOCK):
        other = start + tl.arange(0, _BLOCK)
        _low, _high, cost, leader, prefix, led = _measure(batch, other, R, T)
        room = _room(cost, load, is_aligned, T)
        first, parts = _programs_of(place + tl.cumsum(room, 0) - room, room, load, T)
        shared = _prefix_parts(prefix, prefix_work, allowed, T)
        slots = tl.where(parts + shared > 1, parts + shared, 0)
        is_earlier = tl.where(leader == own_leader, other < own, leader < own_leader)
        place += tl.sum(room)
        own_place += tl.sum(tl.where(other < own, room, 0))
        first_item += tl.sum(tl.where(other < own, parts, 0))
        first_prefix_item += tl.sum(tl.where(other < own, led * shared, 0))
        first_tile += tl.sum(tl.where(is_earlier, tl.minimum(slots, 1), 0))
        first_slot += tl.sum(tl.where(is_earlier, slots, 0))
        share_start += tl.sum(tl.minimum(tl.maximum(own - prefix_programs - first, 0), parts))
        tiles += tl.sum(tl.minimum(slots, 1))
        most_parts = tl.maximum(most_parts, tl.max(slots))
    header = (0, tiles * T.request_tiles, 0, most_parts, 0, tokens, padded_tokens)
    store_row(table, header, own == 0)
    among_prefixes = own * prefix_items // tl.maximum(prefix_programs, 1)
    share_start = tl.where(own < prefix_programs, among_prefixes, prefix_items + share_start)
    tl.store(shares + own, share_start, mask=own <= T.target)

    own_shared = _prefix_parts(own_prefix, prefix_work, allowed, T)
    if own_cost > 0:
        places = (items, prefix_items + first_item, table, first_tile, first_slot)
        _list_request(batch, own, (own_place, load, is_aligned), own_shared, places, R, T)
    if T.prefix is not None:
        members = group_of(batch[1], own, own < requests)[1]
        blocks = tl.cdiv(own_prefix, T.prefix.keys)
        for start in range(0, own_led * own_shared, _BLOCK):
            index = start + tl.arange(0, _BLOCK)
            # Tiles that read the same keys run side by side, to find them in the L2.
            part, first_row = index // own_led, index % own_led * T.prefix.rows
            low = blocks * part // own_shared * T.prefix.keys
            high = tl.minimum(blocks * (part + 1) // own_shared * T.prefix.keys, own_prefix)
            item = (first_tile, members, -1, own, first_row, low, high, part)
            wanted = index < own_led * own_shared
            store_row(items + (first_prefix_item + index) * FIELDS, item, wanted)


@triton.jit
def _totals(batch, R: tl.constexpr, T: tl.constexpr):
    """The requests' own work, and the prefixes' work."""
    work, prefix_work = tl.zeros((_BLOCK,), tl.int64), tl.zeros((_BLOCK,), tl.int64)
    for start in range(0, batch[2], _BLOCK):
        _, _, cost, _, prefix, led = _measure(batch, start + tl.arange(0, _BLOCK), R, T)
        work += cost
        prefix_work += led.to(tl.int64) * (prefix + T.start_cost)
    return tl.sum(work), tl.sum(prefix_work)


@triton.jit
def _divide(batch, work, prefix_work, R: tl.constexpr, T: tl.constexpr):
    """The programs that the prefixes may have, their items, and the programs that they take."""
    allowed = tl.cdiv(prefix_work * T.target, tl.maximum(work, 1) + prefix_work)
    allowed = tl.minimum(allowed, T.target - 1).to(tl.int32)

    prefix_items = 0
    for start in range(0, tl.where(allowed > 0, batch[2], 0), _BLOCK):
        measured = _measure(batch, start + tl.arange(0, _BLOCK), R, T)
        prefix_items += tl.sum(measured[5] * _prefix_parts(measured[4], prefix_work, allowed, T))
    return allowed, prefix_items, tl.minimum(prefix_items, allowed)


@triton.jit
def _load(batch, work, programs, R: tl.constexpr, T: tl.constexpr):
    """The distance between cuts for so many programs, and whether the requests are aligned."""
    requests = batch[2]
    # Where slightly fewer programs divide the requests evenly, equal lengths need no cuts.
    even = tl.cdiv(requests, tl.maximum(tl.cdiv(requests, programs), 1))
    used = tl.where((requests > programs) & (even * 10 >= programs * 9), even, programs)
    load = tl.maximum(tl.cdiv(work, used), T.least_span)

    # Aligning spares most programs a second start, and most requests a merge.
    spared = load // 8 + 2 * T.start_cost
    loads = load + spared * tl.arange(0, _TRIED_LOADS) // (_TRIED_LOADS - 1)
    rooms = 0 * loads
    for start in range(0, tl.where(requests <= programs, requests, 0), _BLOCK):
        measured = _measure(batch, start + tl.arange(0, _BLOCK)[None, :], R, T)
        rooms += tl.sum(_room(measured[2], loads[:, None], True, T), 1)
    fits = (rooms <= loads * programs) & (requests <= programs)
    least = tl.min(tl.where(fits, loads, load + spared + 1))
    is_aligned = least <= load + spared
    return tl.where(is_aligned, least, load), is_aligned


@triton.jit
def _room(cost, load, is_aligned, T: tl.constexpr):
    """An aligned request takes whole loads."""
    whole_loads = tl.maximum(tl.cdiv(cost - T.slack, load), 1) * load
    return tl.where((cost > 0) & is_aligned, whole_loads, cost)


@triton.jit
def _measure(batch, request, R: tl.constexpr, T: tl.constexpr):
    """A request's own keys, from and to, and their cost.

    Then its group's leader, its shared prefix, and the prefix's tiles if it is that leader.
    """
    lengths, groups, requests = batch
    query_starts, seq_lens = lengths
    exists = request < requests
    query_len = tl.load(query_starts + request + 1, mask=exists, other=0)
    query_len -= tl.load(query_starts + request, mask=exists, other=0)
    high = tl.load(seq_lens + request, mask=exists, other=0)
    low = first_visible(tl.maximum(high - query_len, 0), R.window, R.chunked)
    leader, prefix, led = request, 0 * request, 0 * request
    if T.prefix is not None:
        leader, members, prefix = group_of(groups, request, exists)
        led = tl.where(leader == request, tl.cdiv(members * T.slot_rows, T.prefix.rows), 0)
        low, led = tl.maximum(low, prefix), tl.where(prefix > 0, led, 0)
    cost = tl.where(query_len > 0, high - low + T.start_cost, 0).to(tl.int64)
    return low, high, cost, leader, prefix, led


@triton.jit
def _programs_of(place, room, load, T: tl.constexpr):
    """The first program that a request at `place` falls to, and how many it falls to."""
    slack = tl.minimum(tl.maximum(load // 32, T.slack), room // 2)
    first = (place + slack) // load
    parts = tl.maximum((place + room - 1 - slack) // load - first + 1, 1)
    return first.to(tl.int32), tl.where(room > 0, parts, 0).to(tl.int32)


@triton.jit
def _prefix_parts(prefix, prefix_work, programs, T: tl.constexpr):
    share = (prefix + T.start_cost).to(tl.int64) * programs // tl.maximum(prefix_work, 1)
    parts = tl.maximum(tl.minimum(share, prefix // T.least_span), 1).to(tl.int32)
    return tl.where(prefix > 0, parts, 0)


@triton.jit
def _list_request(batch, request, cuts, shared, places, R: tl.constexpr, T: tl.constexpr):
    place, load, is_aligned = cuts
    items, first_item, table, first_tile, first_slot = places
    low, seq_len, cost, _leader, _prefix, _led = _measure(batch, request, R, T)
    first_token = tl.load(batch[0][0] + request)
    query_len = tl.load(batch[0][0] + request + 1) - first_token
    room = _room(cost, load, is_aligned, T)
    first, parts = _programs_of(place, room, load, T)
    slots = parts + shared
    for start in range(0, parts * T.request_tiles, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        part, tile = index // T.request_tiles, index % T.request_tiles
        cut = (first + part) * load - place
        begin, end = cut * cost // room, (cut + load) * cost // room
        begin = tl.where(part == 0, low, _key_at(begin, low, seq_len, T))
        end = tl.where(part == parts - 1, seq_len, _key_at(end, low, seq_len, T))
        end = tl.where(tile * T.rows < query_len * R.group, end, begin)
        tile_slot = first_slot * T.request_tiles + tile * slots
        slot = tl.where(slots > 1, tile_slot + shared + part, -1)
        item = (first_token, query_len, seq_len, request, tile * T.rows, begin, end, slot)
        store_row(items + (first_item * T.request_tiles + index) * FIELDS, item, part < parts)
        row = (first_token, query_len, seq_len, tile * T.rows, tile_slot, slots)
        row_index = 1 + first_tile * T.request_tiles + tile
        store_row(table + row_index * FIELDS, row, (part == 0) & (slot >= 0))


@triton.jit
def _key_at(cut, low, high, T: tl.constexpr):
    """The edge of a block that is nearest to the cut."""
    blocks = tl.maximum(cut + (T.keys - T.start_cost) // 2, 0) // T.keys
    return tl.minimum(low + blocks * T.keys, high).to(tl.int32)
