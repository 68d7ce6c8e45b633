"""One step's requests as the engine describes them, and their lengths once checked."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import StepError
from attnreg._specs.config import Config

IntArray: TypeAlias = npt.NDArray[np.integer[Any]]
HostInts: TypeAlias = Sequence[int] | IntArray
PageTable: TypeAlias = Sequence[Sequence[int]] | IntArray | torch.Tensor


@dataclass(slots=True)
class Batch:
    """One step's requests, in the order in which their tokens are packed. It may be empty.

    Attributes:
        query_lens: Each request's new tokens, on the host.
        computed_lens: Each request's earlier tokens, on the host.
        page_table: Each request's pages, in order and covering its new tokens too: one table for
            all groups, or one for each group index. Lists and arrays are validated. A tensor
            stays on the device, where ids out of range are sent to the scratch page.
        state_slots: Each request's slot, for a model with state layers.
        variant: One of `Config.variants`, or `None` for the plain forward pass.
        no_full_graph: A reason to keep this batch out of full graphs. It is counted.
    """

    query_lens: HostInts
    computed_lens: HostInts
    page_table: PageTable | Mapping[int, PageTable] | None = None
    state_slots: HostInts | None = None
    variant: str | None = None
    no_full_graph: str | None = None


@dataclass(slots=True)
class Lengths:
    """A batch's lengths, checked against the config's limits.

    Attributes:
        query: New tokens by request.
        total: All tokens by request.
        query_starts: Each request's first token in the step, then the number of tokens.
        positions: Each token's position in its request.
        is_decode: Every request has a context and brings the config's decode length.
    """

    requests: int
    tokens: int
    query: IntArray
    total: IntArray
    query_starts: IntArray
    positions: IntArray
    longest_query: int
    longest: int
    is_decode: bool

    @classmethod
    def of(cls, batch: Batch, config: Config) -> "Lengths":
        given = host_ints("query_lens", batch.query_lens)
        requests = len(given)
        computed = host_ints("computed_lens", batch.computed_lens, requests)
        if requests > config.max_seqs:
            raise StepError(f"query_lens has {requests} requests; max_seqs is {config.max_seqs}")
        if not requests:
            return cls(0, 0, given, given, starts_of(given), given, 0, 0, is_decode=True)

        limit = config.max_seq_len
        query, starts, tokens, longest_query, is_uniform = _queries(given.tobytes(), limit)
        least_computed, most_computed = _bounds("computed_lens", computed, 0, limit)
        total = computed + query
        longest = most_computed + longest_query if is_uniform else total.item(total.argmax())
        if longest > limit:
            raise StepError(
                f"computed_lens + query_lens is {longest} for request {total.argmax()}; "
                f"max_seq_len is {limit}"
            )
        if tokens > config.step_tokens:
            raise StepError(f"query_lens add up to {tokens}; max_tokens is {config.step_tokens}")
        positions = computed
        if longest_query > 1:
            positions = np.arange(tokens) + (computed - starts[:-1]).repeat(query)
        is_decode = is_uniform and least_computed > 0 and longest_query == config.query_len
        return cls(
            requests, tokens, query, total, starts, positions, longest_query, longest, is_decode
        )

    def by_token(self, by_request: IntArray) -> IntArray:
        """Each request's value, repeated for each of its new tokens."""
        return by_request.repeat(self.query) if self.longest_query > 1 else by_request

    def at_last_token(self, by_token: IntArray) -> IntArray:
        """The value of each request's last token."""
        return by_token[self.query_starts[1:] - 1] if self.longest_query > 1 else by_token


def starts_of(counts: IntArray) -> IntArray:
    """Where each run starts when runs of these lengths are laid end to end, and then the end."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=starts[1:])
    return starts


@functools.lru_cache(maxsize=256)
def _queries(lens: bytes, limit: int) -> tuple[IntArray, IntArray, int, int, bool]:
    """Query lengths, their starts, sum and maximum, and whether all are equal. Decodes repeat."""
    query = np.frombuffer(lens, np.int64)
    shortest, longest = _bounds("query_lens", query, 1, limit)
    starts = starts_of(query)
    return query, starts, starts.item(-1), longest, shortest == longest


def host_ints(field: str, values: object, requests: int | None = None) -> IntArray:
    """A new int64 array of one value a request."""
    array = values if isinstance(values, np.ndarray) else _as_array(field, values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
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


def check_state_slots(slots: HostInts | None, requests: int, num_slots: int) -> IntArray:
    if slots is None and requests:
        raise StepError("state_slots is needed: the model has state layers")
    array = host_ints("state_slots", () if slots is None else slots, requests)
    if requests:
        _bounds("state_slots", array, 0, num_slots - 1)
    if len(set(array.tolist())) < requests:
        raise StepError("state_slots gives two requests the same slot")
    return array


def _bounds(field: str, values: IntArray, least: int, most: int) -> tuple[int, int]:
    # On arrays this small, argmin and argmax take a fifth of the time of min and max.
    low, high = values.item(values.argmin()), values.item(values.argmax())
    if low < least or high > most:
        request = values.argmin() if low < least else values.argmax()
        raise StepError(f"{field}[{request}] is {values[request]}, outside {least} to {most}")
    return low, high
