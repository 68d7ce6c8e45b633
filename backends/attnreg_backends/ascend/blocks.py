"""Keeping a call's requests within the cache's size.

FIA wants at least as many blocks in the cache as one call's requests list between them, however
many of those are the same block. Shared prefixes can list more, and so can padding requests.
"""

from typing import NamedTuple

import numpy as np

from attnreg import StepError
from attnreg_backends.ascend.tasks import Arguments

BLOCK_SIZE = 128
ENDS, LENGTHS = "actual_seq_lengths", "actual_seq_lengths_kv"


class Part(NamedTuple):
    """Adjacent requests that one call can take, with their rows of the query."""

    requests: slice
    rows: slice
    lengths: Arguments


def split(lengths: Arguments, capacity: int) -> list[Part]:
    """Outside a graph, a step takes as many calls as it needs."""
    listed, starts = _blocks_before(lengths), [0, *lengths[ENDS]]
    parts, first = [], 0
    while first < len(starts) - 1:
        last = max(first + 1, int(listed.searchsorted(listed[first] + capacity, "right")) - 1)
        ends = [end - starts[first] for end in lengths[ENDS][first:last]]
        own = {ENDS: ends, LENGTHS: lengths[LENGTHS][first:last]}
        parts.append(Part(slice(first, last), slice(starts[first], starts[last]), own))
        first = last
    return parts


def fit_one_call(lengths: Arguments, real_requests: int, capacity: int) -> Arguments:
    """A graph has one call a layer. The padding requests that do not fit it get no keys."""
    listed = _blocks_before(lengths)
    if listed[real_requests] > capacity:
        raise StepError(
            f"the requests list {listed[real_requests]:,} blocks between them, and in a full graph "
            f"FIA takes no more than the cache's {capacity:,}, shared or not; send fewer "
            "requests, or give the batch a no_full_graph"
        )
    return {**lengths, LENGTHS: np.where(listed[1:] <= capacity, lengths[LENGTHS], 0).tolist()}


def _blocks_before(lengths: Arguments) -> np.ndarray:
    return np.cumsum(-(-np.array([0, *lengths[LENGTHS]]) // BLOCK_SIZE))
