"""The rig for state layers that name their recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attnreg._runner import Batch, Cache, causal_conv, gated_delta, mamba1, mamba2
from attnreg._specs.layers import StateSpec
from attnreg._specs.recurrences import GatedDelta, Mamba2, Recurrence, Scan, Shapes
from attnreg.kit import _recurrence_oracle as oracle
from attnreg.kit._rig import TOLERANCE, Memory, Rig, Staged
from attnreg.kit._scenes import Request, Scene
from attnreg.kit._setups import Setup

# Both ends bind for some of the tokens.
_DT_LIMIT = (0.02, 0.5)


class RoundedMemory(Memory):
    """State that a step may round. Where NaN is expected of a slot in use, anything will do."""

    tolerance = 0.0

    def wrong_slots(self) -> Tensor:
        live, after = (t.to(self._after.device).view(self.dtype) for t in (self._live, self._after))
        live, after = live.double().flatten(1), after.double().flatten(1)
        errors = (live - after).where(~after.isnan(), 0).norm(dim=1)
        is_near: Tensor = errors <= self.tolerance * after.nan_to_num().norm(dim=1)
        is_in_use = (self._after != 0xFF).flatten(1).any(1)
        return super().wrong_slots() & ~(is_in_use & is_near)


@dataclass(frozen=True)
class _Call:
    """A layer's convolution or scan.

    Attributes:
        held: The inputs that are kept for drafts.
        run: Calls attnreg on named inputs.
        step: The oracle.
        memory: Its state and, with speculation, its drafts and lengths.
    """

    inputs: Shapes
    held: Sequence[str]
    run: Callable[..., Tensor]
    step: Callable[[Tensor, oracle.Named], tuple[Tensor, Tensor]]
    state_shape: tuple[int, ...]
    memory: Sequence[Memory]

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """Views of the start of each row, as a model takes them from one projection."""
        widths = [math.prod(shape) for shape in self.inputs.values()]
        parts = zip(self.inputs.items(), rows[:, : sum(widths)].split(widths, 1), strict=True)
        return {name: part.unflatten(1, shape) for (name, shape), part in parts}


class RecurrenceRig(Rig):
    """A token's input and output have a row for each call, so that each is judged on its own."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__(setup, device)
        self.cache = Cache.allocate(self.plan, 1, num_slots=self._capacity, device=device)
        self._drafts = self.plan.config.speculative_tokens
        self._calls: dict[int, list[_Call]] = {}
        for layer, tensors in sorted(self.cache.state.items()):
            spec = setup.layers[layer]
            assert isinstance(spec, StateSpec)
            assert spec.recurrence
            self.memory[layer] = [
                RoundedMemory(
                    f"layer {layer}'s state {at}", t, ("slot",), (self._capacity,), self.workbench
                )
                for at, t in enumerate(tensors)
            ]
            self._calls[layer] = self._bind(layer, spec.recurrence)
        calls = [call for each in self._calls.values() for call in each]
        self._width = max(sum(map(math.prod, call.inputs.values())) for call in calls)
        self._width += -self._width % 16

    def _bind(self, layer: int, recurrence: Recurrence) -> list[_Call]:
        is_plain, memory = self.setup.recipe.plain_calls, self.memory[layer]
        channels, width = shape = recurrence.window.shape
        weights = {"weight": self._normal(channels, width), "bias": self._normal(channels)}
        given, exact = self._weights(weights, self.dtype)
        has_scan = isinstance(recurrence, Scan)
        conv = _Call(
            {"x": (channels,)},
            ["x"],
            functools.partial(causal_conv, **given, layer=layer, silu=not is_plain),
            functools.partial(oracle.conv_step, weights=exact, silu=not is_plain),
            shape,
            [memory[0], *memory[1 + has_scan :][:2]],
        )
        return (
            [conv, self._bind_scan(layer, recurrence)] if isinstance(recurrence, Scan) else [conv]
        )

    def _bind_scan(self, layer: int, scan: Scan) -> _Call:
        is_plain, memory = self.setup.recipe.plain_calls, self.memory[layer]
        assert isinstance(memory[1], RoundedMemory)
        memory[1].tolerance = max(TOLERANCE[self.plan.config.dtype], TOLERANCE[scan.state_dtype])
        if isinstance(scan, GatedDelta):
            run = functools.partial(gated_delta, layer=layer, scale=0.3, normalize=not is_plain)
            step = functools.partial(oracle.delta_step, scale=0.3, normalize=not is_plain)
        else:
            weights = {name: self._normal(*shape) for name, shape in scan.parameters.items()}
            # From heads that forget at once to those that remember a whole chunk.
            weights["A"] = -(2 * weights["A"] - 1).exp()
            given, exact = self._weights(weights, torch.float32)
            limit = _DT_LIMIT if isinstance(scan, Mamba2) and not is_plain else (0, math.inf)
            run = functools.partial(mamba1, **given, layer=layer)
            if isinstance(scan, Mamba2):
                run = functools.partial(mamba2, **given, layer=layer, dt_limit=limit)
            step = functools.partial(oracle.mamba_step, weights=exact, limit=limit)
        return _Call(scan.inputs, scan.held, run, step, scan.state_shape, [memory[1], *memory[4:]])

    def _weights(
        self, drawn: oracle.Named, dtype: torch.dtype
    ) -> tuple[oracle.Named, oracle.Named]:
        """Those that the calls take, as the backend and as the oracle get them."""
        optional = ("bias", "D", "dt_bias") * self.setup.recipe.plain_calls
        kept = {name: each.to(dtype) for name, each in drawn.items() if name not in optional}
        given = {name: each.to(self.device) for name, each in kept.items()}
        return given, {name: each.double() for name, each in kept.items()}

    def _need(self, length: int) -> int:
        return 1

    def _row_shape(self) -> tuple[int, ...]:
        return len(self._calls[0]), self._width

    def _run_layer(self, layer: int, rows: Tensor) -> Tensor:
        calls = zip(self._calls[layer], rows.unbind(1), strict=True)
        return torch.stack([self._widen(call.run(**call.split(own))) for call, own in calls], 1)

    def _widen(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        return functional.pad(rows, (0, self._width - rows.shape[1]))

    def _stage(self, scene: Scene, free: list[list[int]]) -> Staged:
        slots = [free[0].pop() for _ in scene.requests]
        staged = Staged(Batch(scene.query_lens, scene.computed_lens, state_slots=slots))
        for calls in self._calls.values():
            empty = self._normal(0, len(calls), self._width).double()
            inputs, outputs = [empty], [empty]
            # Neighbours differ in their accepted drafts, so a step of k + 1 has every number.
            turns = enumerate(zip(scene.requests, slots, strict=True), sum(scene.computed_lens))
            for turn, (request, slot) in turns:
                accepted = min(turn % (self._drafts + 1), request.computed)
                placed = [self._place(call, request, slot, accepted) for call in calls]
                inputs.append(torch.stack([rows for rows, _ in placed], 1))
                outputs.append(torch.stack([out for _, out in placed], 1))
            staged.inputs.append(torch.cat(inputs))
            staged.expected.append(torch.cat(outputs))
        return staged

    def _place(self, call: _Call, request: Request, slot: int, accepted: int) -> Sequence[Tensor]:
        """Fill a slot, and work out what it must then hold. Returns the new inputs and outputs."""
        rows = self._draw(call, accepted + request.query)
        stored = self._normal(*call.state_shape).to(call.memory[0].dtype).double()
        states = [stored * bool(request.computed)]
        outputs, inputs = [], call.split(rows)
        for at in range(len(rows)):
            out, state = call.step(states[-1], {name: each[at] for name, each in inputs.items()})
            outputs.append(out)
            states = [*states, state][-1 - self._drafts :]
        call.memory[0].put(slot, stored if request.computed else stored * math.nan, states[0])
        if self._drafts:
            held = torch.cat([inputs[name].flatten(1) for name in call.held], 1)
            self._place_drafts(call, request, slot, held, accepted)
        return rows[accepted:], self._widen(torch.stack(outputs[accepted:]))

    def _place_drafts(
        self, call: _Call, request: Request, slot: int, rows: Tensor, accepted: int
    ) -> None:
        room, first = self._drafts, request.computed - accepted
        before, after = rows.new_full((2, room, rows.shape[1]), math.nan)  # rejected ones too
        for ring, kept in ((before, range(accepted)), (after, range(len(rows))[-room:])):
            for at in kept:
                ring[(first + at) % room] = rows[at]
        held = room if request.computed % 2 == 0 else (room + accepted) // 2
        # A new request finds the lengths that another left.
        length = first + held if request.computed else 1
        lengths = [length, held], [request.total, min(len(rows), room)]
        call.memory[1].put(slot, before, after)
        call.memory[2].put(slot, *torch.tensor(lengths, device=self.workbench))

    def _draw(self, call: _Call, tokens: int) -> Tensor:
        rows = self._normal(tokens, self._width)
        for name, each in call.split(rows).items():
            if name == "dt":
                each -= 2
            elif name == "decay":
                # Mostly slight, so that the far past counts, and now and then total.
                each.copy_(-(each - 4).exp() - 100 * (each > 2.7))
            elif name == "beta":
                each.sigmoid_()
            elif name == "key":
                # Keys that are alike make each token's write depend on the earlier ones.
                each.add_(1).div_(math.sqrt(2 * each.shape[-1]))
        return rows.to(self.dtype).double()
