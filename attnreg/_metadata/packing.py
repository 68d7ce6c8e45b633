"""Packing one group's metadata into one array, which reaches the device in one copy."""

import abc
import functools
import itertools
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from attnreg._metadata.batch import IntArray, Lengths, starts_of
from attnreg._metadata.padding import Frame
from attnreg._metadata.pages import Pages
from attnreg._specs.report import Padding

Packed: TypeAlias = npt.NDArray[np.int32]
Place = TypeVar("Place")


class Layout(NamedTuple):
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
def layout_of(tokens: int, requests: int, has_state: bool) -> Layout:
    sizes = (tokens, 2, requests + 1, requests, requests + 1, tokens, requests * has_state)
    # Starts are multiples of 16 bytes: kernels are specialised on their pointers' alignment.
    starts = [0, *itertools.accumulate(-(-size // 4) * 4 for size in sizes)]
    fields = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    return Layout._make([*fields, slice(starts[-1], None)])


class Form(abc.ABC, Generic[Place]):
    """The packed metadata of steps with one frame, complete but for the real requests."""

    def __init__(self, frame: Frame, padding: Padding, has_state: bool) -> None:
        shape, requests, tokens = frame.shape, frame.requests, frame.tokens
        self.frame = frame
        self.layout = layout = layout_of(frame.model_tokens, shape.requests, has_state)
        self._blank = blank = np.zeros(layout.pages.start, np.int32)
        blank[layout.counts] = requests, tokens
        if shape.requests > requests:
            queries = frame.padding()
            blank[layout.query_starts][requests:] = starts_of(queries) + tokens
            blank[layout.seq_lens][requests:] = queries if padding is Padding.QUERY else 0
        self._positions = _first(tokens, layout.positions)
        self._query_starts = _first(requests + 1, layout.query_starts)
        self._seq_lens = _first(requests, layout.seq_lens)

    @abc.abstractmethod
    def fill(self, lengths: Lengths, place: Place, /) -> Packed:
        """A new array, with the batch's lengths and its place in the cache."""

    def _with_lengths(self, packed: Packed, lengths: Lengths) -> Packed:
        packed[self._positions] = lengths.positions
        packed[self._query_starts] = lengths.query_starts
        packed[self._seq_lens] = lengths.total
        return packed


class StateForm(Form[IntArray]):
    """A state group's form. Padding gets the slot `scratch`."""

    def __init__(self, frame: Frame, padding: Padding, scratch: int) -> None:
        super().__init__(frame, padding, has_state=True)
        self._blank[self.layout.state_slots] = scratch
        self._slots = _first(frame.requests, self.layout.state_slots)

    def fill(self, lengths: Lengths, slots: IntArray) -> Packed:
        packed = self._blank.copy()
        packed[self._slots] = slots
        return self._with_lengths(packed, lengths)


class PagesForm(Form[Pages]):
    """An attention group's form. Padding gets the page `scratch`."""

    def __init__(
        self, frame: Frame, padding: Padding, scratch: int, page_size: int, kernel_page: int
    ) -> None:
        super().__init__(frame, padding, has_state=False)
        layout, requests = self.layout, frame.requests
        self._kernel_page, self._split = kernel_page, page_size // kernel_page
        self._blank[layout.slots] = scratch * page_size
        self._slots = _first(frame.tokens, layout.slots)
        self._page_starts = _first(requests + 1, layout.page_starts)
        self._later_starts = slice(self._page_starts.stop, layout.page_starts.stop)
        self._scratch_page, self._padding_pages = scratch * self._split, 0
        if frame.shape.requests > requests:
            counts = -(-self._blank[layout.seq_lens][requests:] // kernel_page)
            self._padding_starts = np.add.accumulate(counts)
            # With no request at all, a kernel may still load the first id.
            self._padding_pages = max(1, self._padding_starts.item(-1))

    def fill(self, lengths: Lengths, pages: Pages) -> Packed:
        ids, starts = (
            (pages.ids, pages.starts) if self._split == 1 else self._in_kernel_pages(lengths, pages)
        )
        start = len(self._blank)
        end = start + len(ids)
        packed = np.empty(end + self._padding_pages, np.int32)
        packed[:start] = self._blank
        packed[start:end] = ids
        packed[self._slots] = pages.slots
        packed[self._page_starts] = starts
        if self._padding_pages:
            packed[self._later_starts] = self._padding_starts + len(ids)
            packed[end:] = self._scratch_page
        return self._with_lengths(packed, lengths)

    def _in_kernel_pages(self, lengths: Lengths, pages: Pages) -> tuple[IntArray, IntArray]:
        """The engine's pages as kernel pages, with each request's start."""
        counts, split = -(-lengths.total // self._kernel_page), self._split
        starts = starts_of(counts)
        index = np.arange(starts[-1]) + (pages.starts[:-1] * split - starts[:-1]).repeat(counts)
        return pages.ids[index // split] * split + index % split, starts


def _first(count: int, field: slice) -> slice:
    return slice(field.start, field.start + count)
