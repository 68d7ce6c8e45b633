"""Deriving a step's metadata on the device, in plain torch. `fused` does the same in Triton.

Nothing here reads a value back, so it runs on any device without a wait.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from attnreg._contract.driver import Driver
from attnreg._contract.step import visible_columns
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._graphs.drivers.watch import opaque
from attnreg._metadata.batch import CheckedBatch, DeviceDrafts
from attnreg._metadata.buffers import MetadataBuffers
from attnreg._metadata.faults import GROUP_SHIFT, KIND_SHIFT, REQUEST_SHIFT, Fault, FaultLog
from attnreg._metadata.input_buffer import InputValues
from attnreg._metadata.layout import ABSENT, GroupLayout, pool_mates
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.pinned import PinnedRing
from attnreg._metadata.trees import TorchPathMover, ancestors, pack_bits


class TorchDerivation:
    """Copies a step's message to the device, and fills the buffers from it."""

    PathMover = TorchPathMover

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[Sequence[GroupLayout]],
        page_size: int,
        ring: PinnedRing,
        faults: FaultLog,
        driver: Driver,
    ) -> None:
        self._buffers, self._layouts, self._page_size = buffers, layouts, page_size
        self._ring, self._faults, self._driver = ring, faults, driver

    def for_graph(self) -> None:
        """Its operators depend on the step's sizes, so no graph can hold them."""

    def for_next_pass(self) -> Callable[[], None] | None:
        """But a recorded graph can hold a whole call, which finds the step at each replay."""
        is_recorded = isinstance(self._driver, RecordedDriver)
        return functools.partial(opaque, self._next_pass) if is_recorded else None

    def __call__(
        self,
        turn: int,
        batch: CheckedBatch,
        padded: PaddedShape,
        tables: Sequence[torch.Tensor | None],
        drafts: DeviceDrafts | None,
        inputs: InputValues,
        replay: None,
    ) -> None:
        """Queue the work for the message of this turn.

        A table is the engine's own, or the flat ids of a `HostTable` in pinned memory.
        """
        with self._driver.on_device(), torch.inference_mode():
            self._driver.upload(self._buffers.received, self._ring.messages[turn], None)
            for target, source in inputs:
                if target.by_request:
                    target.fill(source, batch.requests, padded.requests, self._ring)
                else:
                    target.fill(source, batch.tokens, padded.tokens, self._ring)
            self._step, self._drafts = (batch, padded, tables), drafts or DeviceDrafts()
            self._word = self._faults.words[turn]
            self._word.copy_(self._derive(*self._step, self._drafts), non_blocking=True)

    def _next_pass(self) -> None:
        self._drafts = self._drafts._replace(advance=self._drafts.advance + 1)
        self._word.copy_(self._word.maximum(self._derive(*self._step, self._drafts)))

    def _derive(
        self,
        batch: CheckedBatch,
        padded: PaddedShape,
        tables: Sequence[torch.Tensor | None],
        drafts: DeviceDrafts,
    ) -> torch.Tensor:
        """Returns the word of the worst fault."""
        layouts = self._layouts[padded.on_decode_backends]
        step = _Step(self._buffers, layouts, self._page_size, batch, padded, drafts)
        for group, layout in enumerate(layouts):
            step.pad(group, layout)
        seen = [step.place(group, table) for group, table in enumerate(tables)]
        for group, (table, pages) in enumerate(zip(tables, seen, strict=True)):
            if table is None or pages is None:
                continue
            if table.dim() == 2 or batch.drafts:  # the host has looked through its own
                step.find_conflicts(group, pages)
            if not batch.on_scratch:  # probes use one set of ids
                step.find_other_groups(group, pages)
        return step.fault


class _Step:
    """Derives what all groups share when it is made, and then each group's part.

    Attributes:
        fault: The word of the worst fault so far, or 0.
    """

    def __init__(
        self,
        out: MetadataBuffers,
        layouts: Sequence[GroupLayout],
        page_size: int,
        batch: CheckedBatch,
        padded: PaddedShape,
        drafts: DeviceDrafts,
    ) -> None:
        self._out, self._layouts, self._page_size = out, layouts, page_size
        self._batch, self._shape = batch, padded.step
        shape, requests, tokens = padded.step, batch.requests, batch.tokens
        self.fault = torch.zeros((), dtype=torch.int64, device=out.counts.device)

        starts = out.query_starts[: shape.requests + 1]
        starts[: requests + 1] = out.message.query_starts[: requests + 1]
        if shape.decode:
            starts.copy_(self._range(len(starts)) * shape.max_query_len)
        else:
            starts[requests + 1 :] = shape.tokens
        query_lens = starts.diff()
        self._is_lost = torch.zeros(requests, dtype=torch.bool, device=starts.device)
        computed = self._real_lengths(query_lens[:requests]) - query_lens[:requests]
        self._computed = self._take_back(computed, drafts)
        seq_lens = self._computed + query_lens[:requests]
        out.seq_lens[:, :requests] = seq_lens
        out.seq_lens[0, requests : shape.requests] = 0
        out.seq_lens[1, requests : shape.requests] = query_lens[requests:]
        out.counts[:1], out.counts[1:] = requests, tokens
        out.last_tokens[:requests] = starts[1 : requests + 1] - 1
        out.last_tokens[requests : padded.requests] = 0

        token = self._range(tokens)
        self._owners = torch.searchsorted(starts[1 : requests + 1].long(), token, right=True)
        self._positions = token + (self._computed - starts[:requests])[self._owners]
        out.positions[:tokens] = self._positions
        out.positions[tokens : padded.tokens] = 0
        if out.sizes.tree:
            self._place_trees(
                token - starts[self._owners], query_lens[self._owners], drafts.parents
            )

    def _take_back(self, computed: torch.Tensor, drafts: DeviceDrafts) -> torch.Tensor:
        """The computed tokens that stand."""
        if (rejected := drafts.rejected) is not None:
            is_bad = (rejected < 0) | (rejected >= computed.clamp(min=1))
            computed = computed - rejected * ~is_bad
            self._lose(is_bad, Fault.BAD_REJECTED, self._range(1))
        computed = computed + drafts.advance
        if drafts.held is not None:
            length, held = drafts.held[self._out.message.state_slots[: len(computed)]].unbind(1)
            self._lose((computed > 0) & (computed < length - held), Fault.NOT_HELD, self._range(1))
        return computed

    def _place_trees(
        self, nodes: torch.Tensor, counts: torch.Tensor, given: torch.Tensor | None
    ) -> None:
        """Positions follow depths. Each token has its index in its request, and that one's size."""
        out, size, parents = self._out, self._out.sizes.tree, nodes - 1
        if given is not None:
            given = given.to(nodes.device, non_blocking=True)
            is_bad = (given < parents.where(counts > size, -1)) | (given >= nodes)
            last_bad = torch.full_like(self._computed, -1)
            last_bad.scatter_reduce_(0, self._owners, nodes.where(is_bad, -1), "amax")
            self._lose(last_bad >= 0, Fault.BAD_PARENT, last_bad[:, None])
            parents = given.where(last_bad[self._owners] < 0, parents)
        found, first = ancestors(parents, nodes, size), self._computed[self._owners]
        positions = first + nodes.where(counts > size, found.sum(1) - 1)
        out.parents[: len(nodes)], out.positions[: len(nodes)] = parents, positions
        for group, layout in enumerate(self._layouts):
            is_recent = first[:, None] + found.cumsum(1) > layout.first_seen(positions)[:, None]
            out.tree_mask[group, : len(nodes)] = pack_bits(found & is_recent)

    def _lose(self, is_bad: torch.Tensor, fault: Fault, columns: torch.Tensor) -> None:
        """Report a fault of these requests, which then write nothing of the engine's."""
        self._is_lost |= is_bad
        self._report(0, is_bad[:, None] * fault, columns)

    def _real_lengths(self, query_lens: torch.Tensor) -> torch.Tensor:
        """The host's lengths, or where those are only bounds, the device's."""
        bounds = self._out.message.seq_lens[: len(query_lens)].long()
        if self._batch.device_seq_lens is None:
            return bounds
        given = self._batch.device_seq_lens[: len(query_lens)]
        is_exact = self._layouts[0].needs_host_lengths
        lengths = bounds if is_exact else given.maximum(query_lens).minimum(bounds)
        self._report(0, (lengths != given)[:, None] * Fault.BAD_LENGTH, self._range(1))
        return lengths

    def pad(self, group: int, layout: GroupLayout) -> None:
        """Send padding to scratch memory, and say where each request's pages lie."""
        out, shape, requests = self._out, self._shape, self._batch.requests
        if not layout.width:
            out.state_slots[group, requests : shape.requests] = layout.scratch
            return
        kernel_page = self._page_size // layout.split
        counts = -(-out.seq_lens[int(layout.pads_queries), : shape.requests] // kernel_page)
        ranges = out.page_ranges[group, : shape.requests]
        ranges[:requests, 0], ranges[requests:, 0] = (
            layout.first_seen(self._computed) // kernel_page,
            0,
        )
        ranges[:, 1] = (counts - 1).clamp(min=0)
        out.shares_pages[group, : shape.requests] = 0
        out.slot_mapping[group, self._batch.tokens : shape.tokens] = (
            layout.scratch * self._page_size
        )
        if layout.list_at != ABSENT:
            out.page_starts[group, 1 : shape.requests + 1] = counts.cumsum(0)
        if shape.requests > requests and layout.table_at != ABSENT:
            width = -(-shape.max_query_len // kernel_page)
            page = layout.scratch * layout.split
            out.page_table(layout, shape.requests)[requests:, :width] = page
            self._list(group, slice(requests, shape.requests), self._range(width), page)

    def place(self, group: int, table: torch.Tensor | None) -> torch.Tensor | None:
        """Fill a group's page table and slot mapping. Returns the pages seen, -1 for the rest."""
        out, batch, layout, page_size = (
            self._out,
            self._batch,
            self._layouts[group],
            self._page_size,
        )
        requests, tokens = batch.requests, batch.tokens
        if table is None:
            slots = out.message.state_slots[:requests].masked_fill(self._is_lost, layout.scratch)
            out.state_slots[group, :requests] = slots
            out.written[group, :tokens] = slots[self._owners] * page_size
            return None
        columns = self._range(-(-batch.max_seq_len * layout.split // page_size))
        sources = visible_columns(columns, out.page_ranges[group, :requests])
        ids = self._read(table, sources // layout.split).long()
        is_bad = (ids < 0) | (ids >= (layout.size if batch.on_scratch else layout.capacity))
        self._report(group, is_bad * Fault.BAD_PAGE, sources // layout.split)
        ids = ids.masked_fill(is_bad, layout.scratch)
        if layout.table_at == ABSENT:
            # The backend reads the engine's table, so keep it off a row that has a bad id.
            out.seq_lens[0, :requests] *= ~is_bad.any(1)
        else:
            pages = (ids * layout.split + sources % layout.split).int()
            out.page_table(layout, requests)[:, : len(columns)] = pages
            self._list(group, slice(0, requests), columns, pages)

        page = ids[self._owners, self._positions * layout.split // page_size]
        slots = page * page_size + self._positions % page_size
        is_stored = (page != layout.scratch) & ~self._is_lost[self._owners]
        if batch.slot_mapping is not None:
            given = batch.slot_mapping[:tokens]
            wrong = (is_stored & (given >= 0) & (given != slots))[:, None] * Fault.WRONG_SLOT
            self._report(group, wrong, self._positions[:, None] // page_size, self._owners)
            is_stored &= given == slots
        out.slot_mapping[group, :tokens] = slots.where(is_stored, layout.scratch * page_size)
        out.written[group, :tokens] = slots.where(is_stored, -1)
        return ids.where((sources == columns) & (ids != layout.scratch), -1)

    def _read(self, table: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Some entries of each request's row."""
        message, requests = self._out.message, self._batch.requests
        if table.dim() == 1:
            ids = table.to(columns.device, non_blocking=True)
            return ids[message.table_starts[:requests, None] + columns]
        rows = self._range(requests) if self._batch.rows is None else message.rows[:requests]
        return table[rows[:, None], columns]

    def _list(
        self, group: int, requests: slice, columns: torch.Tensor, pages: torch.Tensor | int
    ) -> None:
        """Copy some requests' pages to the flat list. Spare columns go to its last entry."""
        layout = self._layouts[group]
        if layout.list_at != ABSENT:
            starts, page_list = self._out.page_starts[group], self._out.page_list(layout, group)
            places = starts[requests, None] + columns
            page_list[places.where(places < starts[1:][requests, None], -1)] = pages

    def find_conflicts(self, group: int, pages: torch.Tensor) -> None:
        """Compare the pages that requests see with the slots that the step writes."""
        out, layout, page_size = self._out, self._layouts[group], self._page_size
        requests, tokens = pages.shape[0], self._batch.tokens
        columns = self._range(pages.shape[1]) // layout.split
        slots = out.written[group, :tokens].long()
        written = slots // page_size

        # Without a conflict, a page's writers are just the request's own tokens in that column.
        owned = (self._owners * len(columns) + self._positions // page_size).where(slots >= 0, -1)
        request = self._range(requests)[:, None]
        own = _count(owned, request * len(columns) + columns)
        is_seen = pages >= 0
        in_row = _count(written * requests + self._owners, pages * requests + request) * is_seen
        is_shared = _count(written, pages) * is_seen > in_row
        out.shares_pages[group, :requests] = is_shared.any(1)

        self._report(group, (in_row > own) * Fault.PAGE_TWICE, columns)
        repeats = ((_count(slots, slots) > 1) & (slots >= 0))[:, None] * Fault.SAME_SLOT
        self._report(group, repeats, self._positions[:, None] // page_size, self._owners)
        if self._shape.decode and layout.needs_unshared_decodes:
            self._report(group, is_shared * Fault.SHARED_PAGE, columns)

    def find_other_groups(self, group: int, pages: torch.Tensor) -> None:
        """Likewise, with what the groups that share this one's memory write."""
        for mate in pool_mates(self._layouts, group):
            written = self._out.written[mate, : self._batch.tokens].long() // self._page_size
            taken = _count(written, pages) * (pages >= 0) > 0
            columns = self._range(pages.shape[1]) // self._layouts[group].split
            self._report(group, taken * Fault.OTHER_GROUP, columns)

    def _report(
        self,
        group: int,
        kinds: torch.Tensor,
        columns: torch.Tensor,
        requests: torch.Tensor | None = None,
    ) -> None:
        """`kinds` has a row for each of `requests`, by default all. Zero is no fault."""
        if kinds.numel():
            requests = self._range(len(kinds)) if requests is None else requests
            place = (requests[:, None] << REQUEST_SHIFT) + columns + (group << GROUP_SHIFT)
            self.fault = self.fault.maximum((((kinds << KIND_SHIFT) + place) * (kinds > 0)).max())

    def _range(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.fault.device)


def _count(values: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """How often each of `wanted` is among `values`."""
    ordered = values.sort().values
    return torch.searchsorted(ordered, wanted, right=True) - torch.searchsorted(ordered, wanted)
