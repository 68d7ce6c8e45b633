"""Deriving a step's metadata on a CUDA device: three kernels, replayed in a graph.

The step's sizes and the addresses of its tables and inputs travel as data. So the kernels can open
any full graph, whose launch is then a step's only call to CUDA. Other steps replay them alone.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from attnreg._contract.driver import Driver
from attnreg._metadata import kernels, receive, records, tree_kernels
from attnreg._metadata.batch import CheckedBatch, DeviceDrafts
from attnreg._metadata.buffers import MetadataBuffers
from attnreg._metadata.faults import FaultLog
from attnreg._metadata.input_buffer import InputBuffer, InputValues, Source
from attnreg._metadata.layout import GroupLayout
from attnreg._metadata.padding import PaddedShape
from attnreg._metadata.pinned import TURNS, PinnedRing
from attnreg._metadata.trees import Pages
from attnreg._resolver.memory import HEADER_FIELDS, INPUT_FIELDS

_pack_step = struct.Struct(f"{len(records.STEP_FIELDS)}q").pack_into
_pack_extras = struct.Struct(f"{len(records.EXTRA_FIELDS)}q").pack_into
_pack_table = struct.Struct(f"{len(records.TABLE_FIELDS)}q").pack_into
_pack_copy = struct.Struct(f"{len(receive.COPY_FIELDS)}q").pack_into
_RECORD_BYTES, _COPY_BYTES = 8 * HEADER_FIELDS, 8 * len(receive.COPY_FIELDS)
# With fewer requests than this, several programs share each one's row of the table.
_LEAST_PROGRAMS = 512
# Inputs past these limits are left to torch, whose copies are faster when they are large.
_MOST_COPIES, _MOST_COPIED_BYTES = 8 * INPUT_FIELDS // _COPY_BYTES, 2**22
_UNITS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


class FusedPathMover:
    """Does what `TorchPathMover` does, in one launch for all layers."""

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[GroupLayout],
        pages: Pages,
        faults: FaultLog,
    ) -> None:
        self._buffers, self._faults, self._page_size = buffers, faults, pages[0][1].shape[1]
        spans = [[n * t.itemsize for n in (*t.stride()[:3], t.shape[3])] for _, t in pages]
        addresses = [tensor.data_ptr() for _, tensor in pages]
        self._unit = unit = math.gcd(8, *addresses, *(size for each in spans for size in each))
        rows = [
            (group, t.data_ptr(), *(size // unit for size in strides), t.shape[2], width // unit)
            for (group, t), (*strides, width) in zip(pages, spans, strict=True)
        ]
        self._tensors = torch.tensor(rows, dtype=torch.int64, device=buffers.counts.device)
        self._launch(self._tensors.new_full((1,), -1), 0)  # compiles it, and moves nothing

    def __call__(self, batch: CheckedBatch, nodes: torch.Tensor, fault_at: int) -> None:
        self._launch(nodes, fault_at)

    def _launch(self, nodes: torch.Tensor, fault_at: int) -> None:
        out = self._buffers
        FusedDerivation.launch(
            tree_kernels.move_paths,
            (len(nodes), len(self._tensors)),
            (
                *_address(nodes),
                self._tensors,
                (out.query_starts, out.parents, out.written),
                self._faults.words,
                fault_at,
                out.sizes.tokens,
                self._page_size,
                out.sizes.tree,
                _UNITS[self._unit],
            ),
        )


class FusedDerivation:
    """Does what `TorchDerivation` does. The device keeps its own count of the ring's turns."""

    PathMover = FusedPathMover

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[Sequence[GroupLayout]],
        page_size: int,
        ring: PinnedRing,
        faults: FaultLog,
        driver: Driver,
    ) -> None:
        self._buffers, self._page_size, self._ring, self._faults = buffers, page_size, ring, faults
        self._rows = buffers.message.rows.data_ptr()
        self._table_starts = buffers.message.table_starts.data_ptr()
        self._headers = [each.numpy().data for each in ring.messages]
        self._copies_at = _RECORD_BYTES * (1 + len(layouts[0]))
        self._last_turn, self._has_had_extras = 0, False
        self._device_turn: int | None = None
        fields = torch.tensor(layouts, dtype=torch.int64, device="cpu")
        buffers.layouts[..., : fields.shape[-1]] = fields
        with driver.capturing():
            self._launch()  # compiles them; no request has arrived, so it is harmless
            driver.begin()
            self._launch()
            self._replay = driver.end().replay

    def for_graph(self) -> Callable[[], None] | None:
        """A call that derives the last step again, for a capture to record."""
        self._buffers.turn.fill_(self._last_turn)
        self._device_turn = None
        return self._launch

    def for_next_pass(self) -> Callable[[], None] | None:
        self._advance(of=torch.zeros_like(self._buffers.message.header))  # compiles it
        return self._launch_next_pass

    def __call__(
        self,
        turn: int,
        batch: CheckedBatch,
        padded: PaddedShape,
        tables: Sequence[torch.Tensor | None],
        drafts: DeviceDrafts | None,
        inputs: InputValues,
        replay: Callable[[], object] | None,
    ) -> None:
        """Queue the work for this turn's message: alone, or by replaying a graph that holds it."""
        header, (shape, model_tokens, model_requests, ragged) = self._headers[turn], padded
        copies, next_turn = 0, (turn + 1) % TURNS
        for target, source in inputs:
            if target.by_request:
                copies += self._copy(header, copies, target, source, batch.requests, model_requests)
            else:
                copies += self._copy(header, copies, target, source, batch.tokens, model_tokens)
        _pack_step(
            header,
            0,
            turn,
            next_turn,
            copies,
            batch.requests,
            batch.tokens,
            shape.requests,
            shape.tokens,
            model_requests,
            model_tokens,
            shape.decode and shape.max_query_len,
            shape.decode or ragged,
            batch.on_scratch,
        )
        # These fields stay zero until a step has any of them, which spares plain steps their cost.
        if drafts or self._has_had_extras or batch.slot_mapping is not None:
            self._send_extras(header, batch, drafts or DeviceDrafts())
        offset, rows = 0, 0 if batch.rows is None else self._rows
        for table in tables:
            offset += _RECORD_BYTES
            if table is None:
                continue
            if len(steps := table.stride()) == 2:
                _pack_table(header, offset, table.data_ptr(), table.itemsize, *steps, rows)
            else:  # from the host: where a request's ids start serves as its row
                _pack_table(header, offset, table.data_ptr(), 4, 1, 1, self._table_starts)

        if self._device_turn != turn:
            self._buffers.turn.fill_(turn)
        self._last_turn, self._device_turn = turn, None  # unknown, if the launch is interrupted
        (replay or self._replay)()
        self._device_turn = next_turn

    def _send_extras(self, header: Any, batch: CheckedBatch, drafts: DeviceDrafts) -> None:
        rejected, parents, held, advance = drafts
        state = (0, 0) if held is None else (held.data_ptr(), held.stride(0))
        own = (*_address(batch.device_seq_lens), *_address(batch.slot_mapping))
        fields = (*own, *_address(rejected), *_address(parents), *state, advance)
        _pack_extras(header, 8 * len(records.STEP_FIELDS), *fields)
        self._has_had_extras = True

    def _copy(
        self, header: Any, index: int, target: InputBuffer, source: Source, real: int, padded: int
    ) -> bool:
        """Leave an input to the kernels and say so, or else fill it with torch, at more cost."""
        size, end, bits = real * target.row_bytes, padded * target.row_bytes, target.padding_bits
        address = None
        if index < _MOST_COPIES and end <= _MOST_COPIED_BYTES and not (size | end) % 4:
            if type(source) is torch.Tensor and source.is_contiguous():
                address = source.data_ptr()
            elif isinstance(source, np.ndarray):
                address = self._ring.stage(source).data_ptr()
        if address is None or address % 4 or bits is None:
            target.fill(source, real, padded, self._ring)
            return False
        offset = self._copies_at + index * _COPY_BYTES
        _pack_copy(header, offset, address, target.address, size // 4, end // 4, bits)
        return True

    def _launch(self) -> None:
        out, counts = self._buffers, self._buffers.write_counts
        self.launch(
            receive.receive,
            (receive.PROGRAMS, 1),
            (self._ring.memory, out.turn, out.received, len(out.received), counts, counts.numel()),
        )
        self._derive()

    def _launch_next_pass(self) -> None:
        self._advance(of=self._buffers.message.header)
        self._derive()

    def _advance(self, of: torch.Tensor) -> None:
        counts = self._buffers.write_counts
        self.launch(receive.advance, (receive.PROGRAMS, 1), (of, counts, counts.numel()))

    def _derive(self) -> None:
        out, sizes = self._buffers, self._buffers.sizes
        message, groups, counts = out.message, len(sizes.widths), out.write_counts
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
            out.turn,
            self._faults.words,
            sizes.requests,
            sizes.tokens,
            counts.shape[-1],
            self._page_size,
        )
        trees = (out.parents, out.tree_mask) if sizes.tree else (out.counts, out.counts)
        self.launch(kernels.place_tokens, (sizes.requests, groups), (*arguments, trees, sizes.tree))
        self.launch(kernels.gather_pages, (max(sizes.requests, _LEAST_PROGRAMS), groups), arguments)

    @staticmethod
    def launch(kernel: Any, grid: tuple[int, int], arguments: Sequence[object]) -> None:
        kernel[grid](*arguments, enable_fp_fusion=False)  # Triton 3.9 warns unless it is told


def _address(values: torch.Tensor | None) -> tuple[int, int]:
    """Where they lie, and the size of each."""
    return (0, 0) if values is None else (values.data_ptr(), values.itemsize)
