"""Per-request slots for a layer that brings its own mixer."""

from collections.abc import Sequence

import torch

from attnreg import Backend, StateCall, Step, StepError


class StateBackend(Backend[None, StateCall]):
    """Hands the layer's own mixer each request's rows and state, and no other's."""

    def forward(self, metadata: None, step: Step, call: StateCall) -> None:
        if step.shape.decode:
            _decode(step, call)
        else:
            _one_by_one(step, call)


def _decode(step: Step, call: StateCall) -> None:
    """All requests at once, by the slots on the device, so that a graph can hold it."""
    slots = step.device.state_slots
    state = [tensor.index_select(0, slots) for tensor in call.state]
    call.out.copy_(_mix(call, call.input.unflatten(0, (len(slots), -1)), state).flatten(0, 1))
    for tensor, updated in zip(call.state, state, strict=True):
        tensor[slots] = updated


def _one_by_one(step: Step, call: StateCall) -> None:
    starts, seq_lens = step.host.query_starts.tolist(), step.host.seq_lens.tolist()
    for request, slot in enumerate(step.host.state_slots.tolist()):
        start, end = starts[request : request + 2]
        state = [tensor[slot : slot + 1] for tensor in call.state]
        if seq_lens[request] == end - start:
            for tensor in state:
                tensor.zero_()  # a new request, in a slot that another may have left
        call.out[start:end] = _mix(call, call.input[None, start:end], state)[0]


def _mix(call: StateCall, rows: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
    result = call.mixer(rows, state)
    if result.shape != rows.shape:
        raise StepError(f"a mixer returned {tuple(result.shape)} for {tuple(rows.shape)}")
    return result
