"""Checking the integers that the host gives for each request."""

import functools
import struct
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray
from attnreg._specs.config import Config


def check_lengths(query_lens: object, computed_lens: object, config: Config) -> CheckedBatch:
    """A batch's lengths, held against the config's limits."""
    given = _flat_ints("query_lens", query_lens)
    requests = len(given)
    seq_lens = host_ints("computed_lens", computed_lens, requests)
    if requests > config.max_seqs:
        raise StepError(f"query_lens has {requests} requests; max_seqs is {config.max_seqs}")
    if not requests:
        return CheckedBatch(0, 0, np.zeros(1, np.int32), seq_lens, 1, 0, 0, True)

    limit = config.max_seq_len
    shortest, longest = check_bounds("query_lens", given, 1, limit)
    least_computed, most_computed = check_bounds("computed_lens", seq_lens, 0, limit)
    if shortest == longest:
        (query, starts), tokens = _even_queries(requests, longest), requests * longest
        seq_lens += query
        max_seq_len = most_computed + longest
    else:
        query = given.astype(np.int64)
        starts = starts_of(query)
        seq_lens += query
        tokens, max_seq_len = starts.item(-1), seq_lens.item(seq_lens.argmax())
    if max_seq_len > limit:
        raise StepError(
            f"computed_lens + query_lens is {max_seq_len} for request {seq_lens.argmax()}; "
            f"max_seq_len is {limit}"
        )
    if tokens > config.step_tokens:
        raise StepError(f"query_lens add up to {tokens}; max_tokens is {config.step_tokens}")
    query_len = config.query_len
    may_decode = least_computed > 0 and longest <= query_len
    decode, ragged = may_decode and shortest == query_len, may_decode and shortest < query_len
    return CheckedBatch(
        requests, tokens, starts, seq_lens, shortest, longest, max_seq_len, decode, ragged
    )


@functools.lru_cache(maxsize=256)
def _even_queries(requests: int, length: int) -> tuple[IntArray, IntArray]:
    """Query lengths that are all equal, and their starts. Those of decodes repeat."""
    query = np.full(requests, length, np.int64)
    return query, starts_of(query).astype(np.int32)


def check_rows(given: object, requests: int) -> tuple[IntArray, int]:
    """A copy of a batch's `rows`, and the largest."""
    rows = _flat_ints("rows", given, requests)
    return rows.astype(np.int32), check_bounds("rows", rows, 0, 2**31 - 1)[1] if requests else 0


def starts_of(counts: IntArray) -> IntArray:
    """Where each run starts when runs of these lengths are laid end to end, and then the end."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=starts[1:])
    return starts


def host_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    """A new int64 array of one value a request."""
    return _flat_ints(field, values, requests).astype(np.int64)


def _flat_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    array = values if isinstance(values, np.ndarray) else _as_array(field, values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise StepError(
            f"{field} must be a flat list of integers, not {array.dtype} of shape {array.shape}"
        )
    if requests is not None and len(array) != requests:
        raise StepError(f"{field} has {len(array)} entries for {requests} requests")
    return array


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
    except (TypeError, ValueError) as error:
        raise StepError(f"{field} must be a flat list of integers: {error}") from None


def check_bounds(field: str, values: IntArray, least: int, most: int) -> tuple[int, int]:
    """The smallest and the largest value."""
    # On arrays this small, argmin and argmax take a fifth of the time of min and max.
    low, high = values.item(values.argmin()), values.item(values.argmax())
    if low < least or high > most:
        request = values.argmin() if low < least else values.argmax()
        raise StepError(f"{field}[{request}] is {values[request]}, outside {least} to {most}")
    return low, high
