"""The harness for state layers that bring their own mixer."""

from collections.abc import Sequence

import torch

from attnreg._runner import recurrent
from attnreg.kit._batches import BatchSpec, Request
from attnreg.kit._harness import Named, StagedStep, StateHarness
from attnreg.kit._planner import PlannedCase

_WIDTH = 32
_MODULUS = 61


def _mixer(rows: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
    """Running sums that wrap around, from and into a state of any shapes."""
    sums, out = rows.float().cumsum(1), 1 + rows.float().abs()
    for tensor in state:
        flat = tensor.flatten(1).float()
        columns = torch.arange(max(_WIDTH, flat.shape[1]), device=rows.device)
        out = out + (flat[:, None, columns[:_WIDTH] % flat.shape[1]] + sums) % _MODULUS
        after = (flat + sums[:, -1, columns[: flat.shape[1]] % _WIDTH]) % _MODULUS
        tensor.copy_(after.abs().view(tensor.shape))  # no negative zero
    return out.to(rows.dtype)


class MixerHarness(StateHarness):
    """All values are small whole numbers, so that a state has one right value in any dtype."""

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        super().__init__(case, device, least_bytes)
        self.mixers = dict.fromkeys(self.tracked, _mixer)

    def _row_shape(self, layer: int) -> tuple[int, ...]:
        return (_WIDTH,)

    def _split(self, layer: int, rows: torch.Tensor) -> Named:
        return {"input": rows}

    def _run_layer(self, layer: int, arguments: Named) -> torch.Tensor:
        return recurrent(arguments["input"], layer=layer)

    def _stage(self, batch: BatchSpec, free: list[list[int]]) -> StagedStep:
        places, staged = self._take_slots(batch, free)
        for layer in self.tracked:
            rows = (2 * self._normal(sum(batch.query_lens), _WIDTH)).round().double()
            own_rows = rows.split(batch.query_lens) if places else ()
            outputs = map(self._place, [layer] * len(places), batch.requests, places, own_rows)
            staged.inputs.append(rows)
            staged.expected.append(torch.cat([rows[:0], *outputs]))
        return staged

    def _place(self, layer: int, request: Request, place: int, rows: torch.Tensor) -> torch.Tensor:
        tracked = self.tracked[layer]
        # A new request finds what the slot's last one left.
        before = [(self._uniform(*each.live.shape[1:]) * _MODULUS).floor() for each in tracked]
        state = [each[None] * bool(request.computed) for each in before]
        output = _mixer(rows[None], state)[0]
        for tensor, old, new in zip(tracked, before, state, strict=True):
            tensor.put(place, old, new[0])
        return output
