"""The rig for state layers."""

from collections.abc import Sequence

import torch

from attnreg._runner import Batch, Cache, recurrent
from attnreg.kit._rig import GARBAGE, Memory, Rig, Staged
from attnreg.kit._scenes import Request, Scene
from attnreg.kit._setups import STATE_WIDTH, Setup


def _mixer(rows: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each token's predecessor plus a running sum: a convolution and a scan, at their simplest."""
    last, total = state
    shifted = torch.cat([last[:, None].to(rows.dtype), rows], 1)
    sums = torch.cat([total[:, None], rows.to(total.dtype)], 1).cumsum(1)
    last.copy_(shifted[:, -1])
    total.copy_(sums[:, -1])
    return (sums[:, 1:] + shifted[:, :-1]).to(rows.dtype)


class StateRig(Rig):
    """All values are small whole numbers, so that a state has one right value in any dtype."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__(setup, device)
        self.cache = Cache.allocate(self.plan, 1, num_slots=self._capacity, device=device)
        for layer, tensors in sorted(self.cache.state.items()):
            self.mixers[layer] = _mixer
            self.memory[layer] = [
                Memory(f"layer {layer}'s state", live, ("slot",), (self._capacity,), self.workbench)
                for live in tensors
            ]

    def _need(self, length: int) -> int:
        return 1

    def _row_shape(self) -> tuple[int, ...]:
        return (STATE_WIDTH,)

    def _run_layer(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        return recurrent(rows, layer=layer)

    def _stage(self, scene: Scene, free: list[list[int]]) -> Staged:
        slots = [free[0].pop() for _ in scene.requests]
        staged = Staged(Batch(scene.query_lens, scene.computed_lens, state_slots=slots))
        for layer in self.memory:
            rows = self._whole_numbers(sum(scene.query_lens))
            own_rows = rows.tensor_split(torch.tensor(scene.query_lens, dtype=torch.long).cumsum(0))
            outputs = map(self._place, [layer] * len(slots), scene.requests, slots, own_rows)
            staged.inputs.append(rows)
            staged.expected.append(torch.cat([rows[:0], *outputs]))
        return staged

    def _place(self, layer: int, request: Request, slot: int, rows: torch.Tensor) -> torch.Tensor:
        before = self._whole_numbers(2)
        state = before[:, None].clone()
        if not request.computed:
            before *= GARBAGE  # what the slot's last request left
            state.zero_()
        output = _mixer(rows[None], state.unbind())[0]
        for memory, old, new in zip(self.memory[layer], before, state[:, 0], strict=True):
            memory.put(slot, old, new)
        return output

    def _whole_numbers(self, rows: int) -> torch.Tensor:
        return (2 * self._normal(rows, STATE_WIDTH)).round().double() + 0.0  # no negative zero
