"""The harness for state layers that name their recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attnreg._runner import causal_conv, gated_delta, mamba1, mamba2
from attnreg._specs.recurrences import GatedDelta, Mamba2, Recurrence, Scan, Shapes
from attnreg.kit import _recurrence_oracle as oracle
from attnreg.kit._batches import BatchSpec, Request, Values
from attnreg.kit._harness import TOLERANCE, Named, StagedStep, StateHarness
from attnreg.kit._planner import PlannedCase
from attnreg.kit._tracked import TrackedTensor

# Both ends bind for some of the tokens.
_DT_LIMIT = (0.02, 0.5)
# Huge steps make huge sums of logarithms, whose differences a chunked scan needs.
_EXTREME_TOLERANCE = 2e-2
_CONV_INPUT = "the convolution's x"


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
    memory: Sequence[TrackedTensor]

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """Views of the start of each row, as a model takes them from one projection."""
        widths = [math.prod(shape) for shape in self.inputs.values()]
        parts = zip(self.inputs.items(), rows[:, : sum(widths)].split(widths, 1), strict=True)
        return {name: part.unflatten(1, shape) for (name, shape), part in parts}


class RecurrenceHarness(StateHarness):
    """A token's input and output have a row for each call, so that each is judged on its own."""

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        super().__init__(case, device, least_bytes)
        self._drafts = self.plan.config.speculative_tokens
        self._calls: dict[int, list[_Call]] = {}
        for layer, spec in enumerate(self._specs):
            assert spec.recurrence
            for tensor in self.tracked[layer]:
                tensor.tolerance = 0.0
            self._calls[layer] = self._bind(layer, spec.recurrence)
        calls = [call for each in self._calls.values() for call in each]
        self._width = max(sum(map(math.prod, call.inputs.values())) for call in calls)
        self._width += -self._width % 16

    def _bind(self, layer: int, recurrence: Recurrence) -> list[_Call]:
        is_plain, memory = self.case.outline.plain_calls, self.tracked[layer]
        channels, width = shape = recurrence.window.shape
        weights = {"weight": self._normal(channels, width), "bias": self._normal(channels)}
        given, exact = self._weights(layer, weights, self.dtype)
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
        is_plain, memory = self.case.outline.plain_calls, self.tracked[layer]
        if isinstance(scan, GatedDelta):
            run = functools.partial(gated_delta, layer=layer, scale=0.3, normalize=not is_plain)
            step = functools.partial(oracle.delta_step, scale=0.3, normalize=not is_plain)
        else:
            weights = {name: self._normal(*shape) for name, shape in scan.parameters.items()}
            # From heads that forget at once to those that remember a whole chunk.
            weights["A"] = -(2 * weights["A"] - 1).exp()
            given, exact = self._weights(layer, weights, torch.float32)
            limit = _DT_LIMIT if isinstance(scan, Mamba2) and not is_plain else (0, math.inf)
            run = functools.partial(mamba1, **given, layer=layer)
            if isinstance(scan, Mamba2):
                run = functools.partial(mamba2, **given, layer=layer, dt_limit=limit)
            step = functools.partial(oracle.mamba_step, weights=exact, limit=limit)
        return _Call(scan.inputs, scan.held, run, step, scan.state_shape, [memory[1], *memory[4:]])

    def _weights(
        self, layer: int, drawn: oracle.Named, dtype: torch.dtype
    ) -> tuple[oracle.Named, oracle.Named]:
        """Those that the calls take, as the backend and as the oracle get them."""
        optional = ("bias", "D", "dt_bias") * self.case.outline.plain_calls
        kept = {name: each.to(dtype) for name, each in drawn.items() if name not in optional}
        given = {name: self._weight(f"layer {layer}'s {name}", t) for name, t in kept.items()}
        return given, {name: each.double() for name, each in kept.items()}

    def _row_shape(self, layer: int) -> tuple[int, ...]:
        return len(self._calls[layer]), self._width

    def _split(self, layer: int, rows: Tensor) -> Named:
        conv, *scans = zip(self._calls[layer], rows.unbind(1), strict=True)
        views = {_CONV_INPUT: conv[0].split(conv[1])["x"]}
        return views | {name: t for call, own in scans for name, t in call.split(own).items()}

    def _run_layer(self, layer: int, arguments: Named) -> Tensor:
        conv, *scans = self._calls[layer]
        outputs = [conv.run(x=arguments[_CONV_INPUT])]
        outputs += [scan.run(**{name: arguments[name] for name in scan.inputs}) for scan in scans]
        return torch.stack(list(map(self._widen, outputs)), 1)

    def _widen(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        return functional.pad(rows, (0, self._width - rows.shape[1]))

    def _stage(self, batch: BatchSpec, free: list[list[int]]) -> StagedStep:
        slots, staged = self._take_slots(batch, free)
        self._set_tolerances(batch.values, staged)
        for calls in self._calls.values():
            empty = self._normal(0, len(calls), self._width).double()
            inputs, outputs = [empty], [empty]
            # Neighbours differ in their accepted drafts, so a step of k + 1 has every number.
            turns = enumerate(zip(batch.requests, slots, strict=True), sum(batch.computed_lens))
            for turn, (request, slot) in turns:
                accepted = min(turn % (self._drafts + 1), request.computed)
                placed = [
                    self._place(call, request, slot, accepted, batch.values) for call in calls
                ]
                inputs.append(torch.stack([rows for rows, _ in placed], 1))
                outputs.append(torch.stack([out for _, out in placed], 1))
            staged.inputs.append(torch.cat(inputs))
            staged.expected.append(torch.cat(outputs))
        return staged

    def _set_tolerances(self, values: Values, staged: StagedStep) -> None:
        computed = self.tolerance
        if values is Values.EXTREME_GATES:
            computed = _EXTREME_TOLERANCE
            # Such a step wipes the state, and what is left may cancel to below a half's rounding.
            staged.tolerance = computed if self.dtype is torch.float32 else math.inf
        elif values is Values.SMALL_UPDATES:
            computed = 0.0  # nothing that is computed in the model's dtype is large enough to count
        for spec, tracked in zip(self._specs, self.tracked.values(), strict=True):
            if isinstance(spec.recurrence, Scan):
                tracked[1].tolerance = max(computed, TOLERANCE[spec.recurrence.state_dtype])

    def _place(
        self, call: _Call, request: Request, slot: int, accepted: int, values: Values
    ) -> Sequence[Tensor]:
        """Fill a slot, and work out what it must then hold. Returns the new inputs and outputs."""
        rows = self._draw(call, accepted + request.query, values)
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
        call.memory[2].put(slot, *torch.tensor(lengths, device=self.oracle_device))

    def _draw(self, call: _Call, tokens: int, values: Values) -> Tensor:
        rows = self._normal(tokens, self._width)
        inputs = call.split(rows)
        for name, each in inputs.items():
            if name == "dt":
                each -= 2
            elif name == "decay":
                # Mostly slight, so that the far past counts, and now and then total.
                is_total = (each > 2.7) & (values is not Values.SMALL_UPDATES)
                each.copy_(-(each - 4).exp() - 100 * is_total)
            elif name == "beta":
                each.sigmoid_()
            elif name == "key":
                # Keys that are alike make each token's write depend on the earlier ones.
                each.add_(1).div_(math.sqrt(2 * each.shape[-1]))
        if values is Values.EXTREME_GATES:
            self._make_extreme(inputs)
        elif values is Values.SMALL_UPDATES and len(inputs) > 1:
            inputs["beta" if "beta" in inputs else "x"] *= 2**-12
        return rows.to(self.dtype).double()

    def _make_extreme(self, inputs: Named) -> None:
        """Past the range of `exp` in float32, and vectors that have no direction."""

        def now_and_then(tensor: Tensor, dims: int) -> Tensor:
            return self._uniform(*tensor.shape[:dims]) < 0.1

        if "dt" in inputs:
            inputs["dt"][now_and_then(inputs["dt"], 2)] = 96
            inputs["x"] /= 64
        elif "decay" in inputs:
            inputs["decay"][now_and_then(inputs["decay"], 2)] = -96
            for name in ("query", "key"):
                inputs[name][now_and_then(inputs[name], 2)] = 0
        else:
            inputs["x"] *= 64
