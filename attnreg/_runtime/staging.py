"""Packing one group's metadata into one array, which reaches the device in one copy."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import ConfigError
from attnreg._resolver.plan import Group, Plan
from attnreg._runtime.batch import IntArray, starts_of
from attnreg._runtime.drivers.base import Driver
from attnreg._runtime.padding import Frame
from attnreg._runtime.pages import Pages
from attnreg._runtime.step import HostLengths, Step, StepShape, StepTensors
from attnreg._runtime.upload import Upload
from attnreg._specs.layers import StateSpec
from attnreg._specs.report import Padding

MAX_TABLE_ENTRIES = 2**28


class _Layout(NamedTuple):
    """Where each field lies. Positions come first, so that their address is always the same."""

    positions: slice
    counts: slice
    query_starts: slice
    seq_lens: slice
    page_starts: slice
    slots: slice
    state_slots: slice
    pages: slice


@functools.lru_cache(maxsize=4096)
def _layout(tokens: int, requests: int, has_state: bool) -> _Layout:
    sizes = (tokens, 2, requests + 1, requests, requests + 1, tokens, requests * has_state)
    # Starts are multiples of 16 bytes: kernels are specialised on their pointers' alignment.
    starts = [0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)]
    fields = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    return _Layout._make([*fields, slice(starts[-1], None)])


@dataclass(slots=True)
class Staged:
    """A step's packed metadata, still on the host."""

    step: Step
    packed: npt.NDArray[np.int32]
    device_table: Callable[[], torch.Tensor] | None = None
    split: int = 1


class Stage:
    """One group's metadata buffer, sized once for the largest padded batch and a filler request."""

    def __init__(self, plan: Plan, group: Group, driver: Driver) -> None:
        config = plan.config
        self._page_size, self._driver = plan.page_size, driver
        self._has_state = isinstance(group.spec, StateSpec)
        page = min(plan.kernel_page(offer) for offer in group.served_by.offers)
        tokens, requests = config.step_tokens, config.max_seqs + 1
        longest = max(config.max_seq_len, config.query_len)
        pages = requests * -(-longest // page) + tokens // page + 1
        self._max_pages = 0 if self._has_state else pages
        if self._max_pages > MAX_TABLE_ENTRIES:
            raise ConfigError(
                f"max_seqs x max_seq_len needs a page table of {pages:,} entries, "
                f"past the limit of {MAX_TABLE_ENTRIES:,}"
            )
        size = _layout(tokens, requests, self._has_state).pages.start + self._max_pages
        self.buffer = torch.zeros(size, dtype=torch.int32, device=driver.device)
        self._upload = Upload(self.buffer, driver)
        self._captured_tensors: dict[StepShape, StepTensors] = {}

    def pack_pages(self, frame: Frame, pages: Pages, padding: Padding, kernel_page: int) -> Staged:
        """An attention group's step."""
        split = self._page_size // kernel_page
        ids, starts = pages.ids, pages.starts
        if split > 1:
            ids, starts = _split(pages, -(-frame.lengths.total // kernel_page), split)
        real, padding_starts = len(starts) - 1, None
        if frame.shape.requests > real:
            padding_starts = starts_of(-(-_kv_lens(frame.padding(), padding) // kernel_page))
        extra = 0 if padding_starts is None else padding_starts.item(-1)
        layout, staged = self._pack(frame, padding, max(1, len(ids) + extra))

        packed, page_starts = staged.packed, staged.step.host.page_starts
        slots_end, ids_end = layout.slots.start + len(pages.slots), layout.pages.start + len(ids)
        page_starts[: real + 1] = starts
        packed[layout.slots.start : slots_end] = pages.slots
        packed[layout.pages.start : ids_end] = ids
        if padding_starts is not None:
            page_starts[real:] = padding_starts + len(ids)
            packed[slots_end : layout.slots.stop] = pages.scratch * self._page_size
            packed[ids_end:] = pages.scratch * split
        if pages.device_table is not None:
            staged.device_table, staged.split = self._driver.hand_over(pages.device_table), split
        return staged

    def pack_state(self, frame: Frame, slots: IntArray, padding: Padding, scratch: int) -> Staged:
        """A state group's step."""
        _, staged = self._pack(frame, padding, 0)
        staged.step.host.state_slots[: len(slots)] = slots
        staged.step.host.state_slots[len(slots) :] = scratch
        return staged

    def send(self, staged: Staged) -> None:
        """Queue the copy to the device."""
        self._upload.send(staged.packed)
        if staged.device_table:
            table = staged.device_table()
            tensors, used = staged.step.device, int(staged.step.host.page_starts[-1])
            _look_up(tensors.slots, table, self._page_size)
            _look_up(tensors.pages[:used], table, staged.split)

    def _pack(self, frame: Frame, padding: Padding, num_pages: int) -> tuple[_Layout, Staged]:
        lengths, shape = frame.lengths, frame.shape
        requests, tokens = len(lengths.query), len(lengths.positions)
        layout = _layout(frame.model_tokens, shape.requests, self._has_state)
        packed = np.zeros(layout.pages.start + num_pages, np.int32)
        host = HostLengths(
            packed[layout.query_starts],
            packed[layout.seq_lens],
            packed[layout.page_starts],
            packed[layout.state_slots],
        )
        packed[:tokens] = lengths.positions
        packed[layout.counts.start], packed[layout.counts.start + 1] = requests, tokens
        host.query_starts[: requests + 1] = lengths.query_starts
        host.seq_lens[:requests] = lengths.total
        if shape.requests > requests:
            queries = frame.padding()
            host.query_starts[requests:] = starts_of(queries) + tokens
            host.seq_lens[requests:] = _kv_lens(queries, padding)
        step = Step(shape, requests, tokens, host, self._tensors(shape, layout))
        return layout, Staged(step, packed)

    def _tensors(self, shape: StepShape, layout: _Layout) -> StepTensors:
        if tensors := self._captured_tensors.get(shape):
            return tensors
        buffer = self.buffer
        tensors = StepTensors(
            counts=buffer[layout.counts],
            positions=buffer[: shape.tokens],
            query_starts=buffer[layout.query_starts],
            seq_lens=buffer[layout.seq_lens],
            page_starts=buffer[layout.page_starts],
            pages=buffer.narrow(0, layout.pages.start, self._max_pages),
            slots=buffer.narrow(0, layout.slots.start, shape.tokens),
            state_slots=buffer[layout.state_slots],
        )
        if shape.captured:
            self._captured_tensors[shape] = tensors
        return tensors


def _kv_lens(queries: IntArray, padding: Padding) -> IntArray:
    return queries if padding is Padding.QUERY else queries * 0


def _split(pages: Pages, counts: IntArray, split: int) -> tuple[IntArray, IntArray]:
    """The engine's pages as `counts` kernel pages a request, with their starts."""
    starts = starts_of(counts)
    index = np.arange(starts[-1]) + (pages.starts[:-1] * split - starts[:-1]).repeat(counts)
    return pages.ids[index // split] * split + index % split, starts


def _look_up(places: torch.Tensor, table: torch.Tensor, units_per_page: int) -> None:
    """Turn places in a device table, counted in parts of a page, into places in the cache."""
    pages = table[places // units_per_page]
    torch.add(places % units_per_page, pages, alpha=units_per_page, out=places)
