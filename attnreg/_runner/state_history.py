"""Following each state slot's length, to refuse a step that takes back more than it can."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from attnreg._contract.cache import Cache
from attnreg._errors import AttnregWarning, StepError
from attnreg._metadata.batch import CheckedBatch, Drafts, IntArray
from attnreg._metadata.lengths import host_ints
from attnreg._resolver.plan import Plan
from attnreg._runner.state_copy import StateCopier
from attnreg._runner.tensor_watch import memory_of
from attnreg._specs.layers import StateSpec

_UNCOUNTED = ". A write is seen only if the state was allocated outside torch.inference_mode"
_REPEATED = (
    "a step repeats the last one's lengths, and its state cannot take back so many tokens. "
    "It runs, so that it can be timed, but its result and that state are not valid"
)


def held_drafts(plan: Plan, cache: Cache) -> torch.Tensor | None:
    """If every state layer holds drafts, the `RecurrenceCall.lengths` of one. All are equal."""
    specs = {g.layers[0]: g.spec for g in plan.groups if isinstance(g.spec, StateSpec)}
    all_hold = specs and all(spec.drafts for spec in specs.values())
    return cache.state[min(specs)][-1] if all_hold else None


class SlotNotes(NamedTuple):
    """What a `StateHistory` knows, in a form that keeps no cache alive."""

    storage: weakref.ref[torch.UntypedStorage]
    memory: object
    writes: int
    slots: IntArray
    may_be_in_a_graph: bool


class StateHistory:
    """A state gives back only the drafts that it holds, and a mixer's holds none.

    The host follows each slot's lengths, so that it can refuse a step before anything changes.
    Where it has lost track of them, it has the device compare the step with what the slot holds.
    An engine that has written to the state since is trusted to have put it right.

    Args:
        held: See `held_drafts`.
        most: The tokens that every state layer can take back.
    """

    def __init__(self, copier: StateCopier, held: torch.Tensor | None, most: int) -> None:
        self._copier, self._state, self._held, self._most = copier, copier.tensors[0], held, most
        self._writes = copier.writes
        self._slots = np.zeros((5, len(self._state)), np.int64)
        # A run is the tokens that a slot has taken in with no gap. Drafts may span its steps.
        self._run_starts, self._greatest, self._last_starts, self._last_ends = self._slots[:4]
        self._is_lost = self._slots[4]
        self._has_lost_any = self._has_warned = False

    def notes(self) -> SlotNotes:
        storage, memory = weakref.ref(self._state.untyped_storage()), memory_of(self._state)
        return SlotNotes(storage, memory, self._writes, self._slots, self._copier.may_be_in_a_graph)

    def resume(self, notes: SlotNotes) -> None:
        """Go on from before a recapture, if the state is the same."""
        state = self._state
        if notes.storage() is state.untyped_storage() and notes.memory == memory_of(state):
            self._writes, self._slots[:] = notes.writes, notes.slots
            self._copier.may_be_in_a_graph = notes.may_be_in_a_graph
            self._has_lost_any = bool(self._is_lost.any())

    def check(self, batch: CheckedBatch) -> None:
        self._forget_if_written()
        slots, drafts = batch.state_slots, batch.drafts
        if slots is None or batch.on_scratch or (drafts and drafts.rejected is not None):
            return
        is_blind = self._copier.may_be_in_a_graph
        if self._held is not None and (is_blind or self._is_lost[slots].any()):
            batch.drafts = drafts = drafts or Drafts()
            drafts.held = self._held
        if is_blind:
            return
        (computed, ends), greatest = _span(batch), self._greatest[slots]
        is_inside = (self._run_starts[slots] < computed) & (computed + self._most < greatest)
        if not is_inside.any():
            return
        if not (drafts and drafts.passes):  # one who times a step may repeat it
            is_inside &= (computed != self._last_starts[slots]) | (ends != self._last_ends[slots])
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
                f"has taken in {greatest[request]} tokens. {limit}"
                + _UNCOUNTED
                * self._state.is_inference()
            )
        if not self._has_warned:
            warnings.warn(_REPEATED, AttnregWarning, stacklevel=6)
            self._has_warned = True

    def record(self, batch: CheckedBatch, more_passes: int) -> None:
        """Call it once the step has been queued."""
        self._writes = self._copier.writes
        if (slots := batch.state_slots) is None or batch.on_scratch:
            return
        if batch.drafts and batch.drafts.rejected is not None:
            self._slots[:, slots] = 0
            self._is_lost[slots], self._has_lost_any = True, True
            return
        (computed, ends), starts, greatest = (
            _span(batch),
            self._run_starts[slots],
            self._greatest[slots],
        )
        is_apart = (computed <= starts) | (computed > self._last_ends[slots])
        starts[is_apart], greatest[is_apart] = computed[is_apart], 0
        ends = ends + more_passes
        self._run_starts[slots], self._greatest[slots] = starts, np.maximum(greatest, ends)
        # To repeat a pass of a drafter's loop is to take back its token.
        self._last_starts[slots] = -1 if batch.drafts and batch.drafts.passes else computed
        self._last_ends[slots] = ends
        if self._has_lost_any:
            self._is_lost[slots[computed == 0]] = False

    @contextlib.contextmanager
    def copying(self, sources: object, targets: object) -> Iterator[None]:
        """The scope of `copy_state`, after which each target has its source's past."""
        self._forget_if_written()
        yield
        self._writes = self._copier.writes
        if not self._copier.may_be_in_a_graph:
            read, written = host_ints("sources", sources), host_ints("targets", targets)
            self._slots[:, written] = self._slots[:, read]

    @contextlib.contextmanager
    def on_scratch(self) -> Iterator[None]:
        """The scope of a start or of `verify`, whose writes change no request's slot."""
        self._forget_if_written()
        known = self._slots.copy()
        try:
            yield
        finally:
            self._writes, self._slots[:] = self._copier.writes, known

    def _forget_if_written(self) -> None:
        if self._copier.writes != self._writes:
            self._slots[:4] = 0  # any slot may now hold another request


def _span(batch: CheckedBatch) -> tuple[IntArray, IntArray]:
    """Each request's length before the step, and after it."""
    ends = batch.seq_lens + batch.drafts.advance if batch.drafts else batch.seq_lens
    return ends - batch.query_starts[1:] + batch.query_starts[:-1], ends
