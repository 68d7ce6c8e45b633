"""Checking a batch's page table, and finding each new token's slot."""

import functools
import itertools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import IntArray, Lengths, host_ints, starts_of
from attnreg._specs.layers import AttentionSpec

Mask: TypeAlias = npt.NDArray[np.bool_]


@dataclass(slots=True)
class Pages:
    """The pages that a batch uses in one group, request after request.

    For a device table, the ids in `ids` and `slots` are places in `device_table`, and the device
    looks the real ones up.

    Attributes:
        starts: Where each request's pages start in `ids`, then their number.
        slots: For each new token, `page * page_size + offset`.
        shared: Whether one request reads a page that another writes in this step.
    """

    ids: IntArray
    starts: IntArray
    slots: IntArray
    shared: bool = False
    device_table: torch.Tensor | None = None


class PageReader:
    """Reads page tables for one group's cache.

    Args:
        num_pages: Ids from 0 up to this are valid.
        scratch: The page that a device table's other ids are sent to.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        page_size: int,
        num_pages: int,
        scratch: int,
        device: torch.device,
    ) -> None:
        self._spec, self._num_pages, self._scratch, self._device = spec, num_pages, scratch, device
        self._page_size = page_size
        # NumPy takes as long to convert a Python number as to compute with a batch of them.
        self._page, self._one = np.array(page_size), np.array(1)

    def read(self, table: object, lengths: Lengths) -> Pages:
        if not lengths.requests:
            return Pages(lengths.total, lengths.query_starts, lengths.total)
        column = lengths.positions // self._page
        counts = lengths.at_last_token(column) + self._one
        starts, width = starts_of(counts), -(-lengths.longest // self._page_size)
        ids, device_table = self._ids(table, counts, width)
        written = ids[column + lengths.by_token(starts[:-1])]
        slots = (written - column) * self._page + lengths.positions
        if device_table is not None:
            if self._spec.window:
                _stand_in(ids, starts, self._outside_window(starts, lengths))
            return Pages(ids, starts, slots, device_table=device_table)

        all_valid = ids.item(ids.argmin()) >= 0 and ids.item(ids.argmax()) < self._num_pages
        freed = None if all_valid else self._freed(ids, starts, lengths)
        may_share = self._reappears(written, ids if freed is None else ids[~freed])
        shared = may_share and self._is_shared(ids, starts, lengths, slots)
        if freed is not None:
            _stand_in(ids, starts, freed)
        return Pages(ids, starts, slots, shared)

    def _ids(
        self, table: object, counts: IntArray, width: int
    ) -> tuple[IntArray, torch.Tensor | None]:
        """The ids in use; or for a device table, their places in a checked copy of it."""
        if isinstance(table, np.ndarray):
            _check_shape(table.shape, table.dtype.kind in "iu", table.dtype, counts, width)
            ids = _used(table, counts, width)
            return ids if ids.dtype == np.int32 else ids.astype(np.int64), None
        if isinstance(table, torch.Tensor):
            places = np.arange(len(counts) * width).reshape(-1, width)
            return _used(places, counts, width), self._mask(table, counts, width)
        return _flatten(table, counts), None

    def _mask(self, table: torch.Tensor, counts: IntArray, width: int) -> torch.Tensor:
        """A flat copy with bad ids sent to the scratch page."""
        is_int = table.dtype in (torch.int32, torch.int64)
        _check_shape(tuple(table.shape), is_int, table.dtype, counts, width)
        if table.device != self._device:
            raise StepError(
                f"page_table is a tensor on {table.device}, not on {self._device}; "
                "give a host table as an array or as lists"
            )
        table = table[:, :width]
        masked = table.where((table >= 0) & (table < self._num_pages), self._scratch)
        return masked.flatten().int()

    def _freed(self, ids: IntArray, starts: IntArray, lengths: Lengths) -> Mask:
        """An engine may free the pages that have left the window, and put -1 in their place."""
        freed: Mask = (ids == -1) & self._outside_window(starts, lengths)
        bad = ((ids < 0) | (ids >= self._num_pages)) & ~freed
        if bad.any():
            at = bad.argmax()
            request = np.searchsorted(starts, at, side="right") - 1
            raise StepError(
                f"page_table[{request}][{at - starts[request]}] is {ids[at]}; "
                f"page ids run from 0 to {self._num_pages - 1}"
            )
        return freed

    def _outside_window(self, starts: IntArray, lengths: Lengths) -> Mask:
        """Which of the batch's pages no new token sees."""
        first, first_seen = lengths.total - lengths.query, np.zeros_like(lengths.total)
        if window := self._spec.window:
            first_seen = first - first % window if self._spec.chunked else first - window + 1
        first_page = starts[:-1] + first_seen // self._page_size
        return np.arange(starts[-1]) < first_page.repeat(np.diff(starts))

    def _reappears(self, written: IntArray, ids: IntArray) -> bool:
        """Whether any page that is written has more than one place in the table."""
        is_written = np.zeros(self._num_pages, bool)
        is_written[written] = True
        return bool(np.count_nonzero(is_written.take(ids)) != np.count_nonzero(is_written))

    def _is_shared(
        self, ids: IntArray, starts: IntArray, lengths: Lengths, slots: IntArray
    ) -> bool:
        """Whether one request reads a page that another writes. Any other repeat is refused."""
        if (slot := _first_repeat(slots)) is not None:
            raise StepError(
                f"page_table puts two new tokens in one slot of page {slot // self._page_size}"
            )
        written = slots // self._page_size
        at_stake = np.isin(ids, written) & ~self._outside_window(starts, lengths)
        requests = np.arange(len(starts) - 1).repeat(np.diff(starts))
        if (pair := _first_repeat((requests * self._num_pages + ids)[at_stake])) is not None:
            request, page = divmod(pair, self._num_pages)
            raise StepError(f"page_table[{request}] has page {page} twice; has it too few pages?")
        return _first_repeat(ids[at_stake]) is not None


def _first_repeat(values: IntArray) -> int | None:
    ordered = np.sort(values)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if len(repeats) else None


def _stand_in(ids: IntArray, starts: IntArray, unseen: Mask) -> None:
    """Put each request's last page in the place of those that it no longer sees.

    A kernel's tile may still reach into one and weigh it by zero, so it must be finite. The
    scratch page, where padding lands, need not be.
    """
    np.copyto(ids, ids[starts[1:] - 1].repeat(np.diff(starts)), where=unseen)


def _used(table: IntArray, counts: IntArray, width: int) -> IntArray:
    """The first `counts` entries of each row, end to end."""
    return table[:, :width][_prefix_masks(width)[counts]]


@functools.lru_cache(maxsize=64)
def _prefix_masks(width: int) -> Mask:
    """Row `n` is true in its first `n` places. All rows are windows on one short array."""
    return np.lib.stride_tricks.sliding_window_view(np.arange(2 * width) < width, width)[::-1]


def _flatten(rows: object, counts: IntArray) -> IntArray:
    if not isinstance(rows, list | tuple) or len(rows) != len(counts):
        raise StepError(f"page_table must have a row for each of the {len(counts)} requests")
    try:
        sizes = np.fromiter(map(len, rows), np.int64, len(counts))
    except TypeError:
        raise StepError("each row of page_table must be a list of page ids") from None
    if (short := sizes < counts).any():
        request = short.argmax()
        raise _too_few_pages(request, sizes[request], counts[request])
    used = itertools.chain.from_iterable(map(itertools.islice, rows, counts.tolist()))
    return host_ints("each row of page_table", list(used))


def _check_shape(
    shape: tuple[int, ...], is_int: bool, dtype: object, counts: IntArray, width: int
) -> None:
    if not is_int or len(shape) != 2 or shape[0] != len(counts):
        raise StepError(
            f"page_table must be integers with a row for each of the {len(counts)} requests, "
            f"not {dtype} of shape {shape}"
        )
    if shape[1] < width:
        raise _too_few_pages(counts.argmax(), shape[1], width)


def _too_few_pages(request: object, given: object, needed: object) -> StepError:
    return StepError(f"page_table[{request}] has {given} pages; the request needs {needed}")
