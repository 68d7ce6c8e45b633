"""Checking a page table that comes as lists or as an array."""

import functools
import itertools
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, HostTable, IntArray
from attnreg._metadata.layout import GroupLayout
from attnreg._metadata.lengths import check_bounds, host_ints, starts_of

Mask: TypeAlias = npt.NDArray[np.bool_]


class HostTableReader:
    """Reads the host tables of one batch. A table that groups have in common is read once."""

    def __init__(self, batch: CheckedBatch, page_size: int) -> None:
        self._batch, self._page_size = batch, page_size
        self._width = -(-batch.max_seq_len // page_size)
        self._counts = (batch.seq_lens + (page_size - 1)) // page_size
        self._starts = starts_of(self._counts)
        self._read: dict[int, tuple[HostTable, int]] = {}

    def read(self, given: object, layout: GroupLayout) -> HostTable:
        """The ids in use, once they are known to be valid for this group."""
        limit = layout.size if self._batch.on_scratch else layout.capacity
        if id(given) not in self._read:
            table = HostTable(self._ids(given), self._starts)
            self._read[id(given)] = table, self._plain_bound(table.ids, limit)
        table, bound = self._read[id(given)]
        if bound > limit:
            self._check_closely(table.ids, layout, limit)
        return table

    def _ids(self, table: object) -> IntArray:
        rows, counts = self._batch.rows, self._counts
        if isinstance(table, np.ndarray):
            if table.dtype.kind not in "iu":
                raise StepError(f"page_table must be integers, not {table.dtype}")
            check_table(table.shape, self._batch, self._width)
            used = table[:, : self._width] if rows is None else table[rows, : self._width]
            ids = used[_prefix_masks(self._width)[counts]]
            return ids if ids.dtype == np.int32 else ids.astype(np.int64)
        if not isinstance(table, list | tuple) or (rows is None and len(table) != len(counts)):
            raise StepError(f"page_table must have a row for each of the {len(counts)} requests")
        if rows is not None:
            check_bounds("rows", rows, 0, len(table) - 1)
            table = [table[row] for row in rows.tolist()]
        try:
            sizes = np.fromiter(map(len, table), np.int64, len(counts))
        except TypeError:
            raise StepError("each row of page_table must be a list of page ids") from None
        if (short := sizes < counts).any():
            request = int(short.argmax())
            raise _too_few_pages(self._batch, request, sizes[request], counts[request])
        used_ids = itertools.chain.from_iterable(map(itertools.islice, table, counts.tolist()))
        return host_ints("each row of page_table", list(used_ids))

    def _plain_bound(self, ids: IntArray, limit: int) -> int:
        """A bound on the ids, if none is negative and no written page is listed twice.

        That is nearly every table. Any other gets a bound that no cache meets.
        """
        bound: int = ids.item(ids.argmax()) + 1
        if ids.item(ids.argmin()) < 0 or bound > limit:
            return 2**63
        is_written = np.zeros(bound, bool)
        is_written.put(ids.take(self._written_places()), True)
        is_plain = np.count_nonzero(is_written.take(ids)) == np.count_nonzero(is_written)
        return bound if is_plain else 2**63

    def _written_places(self) -> IntArray:
        """For each new token, where its page is among the ids."""
        if self._batch.max_query_len == 1:
            return self._starts[1:] - 1
        return self._by_token(self._starts[:-1]) + self._positions() // self._page_size

    def _by_token(self, by_request: IntArray) -> IntArray:
        return by_request.repeat(np.diff(self._batch.query_starts))

    def _positions(self) -> IntArray:
        batch = self._batch
        return np.arange(batch.tokens) + self._by_token(batch.seq_lens - batch.query_starts[1:])

    def _check_closely(self, ids: IntArray, layout: GroupLayout, limit: int) -> None:
        """Pages that have left the window may hold anything, and requests may share pages."""
        batch, starts, page_size = self._batch, self._starts, self._page_size
        ids, requests = ids.astype(np.int64), np.arange(batch.requests).repeat(self._counts)
        first_pages = layout.first_seen(batch.seq_lens - np.diff(batch.query_starts)) // page_size
        columns = np.arange(len(ids)) - starts[requests]
        is_seen = columns >= first_pages[requests]
        if (bad := is_seen & ((ids < 0) | (ids >= limit))).any():
            at = bad.argmax()
            raise StepError(
                f"page_table[{_row(batch, requests[at])}][{columns[at]}] is {ids[at]}; "
                f"page ids run from 0 to {limit - 1}"
            )
        written = ids[self._written_places()]
        if (slot := _first_repeat(written * page_size + self._positions() % page_size)) is not None:
            raise StepError(
                f"page_table puts two new tokens in one slot of page {slot // page_size}"
            )
        at_stake = is_seen & np.isin(ids, written)
        if (pair := _first_repeat((requests * limit + ids)[at_stake])) is not None:
            request, page = divmod(pair, limit)
            raise StepError(
                f"page_table[{_row(batch, request)}] has page {page} twice; has it too few pages?"
            )
        batch.shares_pages |= _first_repeat(ids[at_stake]) is not None


def check_table(shape: tuple[int, ...], batch: CheckedBatch, width: int) -> None:
    """Check all that can be known of an array or a tensor without reading it."""
    if len(shape) != 2:
        raise StepError(f"page_table must have two dimensions; its shape is {tuple(shape)}")
    if batch.rows is None and shape[0] != batch.requests:
        raise StepError(
            f"page_table must have a row for each of the {batch.requests} requests, unless `rows` "
            f"says which is whose; its shape is {tuple(shape)}"
        )
    if batch.rows is not None and batch.last_row >= shape[0]:
        check_bounds("rows", batch.rows, 0, shape[0] - 1)
    if shape[1] < width:
        raise _too_few_pages(batch, int(batch.seq_lens.argmax()), shape[1], width)


def _row(batch: CheckedBatch, request: int) -> int:
    return request if batch.rows is None else int(batch.rows[request])


def _too_few_pages(batch: CheckedBatch, request: int, given: object, needed: object) -> StepError:
    return StepError(
        f"page_table[{_row(batch, request)}] has {given} pages; the request needs {needed}"
    )


def _first_repeat(values: IntArray) -> int | None:
    ordered = np.sort(values)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if len(repeats) else None


@functools.lru_cache(maxsize=64)
def _prefix_masks(width: int) -> Mask:
    """Row `n` is true in its first `n` places. All rows are windows on one short array."""
    return np.lib.stride_tricks.sliding_window_view(np.arange(2 * width) < width, width)[::-1]
