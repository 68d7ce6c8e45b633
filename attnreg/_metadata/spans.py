"""Bidirectional spans: from each request's ranges to how far ahead each token sees."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch

from attnreg._contract.driver import Driver
from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray, Spans


class Lookahead:
    """Keeps the buffer behind `Step.lookahead`, which is empty if no layer has spans."""

    def __init__(self, buffer: torch.Tensor, driver: Driver) -> None:
        self._buffer, self._driver, self.in_use = buffer, driver, 0

    def load(self, ahead: IntArray | None) -> None:
        """Queue the step's values. Steps with none cost nothing, after the first."""
        if self.in_use:
            self._buffer[: self.in_use].zero_()
        self.in_use = 0 if ahead is None else len(ahead)
        if ahead is not None:
            # torch does not reuse pinned memory until the copy from it has run.
            pinned = self._driver.host_buffer(ahead.nbytes).view(torch.int32)
            pinned.numpy()[:] = ahead
            self._driver.upload(self._buffer[: len(ahead)], pinned, None)


def check_spans(spans: Spans, batch: CheckedBatch, has_layers: bool) -> None:
    """Note the spans on `batch`. A step in which a token looks ahead is no decode."""
    if not isinstance(spans, Sequence | np.ndarray) or len(spans) != batch.requests:
        raise StepError(f"spans must have a list for each of the {batch.requests} requests")
    ahead = np.zeros(batch.tokens, np.int32)
    for request, own in enumerate(spans):
        end = int(batch.seq_lens[request])
        rows = ahead[batch.query_starts[request] : batch.query_starts[request + 1]]
        ranges = _ranges(own, request)
        _fill(rows, end - len(rows), ranges, request)
        for later in range(1, batch.drafts.passes if batch.drafts else 0):
            _check_end(end + later, ranges, request)
    if not ahead.any():
        return
    if not has_layers:
        raise StepError("the batch has spans, and no layer of the plan has spans=True")
    batch.lookahead, batch.decode, batch.ragged_decode = ahead, False, False


def _ranges(spans: object, request: int) -> list[tuple[int, int]]:
    try:
        ranges = sorted((start, end) for start, end in spans)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        ranges = [(0, 0)]
    edges = [0, *(edge for span in ranges for edge in span)]
    are_whole = all(isinstance(edge, Integral) for edge in edges)
    if not are_whole or edges != sorted(edges) or any(start == end for start, end in ranges):
        raise StepError(
            f"request {request}'s spans must be (start, end) positions, with start below end, "
            f"that do not overlap; it has {spans!r}"
        )
    return ranges


def _check_end(length: int, ranges: list[tuple[int, int]], request: int) -> None:
    for start, end in ranges:
        if start < length < end:
            raise StepError(
                f"request {request} ends this step at {length} tokens, inside its span "
                f"({start}, {end}); a span's new tokens must all come in one step"
            )


def _fill(rows: IntArray, computed: int, ranges: list[tuple[int, int]], request: int) -> None:
    length = computed + len(rows)
    _check_end(length, ranges, request)
    for start, end in ranges:
        if computed < end <= length:
            first = max(start, computed)
            rows[first - computed : end - computed] = np.arange(end - first)[::-1]
