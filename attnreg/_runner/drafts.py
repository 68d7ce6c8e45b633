"""Refusing a step whose state would still hold rejected drafts."""

import numpy as np

from attnreg._errors import StepError
from attnreg._metadata.batch import CheckedBatch, IntArray
from attnreg._runner.state_copy import StateCopier

_UNCOUNTED = ". A write is seen only if the state was allocated outside torch.inference_mode"


class RejectedDrafts:
    """A state gives back only the drafts that it holds, and a mixer's holds none.

    An engine that has written to the state since is trusted to have put it right.

    Args:
        most: The tokens that every state layer can take back.
    """

    def __init__(self, copier: StateCopier, most: int) -> None:
        # An engine that restores states restores every layer's, so one tensor is enough to watch.
        self._copier, self._state, self._most = copier, copier.tensors[0], most
        self._writes = 0
        self._last_starts, self._last_ends = np.zeros((2, len(self._state)), np.int64)
        # From which length on each slot has taken in tokens with no gap. Drafts may span steps.
        self._run_starts = self._last_starts.copy()

    def check(self, batch: CheckedBatch) -> None:
        slots = batch.state_slots
        if self._count_writes() != self._writes or self._copier.may_be_in_a_graph:
            self._last_ends[:] = 0  # any slot may now hold another request
        if slots is None or batch.on_scratch:
            return
        computed, ends = _computed_lens(batch), self._last_ends[slots]
        is_inside = (self._run_starts[slots] < computed) & (computed + self._most < ends)
        if is_inside.any():  # but a loop that times a step may repeat it
            is_inside &= (computed != self._last_starts[slots]) | (batch.seq_lens != ends)
        if is_inside.any():
            request = is_inside.argmax()
            limit = (
                f"It can take back at most speculative_tokens, which is {self._most}"
                if self._most
                else "It cannot take back rejected drafts: that needs speculative_tokens, and "
                "layers that name their recurrence. Restore the state yourself, or do not speculate"
            )
            raise StepError(
                f"computed_lens[{request}] is {computed[request]}, but state slot {slots[request]} "
                f"has taken in {ends[request]} tokens. {limit}"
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
        return self._copier.copies + (0 if self._state.is_inference() else self._state._version)


def _computed_lens(batch: CheckedBatch) -> IntArray:
    return batch.seq_lens - batch.query_starts[1:] + batch.query_starts[:-1]
