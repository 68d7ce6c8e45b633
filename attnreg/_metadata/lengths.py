"""Checking the integers that the host gives for each request."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray
from attnreg._specs.config import Config


def check_lengths(query_lens: object, computed_lens: object, config: Config) -> CheckedBatch:
    """A batch's lengths, held against the config's limits."""
    given = host_ints("query_lens", query_lens)
    requests = len(given)
    seq_lens = host_ints("computed_lens", computed_lens, requests)
    if requests > config.max_seqs:
        raise StepError(f"query_lens has {requests} requests; max_seqs is {config.max_seqs}")
    if not requests:
        return CheckedBatch(0, 0, starts_of(given), seq_lens, 1, 0, 0, True)

    limit = config.max_seq_len
    query, starts, tokens, shortest, longest = _queries(given.tobytes(), limit)
    least_computed, most_computed = check_bounds("computed_lens", seq_lens, 0, limit)
    seq_lens += query
    max_seq_len = most_computed + longest if shortest == longest else int(seq_lens.max())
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


@functools.lru_cache(maxsize=64)
def _queries(lens: bytes, limit: int) -> tuple[IntArray, IntArray, int, int, int]:
    """Query lengths with their starts, sum, minimum and maximum. Those of decodes repeat."""
    query = np.frombuffer(lens, np.int64)
    shortest, longest = check_bounds("query_lens", query, 1, limit)
    starts = starts_of(query).astype(np.int32)
    return query, starts, int(query.sum()), shortest, longest


def starts_of(counts: IntArray) -> IntArray:
    """Where each run starts when runs of these lengths are laid end to end, and then the end."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=starts[1:])
    return starts


def host_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    """A new int64 array of one value a request."""
    array = values if isinstance(values, np.ndarray) else _as_array(field, values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise StepError(
            f"{field} must be a flat list of integers, not {array.dtype} of shape {array.shape}"
        )
    if requests is not None and len(array) != requests:
        raise StepError(f"{field} has {len(array)} entries for {requests} requests")
    return array.astype(np.int64)


def _as_array(field: str, values: object) -> npt.NDArray[Any]:
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise StepError(f"{field} must be on the host: reading it from {values.device} would stall")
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
