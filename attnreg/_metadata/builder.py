"""The metadata builder: from a checked batch to each group's `Step`."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch

from attnreg._contract.driver import Driver
from attnreg._contract.step import HostLengths, Step, StepShape, StepTensors
from attnreg._errors import PluginError
from attnreg._metadata.batch import (
    INDEX_TYPES,
    CheckedBatch,
    DeviceDrafts,
    Drafts,
    HostTable,
    IntArray,
    Table,
)
from attnreg._metadata.buffers import Message, MetadataBuffers, split_message
from attnreg._metadata.derive import TorchDerivation
from attnreg._metadata.faults import FaultLog
from attnreg._metadata.input_buffer import InputValues
from attnreg._metadata.layout import ABSENT, GroupLayout, GroupMemory, lay_out
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.pinned import TURNS, PinnedRing
from attnreg._metadata.spans import Lookahead
from attnreg._metadata.trees import Pages
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.plan import Plan
from attnreg._specs.device import Device


class MetadataBuilder:
    """Sends a few integers for each request, once for all groups. The device derives the rest.

    Args:
        pages: What `move_paths` moves.

    Attributes:
        layouts: By group, for steps other than decodes and then for decodes.
        faults: What the device has found wrong.
    """

    def __init__(
        self,
        plan: Plan,
        memories: Sequence[GroupMemory],
        sizes: MetadataSizes,
        driver: Driver,
        pages: Pages = (),
    ) -> None:
        self._page_size = plan.page_size
        self.layouts = lay_out(plan, memories, sizes)
        self.buffers = buffers = MetadataBuffers(sizes, driver.device)
        self._ring = ring = PinnedRing(len(buffers.received), driver)
        self.faults = FaultLog(TURNS * (2 if sizes.tree else 1), driver)  # `accept` has its own
        messages = (split_message(each, len(memories)) for each in ring.messages)
        self._messages = [Message(*(part.numpy() for part in message)) for message in messages]
        self._sent_starts: list[IntArray | None] = [None] * TURNS
        self._sent_rows = self._sent_starts.copy()
        self._derive = _derivation(plan.config.device, driver.device)(
            buffers, self.layouts, plan.page_size, ring, self.faults, driver
        )
        if pages:
            self._move = self._derive.PathMover(buffers, self.layouts[0], pages, self.faults)
        self._lookahead = Lookahead(buffers.lookahead, driver)
        self._turn = 0
        self._captured: dict[tuple[int, PaddedShape], tuple[StepTensors, dict[str, Any]]] = {}

    def load(
        self,
        batch: CheckedBatch,
        padded: PaddedShape,
        number: int,
        inputs: InputValues = (),
        replay: Callable[[], object] | None = None,
    ) -> None:
        """Queue the step's metadata on the current stream.

        Args:
            batch: The step's requests.
            padded: Its sizes.
            number: What a fault will name it by.
            inputs: The model's, to be copied on the way.
            replay: A graph that starts with the work of `for_graph`, to be replayed in its place.
        """
        turn = self._turn = self._ring.next_turn()
        self.faults.start(turn, number)
        message, requests = self._messages[turn], batch.requests
        message.seq_lens[:requests] = batch.seq_lens
        # While these stay the same, the checker hands out the same arrays.
        if batch.query_starts is not self._sent_starts[turn]:
            message.query_starts[: requests + 1] = self._sent_starts[turn] = batch.query_starts
        if batch.rows is not None and batch.rows is not self._sent_rows[turn]:
            message.rows[:requests] = self._sent_rows[turn] = batch.rows
        if batch.state_slots is not None:
            message.state_slots[:requests] = batch.state_slots
        tables = batch.tables if batch.is_resident else self._receive(batch.tables, message)
        drafts = batch.drafts and self._receive_drafts(batch.drafts, padded)
        if batch.lookahead is not None or self._lookahead.in_use:
            self._lookahead.load(batch.lookahead)
        self._derive(turn, batch, padded, tables, drafts, inputs, replay)

    def move_paths(self, batch: CheckedBatch, nodes: torch.Tensor | IntArray, number: int) -> None:
        """Queue the move of each accepted path of the step that was loaded, which has `number`."""
        self.faults.start(fault_at := TURNS + self._turn, number)
        self._move(batch, self._readable(nodes), fault_at)

    def needs_host_lengths(self, padded: PaddedShape) -> list[int]:
        """The groups whose backend for such a step does."""
        layouts = self.layouts[padded.on_decode_backends]
        return [group for group, layout in enumerate(layouts) if layout.needs_host_lengths]

    def for_graph(self) -> Callable[[], None] | None:
        """The device's work in `load`, if a graph can hold it. Ask just before each capture."""
        work: Callable[[], None] | None = self._derive.for_graph()
        return work

    def for_next_pass(self) -> Callable[[], None] | None:
        """Likewise, the work that moves each request of the loaded step on by a token."""
        work: Callable[[], None] | None = self._derive.for_next_pass()
        return work

    def _receive_drafts(self, drafts: Drafts, padded: PaddedShape) -> DeviceDrafts:
        rejected, parents = drafts.rejected, drafts.parents
        if rejected is not None and not drafts.advance and self.needs_host_lengths(padded):
            drafts.host_rejected = rejected.cpu().numpy()  # this waits for the device
        return DeviceDrafts(
            None if rejected is None else self._readable(rejected),
            None if parents is None else self._readable(parents),
            drafts.held,
            drafts.advance,
        )

    def _readable(self, values: torch.Tensor | IntArray) -> torch.Tensor:
        """Contiguous int32 or int64, on the device or in pinned memory."""
        if isinstance(values, np.ndarray):
            return self._ring.stage(values)
        return (values if values.dtype in INDEX_TYPES else values.long()).contiguous()

    def _receive(self, tables: Sequence[Table], message: Message[Any]) -> list[torch.Tensor | None]:
        """Put each table where the device can read it."""
        found: dict[int, torch.Tensor | None] = {}
        for table in tables:
            if id(table) in found:
                continue
            if isinstance(table, HostTable):
                message.table_starts[: len(table.starts)] = table.starts
                found[id(table)] = self._ring.stage(table.ids.astype(np.int32, copy=False))
            else:
                found[id(table)] = table() if callable(table) else table
        return [found[id(table)] for table in tables]

    def step(self, group: int, batch: CheckedBatch, padded: PaddedShape) -> Step:
        """One group's view of the step that was loaded."""
        layout, shape = self.layouts[padded.on_decode_backends][group], padded.step
        tensors, more = self._captured.get((group, padded)) or self._views(group, layout, padded)
        if layout.width and layout.table_at == ABSENT:
            more = {**more, "page_table": batch.tables[group]}
        host = self._host_lengths(layout, batch, shape) if layout.needs_host_lengths else _NO_HOST
        return Step(
            shape,
            batch.requests,
            batch.tokens,
            host,
            tensors,
            min_query_len=batch.min_query_len,
            has_context=batch.has_context or shape.captured,
            ragged_decode=padded.ragged,
            **more,
        )

    def _views(
        self, group: int, layout: GroupLayout, padded: PaddedShape
    ) -> tuple[StepTensors, dict[str, Any]]:
        out, shape, requests, more = self.buffers, padded.step, padded.step.requests, {}
        has_list = layout.list_at != ABSENT
        with torch.inference_mode(False):
            tensors = StepTensors(
                counts=out.counts,
                positions=out.positions[: shape.tokens],
                query_starts=out.query_starts[: requests + 1],
                seq_lens=out.seq_lens[int(layout.pads_queries), :requests],
                page_starts=out.page_starts[group, : requests + 1 if has_list else 0],
                pages=out.page_list(layout, group) if has_list else out.pages[:0],
                slots=out.slot_mapping[group, : shape.tokens],
                state_slots=out.state_slots[group, : 0 if layout.width else requests],
            )
            if layout.width:
                more["page_range"] = out.page_ranges[group, :requests]
                more["shares_pages"] = out.shares_pages[group, :requests]
            if out.sizes.tree:
                more["tree_mask"] = out.tree_mask[group, : shape.tokens]
            more["lookahead"] = out.lookahead[: shape.tokens]
            if layout.table_at != ABSENT:
                more["page_table"] = out.page_table(layout, requests)
        if shape.captured:
            self._captured[group, padded] = tensors, more
        return tensors, more

    def _host_lengths(
        self, layout: GroupLayout, batch: CheckedBatch, shape: StepShape
    ) -> HostLengths:
        """What the device derives, derived again for a backend that plans on the host."""
        requests = batch.requests
        starts, lens, page_starts = np.zeros((3, shape.requests + 1), np.int32)
        if shape.decode:
            starts[:] = np.arange(0, shape.tokens + 1, shape.max_query_len)
        else:
            starts[: requests + 1], starts[requests + 1 :] = batch.query_starts, shape.tokens
        lens = lens[:-1]
        lens[:requests] = _exact_lens(batch, batch.drafts) if batch.drafts else batch.seq_lens
        if layout.pads_queries and shape.requests > requests:
            lens[requests:] = starts[requests + 1 :] - starts[requests:-1]
        slots = np.full(0 if layout.width else shape.requests, layout.scratch, np.int32)
        if layout.width:
            kernel_page = self._page_size // layout.split
            np.add.accumulate((lens + (kernel_page - 1)) // kernel_page, out=page_starts[1:])
        elif batch.state_slots is not None:
            slots[:requests] = batch.state_slots
        return HostLengths(starts, lens, page_starts, slots)


def _exact_lens(batch: CheckedBatch, drafts: Drafts) -> IntArray:
    """A count that is out of range is left out, as it is by the device, which reports it."""
    lens = batch.seq_lens + drafts.advance
    if (rejected := drafts.host_rejected) is None:
        return lens
    is_valid = (rejected >= 0) & (rejected < batch.seq_lens - np.diff(batch.query_starts))
    return lens - rejected * is_valid


def _derivation(planned: Device, actual: torch.device) -> Any:
    # The kernels read and write pinned memory, which has been shown to work on this platform alone.
    is_cuda = planned.platform == actual.type == "cuda"  # a double runs such a plan on the CPU
    if is_cuda and importlib.util.find_spec("triton"):
        from attnreg._metadata.fused import FusedDerivation

        return FusedDerivation
    return TorchDerivation


class _NoHostLengths:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise PluginError(
            f"a backend read step.host.{name}, and its report lacks Need.HOST_LENGTHS"
        )


_NO_HOST = cast(HostLengths, _NoHostLengths())
