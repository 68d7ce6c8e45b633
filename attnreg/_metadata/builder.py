"""The metadata builder: from a checked batch to each group's `Step`."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch

from attnreg._contract.driver import Driver
from attnreg._contract.step import HostLengths, Step, StepShape, StepTensors
from attnreg._errors import PluginError
from attnreg._metadata.batch import CheckedBatch, HostTable, Table
from attnreg._metadata.buffers import Message, MetadataBuffers, split_message
from attnreg._metadata.derive import DeviceTable, TorchDerivation
from attnreg._metadata.faults import FaultLog
from attnreg._metadata.layout import ABSENT, GroupLayout, GroupMemory, lay_out
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.upload import pinned_ring
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.plan import Plan


class MetadataBuilder:
    """Sends a few integers for each request, once for all groups. The device derives the rest.

    Attributes:
        layouts: By group, for steps other than decodes and then for decodes.
        faults: What the device has found wrong.
    """

    def __init__(
        self, plan: Plan, memories: Sequence[GroupMemory], sizes: MetadataSizes, driver: Driver
    ) -> None:
        self._page_size, self._driver = plan.page_size, driver
        self.layouts = lay_out(plan, memories, sizes)
        self.buffers = buffers = MetadataBuffers(sizes, driver.device)
        ring = pinned_ring(buffers.received, driver)
        self.faults = FaultLog(len(ring), driver)
        messages = (split_message(each.memory, len(memories)) for each in ring)
        arrays = [Message(*(part.numpy() for part in message)) for message in messages]
        self._turns = itertools.cycle(list(zip(itertools.count(), arrays, ring, strict=False)))
        self._in_flight: list[list[torch.Tensor]] = [[] for _ in ring]
        self._has_pools = any(each.next_in_pool != at for at, each in enumerate(memories))
        self._derive = _derivation(driver.device)(
            buffers, self.layouts, plan.page_size, ring, self.faults, driver
        )
        self._captured: dict[tuple[int, StepShape], tuple[StepTensors, dict[str, Any]]] = {}

    def load(self, batch: CheckedBatch, padded: PaddedShape, number: int) -> None:
        """Queue the step's metadata on the current stream. A fault will name it by `number`."""
        turn, message, (_, wait, record) = next(self._turns)
        if wait is not None:
            wait.synchronize()
        self.faults.collect()
        self.faults.steps[turn] = number
        requests = batch.requests
        message.query_starts[: requests + 1] = batch.query_starts
        message.seq_lens[:requests] = batch.seq_lens
        if batch.rows is not None:
            message.rows[:requests] = batch.rows
        if batch.state_slots is not None:
            message.state_slots[:requests] = batch.state_slots

        self._in_flight[turn].clear()
        tables: list[DeviceTable | None] = []
        last = on_device = None
        for table in batch.tables:
            if table is not last and table is not None:
                last, on_device = table, self._on_device(table, batch, message, turn)
            tables.append(None if table is None else on_device)
        self._derive(turn, batch, padded, tables)
        if record is not None:
            self._driver.record(record)

    def _on_device(
        self, table: Table, batch: CheckedBatch, message: Message[Any], turn: int
    ) -> DeviceTable:
        received, driver = self.buffers.message, self._driver
        if isinstance(table, torch.Tensor):
            return DeviceTable(table, None if batch.rows is None else received.rows, False)
        if not isinstance(table, HostTable):
            return DeviceTable(cast(Callable[[], torch.Tensor], table)(), None, False)
        # Row `n` of this view starts at entry `n`, so a request's start serves as its row.
        count, width = len(table.ids), -(-batch.max_seq_len // self._page_size)
        pinned = driver.host_buffer(4 * count).view(torch.int32).copy_(torch.from_numpy(table.ids))
        ids = torch.empty(count + width, dtype=torch.int32, device=driver.device)
        driver.upload(ids[:count], pinned, None)
        self._in_flight[turn].append(pinned)
        message.table_starts[: batch.requests] = table.starts[:-1]
        return DeviceTable(ids.unfold(0, width, 1), received.table_starts, not self._has_pools)

    def step(self, group: int, batch: CheckedBatch, shape: StepShape) -> Step:
        """One group's view of the step that was loaded."""
        layout = self.layouts[shape.decode][group]
        tensors, more = self._captured.get((group, shape)) or self._views(group, layout, shape)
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
            **more,
        )

    def _views(
        self, group: int, layout: GroupLayout, shape: StepShape
    ) -> tuple[StepTensors, dict[str, Any]]:
        out, requests, more = self.buffers, shape.requests, {}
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
            if layout.table_at != ABSENT:
                more["page_table"] = out.page_table(layout, requests)
        if shape.captured:
            self._captured[group, shape] = tensors, more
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
        lens[:requests] = batch.seq_lens
        if layout.pads_queries and shape.requests > requests:
            lens[requests:] = starts[requests + 1 :] - starts[requests:-1]
        slots = np.full(0 if layout.width else shape.requests, layout.scratch, np.int32)
        if layout.width:
            kernel_page = self._page_size // layout.split
            np.add.accumulate((lens + (kernel_page - 1)) // kernel_page, out=page_starts[1:])
        elif batch.state_slots is not None:
            slots[:requests] = batch.state_slots
        return HostLengths(starts, lens, page_starts, slots)


def _derivation(device: torch.device) -> Callable[..., Callable[..., None]]:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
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
