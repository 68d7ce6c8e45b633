"""Checking the integers that the host gives for each request."""

import struct
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray
from attnreg._specs.config import Config

_Queries: TypeAlias = tuple[IntArray, IntArray, int, int, int]
"""Query lengths, with their starts, sum, minimum and maximum."""


class LengthChecker:
    """Holds a batch's lengths and rows against the config's limits."""

    def __init__(self, config: Config) -> None:
        self._max_seqs, self._max_tokens = config.max_seqs, config.step_tokens
        self._max_seq_len, self._query_len = config.max_seq_len, config.query_len
        # From one decode to the next, query lengths and rows seldom change.
        self._last_queries: tuple[object, _Queries] = None, self._queries(np.zeros(0, np.int32))
        self._last_rows: tuple[object, tuple[IntArray, int]] = None, (np.zeros(0, np.int32), 0)

    def check(self, query_lens: object, computed_lens: object) -> CheckedBatch:
        given = _flat_ints("query_lens", query_lens)
        requests, key, (last_key, queries) = len(given), _contents(given), self._last_queries
        computed = _flat_ints("computed_lens", computed_lens, requests)
        if key != last_key:
            self._last_queries = key, (queries := self._queries(given))
        query, starts, tokens, shortest, longest = queries
        if not requests:
            return CheckedBatch(0, 0, starts, query, 1, 0, 0, True)

        least, most = check_bounds("computed_lens", computed, 0, self._max_seq_len)
        seq_lens = computed + query
        max_seq_len = most + longest if shortest == longest else seq_lens.item(seq_lens.argmax())
        if max_seq_len > self._max_seq_len:
            raise StepError(
                f"computed_lens + query_lens is {max_seq_len} for request {seq_lens.argmax()}; "
                f"max_seq_len is {self._max_seq_len}"
            )
        if tokens > self._max_tokens:
            raise StepError(f"query_lens add up to {tokens}; max_tokens is {self._max_tokens}")
        may_decode = least > 0 and longest <= self._query_len
        decode = may_decode and shortest == self._query_len
        ragged, past = may_decode and not decode, most > 0
        return CheckedBatch(
            requests, tokens, starts, seq_lens, shortest, longest, max_seq_len, decode, ragged, past
        )

    def _queries(self, given: IntArray) -> _Queries:
        if len(given) > self._max_seqs:
            raise StepError(f"query_lens has {len(given)} requests; max_seqs is {self._max_seqs}")
        bounds = check_bounds("query_lens", given, 1, self._max_seq_len) if len(given) else (1, 0)
        starts = starts_of(query := given.astype(np.int32))
        return query, starts.astype(np.int32), starts.item(-1), *bounds

    def rows(self, given: object, requests: int) -> tuple[IntArray, int]:
        """A copy of a batch's `rows`, and the largest."""
        rows, (last_key, checked) = _flat_ints("rows", given, requests), self._last_rows
        if (key := _contents(rows)) != last_key:
            largest = check_bounds("rows", rows, 0, 2**31 - 1)[1] if requests else 0
            self._last_rows = key, (checked := (rows.astype(np.int32), largest))
        return checked


def _contents(values: IntArray) -> object:
    return values.dtype, values.tobytes()


def starts_of(counts: IntArray) -> IntArray:
    """Where each run starts when runs of these lengths are laid end to end, and then the end."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=starts[1:])
    return starts


def host_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    """A new int64 array of one value a request."""
    return _flat_ints(field, values, requests).astype(np.int64)


def _flat_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    array = values if isinstance(values, np.ndarray) else _as_array(field, values)
    kind = array.dtype.kind
    if array.ndim != 1 or (kind not in "iu" and array.size):
        raise StepError(
            f"{field} must be a flat list of integers, not {array.dtype} of shape {array.shape}"
        )
    if requests is not None and len(array) != requests:
        raise StepError(f"{field} has {len(array)} entries for {requests} requests")
    return array if kind == "i" else array.astype(np.int64)


def _as_array(field: str, values: object) -> npt.NDArray[Any]:
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise StepError(f"{field} must be on the host: reading it from {values.device} would stall")
    if isinstance(values, list) and values and type(values[0]) is int:
        try:  # in a quarter of the time that NumPy takes
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        except struct.error:
            pass
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise StepError(f"{field} must be a flat list of integers: {error}") from None


def check_bounds(field: str, values: IntArray, least: int, most: int) -> tuple[int, int]:
    """The smallest and the largest value."""
    # On arrays this small, argmin and argmax take a fifth of the time of min and max.
    low, high = values.item(values.argmin()), values.item(values.argmax())
    if low < least or high > most:
        request = values.argmin() if low < least else values.argmax()
        raise StepError(f"{field}[{request}] is {values[request]}, outside {least} to {most}")
    return low, high
