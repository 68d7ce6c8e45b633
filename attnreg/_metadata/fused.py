"""Deriving a step's metadata on a CUDA device: three kernels, replayed as a graph.

The step's sizes and the addresses of its tables and inputs travel as data, so that one graph
serves every step, and launching it is the host's only call to CUDA.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from attnreg._contract.driver import Driver
from attnreg._metadata import kernels, receive
from attnreg._metadata.batch import CheckedBatch
from attnreg._metadata.buffers import MetadataBuffers
from attnreg._metadata.faults import FaultLog
from attnreg._metadata.input_buffer import InputBuffer, InputValues, Source
from attnreg._metadata.layout import GroupLayout
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.pinned import PinnedRing
from attnreg._resolver.memory import HEADER_FIELDS

_pack_step = struct.Struct(f"{len(kernels.STEP_FIELDS)}q").pack_into
_pack_table = struct.Struct(f"{len(kernels.TABLE_FIELDS)}q").pack_into
_COPY = struct.Struct(f"{len(receive.COPY_FIELDS)}q")
# With fewer requests than this, several programs share each one's row of the table.
_LEAST_PROGRAMS = 512
# Inputs past these limits are left to torch, whose copies are faster when they are large.
_MOST_COPIES, _MOST_COPIED_BYTES = 16, 2**20


class FusedDerivation:
    """Does what `TorchDerivation` does. Each turn of the ring has a graph that reads its memory."""

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[Sequence[GroupLayout]],
        page_size: int,
        ring: PinnedRing,
        faults: FaultLog,
        driver: Driver,
    ) -> None:
        self._buffers, self._page_size, self._ring = buffers, page_size, ring
        messages = ring.messages
        self._rows, self._table_starts = (
            each.data_ptr() for each in (buffers.message.rows, buffers.message.table_starts)
        )
        copy_lists = (
            driver.host_buffer(len(messages) * _MOST_COPIES * _COPY.size)
            .view(torch.int64)
            .view(len(messages), -1)
        )
        self._headers = [each.numpy().data for each in messages]
        self._copies = [each.numpy().data for each in copy_lists]
        fields = torch.tensor(layouts, dtype=torch.int64, device="cpu")
        buffers.layouts[..., : fields.shape[-1]] = fields
        self._replays: list[Callable[[], None]] = []
        with driver.capturing():
            # This compiles them. No request has arrived, so it is harmless.
            self._launch(messages[0], copy_lists[0], faults.words)
            for turn, message in enumerate(messages):
                driver.begin()
                self._launch(message, copy_lists[turn], faults.words[turn:])
                self._replays.append(driver.end().replay)

    def __call__(
        self,
        turn: int,
        batch: CheckedBatch,
        padded: PaddedShape,
        tables: Sequence[torch.Tensor | None],
        inputs: InputValues,
    ) -> None:
        """Queue the work for the message of this turn."""
        header, (shape, model_tokens, model_requests) = self._headers[turn], padded
        copies = 0
        for target, source in inputs:
            if target.by_request:
                copies += self._copy(turn, copies, target, source, batch.requests, model_requests)
            else:
                copies += self._copy(turn, copies, target, source, batch.tokens, model_tokens)
        lens, slots = batch.device_seq_lens, batch.slot_mapping
        _pack_step(
            header,
            0,
            copies,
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
        offset, rows = 0, 0 if batch.rows is None else self._rows
        for table in tables:
            offset += 8 * HEADER_FIELDS
            if table is None:
                continue
            if len(strides := table.stride()) == 2:
                _pack_table(header, offset, table.data_ptr(), table.itemsize, *strides, rows)
            else:  # from the host: where a request's ids start serves as its row
                _pack_table(header, offset, table.data_ptr(), 4, 1, 1, self._table_starts)
        self._replays[turn]()

    def _copy(
        self, turn: int, index: int, target: InputBuffer, source: Source, real: int, padded: int
    ) -> bool:
        """Leave an input to the graph and say so, or else fill it with torch, at more cost."""
        size, end, bits = real * target.row_bytes, padded * target.row_bytes, target.padding_bits
        address = None
        if index < _MOST_COPIES and end <= _MOST_COPIED_BYTES and not (size | end) % 4:
            if isinstance(source, np.ndarray):
                address = self._ring.stage(source).data_ptr()
            elif type(source) is torch.Tensor and source.is_contiguous():
                address = source.data_ptr()
        if address is None or address % 4 or bits is None:
            target.fill(source, real, padded, self._ring)
            return False
        fields = address, target.address, size // 4, end // 4, bits
        _COPY.pack_into(self._copies[turn], index * _COPY.size, *fields)
        return True

    def _launch(self, pinned: torch.Tensor, copies: torch.Tensor, fault: torch.Tensor) -> None:
        out, sizes = self._buffers, self._buffers.sizes
        message, groups = out.message, len(sizes.widths)
        counts = out.write_counts
        self.launch(
            receive.receive,
            (receive.PROGRAMS, 1),
            (pinned, out.received, len(pinned), copies, counts, counts.numel()),
        )
        shared = (out.counts, out.positions, out.last_tokens, out.query_starts, out.seq_lens)
        by_token = (out.slot_mapping, out.written, counts)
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
            counts.shape[-1],
            self._page_size,
        )
        self.launch(kernels.place_tokens, (sizes.requests, groups), arguments)
        self.launch(kernels.gather_pages, (max(sizes.requests, _LEAST_PROGRAMS), groups), arguments)

    @staticmethod
    def launch(kernel: Any, grid: tuple[int, int], arguments: Sequence[object]) -> None:
        kernel[grid](*arguments, enable_fp_fusion=False)  # Triton 3.9 warns unless it is told
