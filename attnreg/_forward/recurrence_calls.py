"""Turning a model's call of a named recurrence into its backend's, once it has been checked."""

from collections.abc import Sequence
from typing import Any

import torch

from attnreg._contract.recurrences import ConvCall, GatedDeltaCall, MambaCall, RecurrenceCall
from attnreg._errors import StepError
from attnreg._specs.recurrences import GatedDelta, Recurrence, Scan, Shapes

_IN_THE_MODELS_DTYPE = {"x", "B", "C", "query", "key", "value"}
_OPTIONAL = {"bias", "D", "dt_bias"}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class BoundCall:
    """One layer's convolution or scan, with its share of the layer's state."""

    def __init__(
        self,
        kind: type[RecurrenceCall],
        inputs: Shapes,
        parameters: Shapes,
        memory: Sequence[torch.Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._kind, self._inputs, self._parameters = kind, inputs, parameters
        self._state, held = memory[0], memory[1:]
        self._drafts = held[0] if held else None
        self._lengths = held[1] if held else None
        self._dtype, self._device = dtype, memory[0].device

    def __call__(
        self, layer: int, arguments: dict[str, Any], out: torch.Tensor, tokens: int, rows: int
    ) -> RecurrenceCall:
        """The model's tensors have `tokens` rows, of which the backend sees the first `rows`."""
        self.check(layer, arguments, tokens)
        if rows < tokens:
            arguments = arguments | {name: arguments[name][:rows] for name in self._inputs}
            out = out[:rows]
        return self._kind(
            out=out, state=self._state, drafts=self._drafts, lengths=self._lengths, **arguments
        )

    def check(self, layer: int, arguments: dict[str, Any], tokens: int) -> None:
        for name, shape in self._inputs.items():
            self._check(layer, name, arguments[name], (tokens, *shape))
        for name, shape in self._parameters.items():
            if arguments[name] is not None or name not in _OPTIONAL:
                self._check(layer, name, arguments[name], shape)

    def _check(self, layer: int, name: str, tensor: Any, shape: tuple[int, ...]) -> None:
        dtypes = (self._dtype,) if name in _IN_THE_MODELS_DTYPE else _FLOATS
        if tensor is None:
            raise StepError(f"layer {layer}: {name} must be a tensor of shape {shape}, not None")
        if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != self._device:
            raise StepError(
                f"layer {layer}: {name} must be {' or '.join(map(str, dtypes))} of shape {shape} "
                f"on {self._device}, not {tensor.dtype} of shape {tuple(tensor.shape)} "
                f"on {tensor.device}"
            )


def bind_calls(
    recurrence: Recurrence, state: Sequence[torch.Tensor], dtype: torch.dtype
) -> dict[str, BoundCall]:
    """The calls that a layer must make, by name. `state` is as in `Recurrence.tensors`."""
    channels, width = recurrence.window.shape
    conv: tuple[Shapes, Shapes] = (
        {"x": (channels,)},
        {"weight": (channels, width), "bias": (channels,)},
    )
    if not isinstance(recurrence, Scan):
        return {"causal_conv": BoundCall(ConvCall, *conv, state, dtype)}
    kind = GatedDeltaCall if isinstance(recurrence, GatedDelta) else MambaCall
    scan = recurrence.inputs, recurrence.parameters
    return {
        "causal_conv": BoundCall(ConvCall, *conv, (state[0], *state[2:4]), dtype),
        recurrence.name: BoundCall(kind, *scan, (state[1], *state[4:]), dtype),
    }
