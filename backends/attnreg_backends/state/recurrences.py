"""The named recurrences in plain torch: the yardstick for backends with kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnreg import (
    Backend,
    BackendContext,
    ConvCall,
    GatedDelta,
    GatedDeltaCall,
    Mamba1,
    Mamba2,
    MambaCall,
    Recurrence,
    RecurrenceCall,
    StateSpec,
    Step,
    opaque,
)
from attnreg_backends.state import scans

_CHUNK = 32


class RecurrenceBackend(Backend[None, RecurrenceCall]):
    """Runs a decode as one batch, by the device's lengths, and other steps request by request."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        assert isinstance(context.spec, StateSpec)
        assert context.spec.recurrence
        self._recurrence = context.spec.recurrence

    def forward(self, metadata: None, step: Step, call: RecurrenceCall) -> None:
        requests, starts = (step.device.seq_lens, step.device.state_slots), None
        if not step.shape.decode:
            # On the CPU a graph finds its own tensor refreshed. Elsewhere graphs hold only decodes.
            starts = (step.device if call.out.is_cpu else step.host).query_starts
        opaque(_run_step, self._recurrence, type(call), vars(call), requests, starts)


def _run_step(
    recurrence: Recurrence,
    kind: type[RecurrenceCall],
    arguments: dict[str, Any],
    requests: Sequence[Tensor],
    query_starts: Any,
) -> None:
    call, (seq_lens, slots) = kind(**arguments), requests
    if query_starts is None:
        _run(recurrence, call, _Requests(call, slice(0, len(call.out)), seq_lens, slots), 1)
        return
    starts = query_starts.tolist()
    for request in range(len(slots)):
        one, rows = slice(request, request + 1), slice(*starts[request : request + 2])
        is_padding = call.out.is_cpu and not seq_lens[request]
        if not is_padding:
            _run(recurrence, call, _Requests(call, rows, seq_lens[one], slots[one]), _CHUNK)


class _Requests:
    """Some requests that bring the same number of tokens, and the drafts that their slots hold.

    Attributes:
        count: Each one's new tokens.
        room: How many drafts a slot can hold.
        accepted: `[requests, 1]`: how many of those that it does hold still stand.
    """

    def __init__(self, call: RecurrenceCall, rows: slice, seq_lens: Tensor, slots: Tensor) -> None:
        self._call, self._rows, self._slots = call, rows, slots.long()
        self.count: int = (rows.stop - rows.start) // len(slots)
        self.room = 0 if call.drafts is None else call.drafts.shape[1]
        self._computed = (seq_lens.long()[:, None] - self.count).clamp(min=0)
        self.accepted: Tensor = torch.zeros_like(self._computed)
        if call.lengths is not None:
            length, held = call.lengths[self._slots].split(1, 1)
            standing = (held - (length - self._computed)).minimum(held).clamp(0, self.room)
            self.accepted = standing.minimum(self._computed)

    @property
    def held(self) -> Tensor:
        """`[requests, 1]`: the drafts that a slot holds after this step."""
        return (self.accepted + self.count).clamp(max=self.room)

    def new(self, tensor: Tensor) -> Tensor:
        """`[requests, count, ...]`."""
        return tensor[self._rows].view(-1, self.count, *tensor.shape[1:])

    def state(self) -> Tensor:
        state: Tensor = self._call.state[self._slots].float()
        return state.masked_fill_((self._computed == 0).view(-1, *[1] * (state.dim() - 1)), 0)

    def offsets(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._slots.device)

    def drafts_at(self, offsets: Tensor) -> Tensor:
        """The held rows at these distances from each request's first new token."""
        assert self._call.drafts is not None
        return self._call.drafts[self._ring(offsets)]

    def finish(self, out: Tensor, state: Tensor, inputs: Sequence[Tensor]) -> None:
        """Store the results, and hold the last rows of `inputs`."""
        call = self._call
        call.out[self._rows], call.state[self._slots] = out.flatten(0, 1), state.to(call.state)
        if call.drafts is not None and call.lengths is not None:
            first = max(0, self.count - self.room)
            rows = [self.new(each)[:, first:].flatten(2).to(call.drafts) for each in inputs]
            call.drafts[self._ring(self.offsets(first, self.count))] = torch.cat(rows, 2)
            call.lengths[self._slots] = torch.cat([self._computed + self.count, self.held], 1).int()

    def _ring(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self._slots[:, None], (self._computed + offsets) % self.room


def _run(recurrence: Recurrence, call: RecurrenceCall, requests: _Requests, chunk: int) -> None:
    if isinstance(call, ConvCall):
        _convolve(call, requests)
    elif isinstance(call, MambaCall):
        assert isinstance(recurrence, Mamba1 | Mamba2)
        _mamba(recurrence, call, requests, chunk)
    else:
        assert isinstance(call, GatedDeltaCall)
        assert isinstance(recurrence, GatedDelta)
        _gated_delta(recurrence, call, requests, chunk)


def _convolve(call: ConvCall, requests: _Requests) -> None:
    width, count, room = call.weight.shape[1], requests.count, requests.room
    past = requests.state().mT
    if room:
        offsets = requests.offsets(-room - width, 0) + requests.accepted  # from the first draft
        folded = past.take_along_dim((offsets + width).clamp(0, width - 1)[..., None], 1)
        past = folded.where(offsets[..., None] < 0, requests.drafts_at(offsets - requests.accepted))
    inputs = torch.cat([past, requests.new(call.x).float()], 1)
    weights = enumerate(call.weight.float().T, start=room + 1)
    out = functools.reduce(torch.add, (inputs[:, at : at + count] * w for at, w in weights))
    out = out if call.bias is None else out + call.bias
    kept = requests.offsets(room + count, room + count + width) - requests.held
    state = inputs.take_along_dim(kept[..., None], 1).mT
    requests.finish(functional.silu(out) if call.silu else out, state, [call.x])


def _mamba(recurrence: Mamba1 | Mamba2, call: MambaCall, requests: _Requests, chunk: int) -> None:
    inputs, stands = _with_drafts(recurrence, call, requests)
    dt = inputs["dt"] if call.dt_bias is None else inputs["dt"] + call.dt_bias
    inputs["dt"] = functional.softplus(dt).clamp(*call.dt_limit) * stands
    scan = scans.mamba1 if isinstance(recurrence, Mamba1) else scans.mamba2
    out, state = _scan(functools.partial(scan, A=call.A.float()), requests, inputs, chunk)
    if call.D is not None:
        out += requests.new(call.x) * call.D.float().view(-1, *[1] * (out.dim() - 3))
    requests.finish(out, state, [call.x, call.dt, call.B])


def _gated_delta(rule: GatedDelta, call: GatedDeltaCall, requests: _Requests, chunk: int) -> None:
    inputs, _ = _with_drafts(rule, call, requests)
    for name in ("query", "key") * call.normalize:
        inputs[name] = inputs[name] * (inputs[name].square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    out, state = _scan(scans.gated_delta, requests, inputs, chunk)
    requests.finish(out * call.scale, state, [call.key, call.value, call.decay, call.beta])


def _with_drafts(
    scan: Mamba1 | Mamba2 | GatedDelta, call: RecurrenceCall, requests: _Requests
) -> tuple[dict[str, Tensor], Tensor]:
    """The inputs of `room` earlier tokens and then of the new ones, and which of them stand.

    Those that do not are zeros, and must leave the state as it is.
    """
    room = requests.room
    inputs = {name: requests.new(getattr(call, name)).float() for name in scan.inputs}
    stands = (requests.offsets(-room, requests.count) >= -requests.accepted)[..., None]
    if room:
        rows = requests.drafts_at(requests.offsets(-room, 0)).where(stands[:, :room], 0)
        widths = [math.prod(scan.inputs[name]) for name in scan.held]
        held = dict(zip(scan.held, rows.split(widths, 2), strict=True))
        for name, new in inputs.items():
            shape = (len(new), room, *new.shape[2:])
            earlier = held[name].view(shape) if name in held else new.new_zeros(shape)
            inputs[name] = torch.cat([earlier, new], 1)
    return inputs, stands


def _scan(
    scan: scans.Scan, requests: _Requests, inputs: dict[str, Tensor], chunk: int
) -> tuple[Tensor, Tensor]:
    """The new tokens' outputs, and the state before the last `room` tokens."""
    folded = {name: each[:, : requests.count] for name, each in inputs.items()}
    out, state = scans.in_chunks(scan, requests.state(), folded, chunk)
    if requests.room:
        held = {name: each[:, requests.count :] for name, each in inputs.items()}
        out = torch.cat([out, scans.in_chunks(scan, state, held, chunk)[0]], 1)
    return out[:, requests.room :], state
