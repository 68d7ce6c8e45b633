"""Refusing a step whose state would still hold rejected drafts."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from attnreg._contract.backend import Mixer
from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray

_UNCOUNTED = ". A write is seen only if the state was allocated outside torch.inference_mode"


class RejectedDrafts:
    """A mixer's state has taken in every token of its last step, and cannot give any back.

    An engine that has written to the state since is trusted to have put it right.

    Args:
        mixers: Each with its layer's state.
    """

    def __init__(self, mixers: Mapping[int, tuple[Mixer, Sequence[torch.Tensor]]]) -> None:
        # An engine that restores states restores every layer's, so one tensor is enough to watch.
        _, (self._state, *_) = next(iter(mixers.values()))
        self._writes = 0
        self._last_starts, self._last_ends = np.zeros((2, len(self._state)), np.int64)
        # From which length on each slot has taken in tokens with no gap. Drafts may span steps.
        self._run_starts = self._last_starts.copy()

    def check(self, batch: CheckedBatch) -> None:
        slots = batch.state_slots
        if self._count_writes() != self._writes:
            self._last_ends[:] = 0
        if slots is None or batch.on_scratch:
            return
        computed, ends = _computed_lens(batch), self._last_ends[slots]
        is_inside = (self._run_starts[slots] < computed) & (computed < ends)
        if is_inside.any():  # but a loop that times a step may repeat it
            is_inside &= (computed != self._last_starts[slots]) | (batch.seq_lens != ends)
        if is_inside.any():
            request = is_inside.argmax()
            raise StepError(
                f"computed_lens[{request}] is {computed[request]}, but state slot {slots[request]} "
                f"has taken in {ends[request]} tokens. A mixer cannot take back rejected drafts: "
                "restore the state yourself, or run this model without speculation"
                + _UNCOUNTED
                * self._state.is_inference()
            )

    def record(self, batch: CheckedBatch) -> None:
        """Call it once the step has been queued."""
        if (slots := batch.state_slots) is not None and not batch.on_scratch:
            computed, starts = _computed_lens(batch), self._run_starts[slots]
            is_apart = (computed < starts) | (computed > self._last_ends[slots])
            starts[is_apart] = computed[is_apart]
            self._run_starts[slots] = starts
            self._last_starts[slots], self._last_ends[slots] = computed, batch.seq_lens
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        return 0 if self._state.is_inference() else self._state._version


def _computed_lens(batch: CheckedBatch) -> IntArray:
    return batch.seq_lens - batch.query_starts[1:] + batch.query_starts[:-1]
