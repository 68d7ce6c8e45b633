"""Deriving a step's metadata on a CUDA device: one copy and two kernels, replayed as a graph.

The step's sizes and the tables' addresses travel as data, so that one graph serves every step.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnreg._contract.driver import Driver
from attnreg._metadata import kernels
from attnreg._metadata.batch import CheckedBatch
from attnreg._metadata.buffers import MetadataBuffers
from attnreg._metadata.derive import DeviceTable
from attnreg._metadata.faults import FaultLog
from attnreg._metadata.layout import GroupLayout
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.upload import Pinned
from attnreg._resolver.memory import HEADER_FIELDS

_pack_step = struct.Struct(f"{len(kernels.STEP_FIELDS)}q").pack_into
_pack_table = struct.Struct(f"{len(kernels.TABLE_FIELDS)}q").pack_into
# With fewer requests than this, several programs share each one's row of the table.
_LEAST_PROGRAMS = 512


class FusedDerivation:
    """Does what `TorchDerivation` does. Each buffer of the ring has a graph that copies it."""

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[Sequence[GroupLayout]],
        page_size: int,
        ring: Sequence[Pinned],
        faults: FaultLog,
        driver: Driver,
    ) -> None:
        self._buffers, self._page_size = buffers, page_size
        self._headers = [each.memory.numpy().data for each in ring]
        fields = torch.tensor(layouts, dtype=torch.int64, device="cpu")
        buffers.layouts[..., : fields.shape[-1]] = fields
        self._replays: list[Callable[[], None]] = []
        with driver.capturing():
            self._launch(faults.words)  # compiles them; no request has arrived, so it is harmless
            for turn, pinned in enumerate(ring):
                driver.begin()
                driver.upload(buffers.received, pinned.memory, None)
                self._launch(faults.words[turn:])
                self._replays.append(driver.end().replay)

    def __call__(
        self,
        turn: int,
        batch: CheckedBatch,
        padded: PaddedShape,
        tables: Sequence[DeviceTable | None],
    ) -> None:
        """Queue the work for the message in buffer `turn` of the ring."""
        header, (shape, model_tokens, model_requests) = self._headers[turn], padded
        lens, slots = batch.device_seq_lens, batch.slot_mapping
        _pack_step(
            header,
            0,
            batch.requests,
            batch.tokens,
            shape.requests,
            shape.tokens,
            model_requests,
            model_tokens,
            shape.decode and shape.max_query_len,
            batch.on_scratch,
            *((0, 0) if lens is None else (lens.data_ptr(), lens.itemsize)),
            *((0, 0) if slots is None else (slots.data_ptr(), slots.itemsize)),
        )
        offset, last, fields = 0, None, (0,)
        for table in tables:
            offset += 8 * HEADER_FIELDS
            if table is None:
                continue
            if table is not last:
                ids, rows, is_checked = last = table
                rows_address = 0 if rows is None else rows.data_ptr()
                fields = (ids.data_ptr(), ids.itemsize, *ids.stride(), rows_address, is_checked)  # type: ignore[assignment]
            _pack_table(header, offset, *fields)
        self._replays[turn]()

    def _launch(self, fault: torch.Tensor) -> None:
        out, sizes = self._buffers, self._buffers.sizes
        message, groups = out.message, len(sizes.widths)
        shared = (out.counts, out.positions, out.last_tokens, out.query_starts, out.seq_lens)
        by_token = (out.slot_mapping, out.written)
        by_request = (out.state_slots, out.page_ranges, out.page_starts, out.shares_pages)
        arguments = (
            (message.header, message.query_starts, message.seq_lens, message.state_slots),
            out.layouts,
            shared,
            by_token,
            by_request,
            out.pages if len(out.pages) else out.counts,  # a launch takes no empty tensor
            fault,
            sizes.requests,
            sizes.tokens,
            self._page_size,
        )
        self.run(kernels.place_tokens, (sizes.requests, groups), arguments)
        self.run(kernels.gather_pages, (max(sizes.requests, _LEAST_PROGRAMS), groups), arguments)

    @staticmethod
    def run(kernel: Any, grid: tuple[int, int], arguments: Sequence[object]) -> None:
        kernel[grid](*arguments)
