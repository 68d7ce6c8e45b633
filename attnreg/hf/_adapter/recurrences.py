"""Finding out which recurrence a mixer computes, by running it with stand-ins for its kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import attnreg
from attnreg._errors import describe
from attnreg._forward.recurrence_calls import bind_calls
from attnreg._specs.layers import StateSpec
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2, Recurrence
from attnreg.hf._adapter.kernels import with_stand_ins
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._adapter.probe import TOLERANCE, TWINS
from attnreg.hf._adapter.scans import UnknownRecurrence, stand_ins


@dataclass(frozen=True)
class NamedMixer:
    """Takes the place of a mixer module's `forward`, and runs that very code with no cache."""

    spec: StateSpec
    forward: Callable[[Tensor], Tensor]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward(hidden_states)


def name_mixer(module: nn.Module, layer: int, state: StateSpec, hidden: Tensor) -> NamedMixer:
    """The module on attnreg's recurrences.

    Args:
        state: What it keeps in transformers' cache.
        hidden: A sample of its input.

    Raises:
        UnknownRecurrence: It has to run as it is.
    """
    noise = torch.randn(len(TWINS), hidden.shape[-1], generator=torch.Generator().manual_seed(0))
    twins = torch.cat([noise, noise[list(TWINS)]]).to(hidden)
    recorder = _Recorder()
    try:
        out = _forward_on(module, stand_ins(recorder, layer))(twins[None])
        recurrence, key_repeats = recorder.recurrence()
        recorder.check(recurrence, out[0], key_repeats)
    except (UnknownRecurrence, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnknownRecurrence(f"its calls fit none ({describe(error)})") from error
    spec = StateSpec.of(recurrence)
    if _sizes(spec) != _sizes(state):
        raise UnknownRecurrence(f"it keeps another state than {recurrence.name} does")
    return NamedMixer(spec, _forward_on(module, stand_ins(attnreg, layer, key_repeats)))


def _sizes(spec: StateSpec) -> list[int]:
    return [math.prod(tensor.shape) for tensor in spec.tensors]


def _forward_on(module: nn.Module, functions: dict[str, Callable[..., Any]]) -> Callable[..., Any]:
    forward = with_stand_ins(getattr(module.forward, "__func__", None), functions)
    if forward is None:
        raise UnknownRecurrence("it calls none of transformers' functions for one")
    return MethodType(forward, module)


class _Recorder:
    """Has attnreg's recurrences. They note their tensors, and leave each token as it is."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, dict[str, Any]]] = []

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        self._calls.append(("causal_conv", {"x": x, "weight": weight, "bias": bias}))
        return x.contiguous()

    def mamba1(self, *tensors: Tensor, **options: Any) -> Tensor:
        return self._scan("mamba1", ("x", "dt", "A", "B", "C"), tensors, options)["x"]

    def mamba2(self, *tensors: Tensor, **options: Any) -> Tensor:
        return self._scan("mamba2", ("x", "dt", "A", "B", "C"), tensors, options)["x"]

    def gated_delta(self, *tensors: Tensor, **_: Any) -> Tensor:
        names = "query", "key", "value", "decay", "beta"
        return self._scan("gated_delta", names, tensors, {})["value"]

    def _scan(
        self, name: str, names: tuple[str, ...], tensors: tuple[Tensor, ...], more: dict[str, Any]
    ) -> dict[str, Tensor]:
        named = {key: tensor.contiguous() for key, tensor in zip(names, tensors, strict=True)}
        self._calls.append((name, more | named))
        return named

    def recurrence(self) -> tuple[Recurrence, int]:
        """What the calls' shapes say, and how many times each key head was repeated."""
        match self._calls:
            case [("causal_conv", conv), *scans] if len(scans) < 2:
                channels, width = conv["weight"].shape
            case _:
                raise UnknownRecurrence("it is not one convolution with at most one scan after it")
        match scans:
            case [("mamba1", scan)]:
                return Mamba1(channels=channels, state_size=scan["A"].shape[1], conv_width=width), 1
            case [("mamba2", scan)]:
                (_, heads, dim), (_, groups, size) = scan["x"].shape, scan["B"].shape
                sizes = {"num_heads": heads, "head_dim": dim, "state_size": size, "groups": groups}
                return Mamba2(**sizes, conv_width=width), 1
            case [("gated_delta", scan)]:
                (_, heads, value_dim), (_, given, key_dim) = scan["value"].shape, scan["key"].shape
                rule = GatedDelta(
                    num_heads=heads,
                    num_key_heads=(channels - heads * value_dim) // (2 * key_dim),
                    key_dim=key_dim,
                    value_dim=value_dim,
                    channel_decay=scan["decay"].dim() == 3,
                    conv_width=width,
                )
                return rule, given // rule.num_key_heads
        return CausalConv(channels=channels, conv_width=width), 1

    def check(self, recurrence: Recurrence, out: Tensor, key_repeats: int) -> None:
        """The runtime must take the calls, and tokens must meet in no other way."""
        bound = bind_calls(recurrence, [out] * len(recurrence.tensors()), out.dtype)
        by_token = [out]
        for name, arguments in self._calls:
            for key in arguments.keys() & {"query", "key"}:
                given, arguments[key] = arguments[key], arguments[key][:, ::key_repeats]
                if not torch.equal(given, arguments[key].repeat_interleave(key_repeats, 1)):
                    raise UnknownRecurrence("its key heads are not those that it convolves")
            bound.pop(name).check(0, arguments, len(out))
            by_token += [arguments[key] for key in arguments.keys() & _BY_TOKEN]
        errors = [row_error(rows[len(TWINS) :], rows[list(TWINS)]) for rows in by_token]
        if not torch.stack(errors).max() <= TOLERANCE[out.dtype]:
            raise UnknownRecurrence("its tokens also meet outside the convolution and the scan")


_BY_TOKEN = {"x", "dt", "B", "C", "query", "key", "value", "decay", "beta"}
