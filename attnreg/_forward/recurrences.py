"""What a model calls in a layer whose spec names its recurrence.

Such a layer calls `causal_conv` once and then, if it has one, its scan once. Weights, `dt`,
`decay` and `beta` may have any floating dtype; the other tensors have the model's.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnreg._errors import StepError
from attnreg._forward.context import current_context
from attnreg._forward.ops import define_layer_op, run_layer


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    layer: int,
    silu: bool = False,
) -> torch.Tensor:
    """Convolve each channel of each request with its own last inputs.

    Args:
        x: `[tokens, channels]`.
        weight: `[channels, conv_width]`. The last column weighs the token itself.
        bias: `[channels]`.
        layer: The layer's index in the plan.
        silu: Whether SiLU is applied to the result.

    Returns:
        `[tokens, channels]`, with finite padding rows.
    """
    out = x.new_empty(x.shape)
    run = torch.ops.attnreg.causal_conv if torch.compiler.is_compiling() else _causal_conv
    run(out, _rows(x), _whole(weight), _whole(bias), bool(silu), layer)
    return out


def mamba2(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    layer: int,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> torch.Tensor:
    """Run Mamba-2's scan over each request, from its own state.

    For each token and head, `step = softplus(dt + dt_bias)`, clamped to `dt_limit`. The state
    becomes `exp(step * A) * state + step * outer(x, B)`, and the result is `state @ C + D * x`.

    Args:
        x: `[tokens, num_heads, head_dim]`.
        dt: `[tokens, num_heads]`.
        A: `[num_heads]`, negative.
        B: `[tokens, groups, state_size]`.
        C: Likewise.
        layer: The layer's index in the plan.
        D: `[num_heads]`.
        dt_bias: `[num_heads]`.
        dt_limit: The least and the largest step.

    Returns:
        A tensor like `x`, with finite padding rows.
    """
    out, (least, most) = x.new_empty(x.shape), dt_limit
    if not least <= most:
        raise StepError(f"layer {layer}: dt_limit must be (least, most), not {dt_limit}")
    run = torch.ops.attnreg.mamba2 if torch.compiler.is_compiling() else _mamba2
    tensors = _rows(x), _rows(dt), _whole(A), _rows(B), _rows(C), _whole(D), _whole(dt_bias)
    run(out, *tensors, float(least), None if most == math.inf else float(most), layer)
    return out


def mamba1(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    layer: int,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run Mamba's selective scan: as `mamba2` with heads of one channel, but for `A`'s shape.

    Args:
        x: `[tokens, channels]`.
        dt: Likewise.
        A: `[channels, state_size]`, negative.
        B: `[tokens, state_size]`.
        C: Likewise.
        layer: The layer's index in the plan.
        D: `[channels]`.
        dt_bias: `[channels]`.
    """
    out = x.new_empty(x.shape)
    run = torch.ops.attnreg.mamba1 if torch.compiler.is_compiling() else _mamba1
    run(out, _rows(x), _rows(dt), _whole(A), _rows(B), _rows(C), _whole(D), _whole(dt_bias), layer)
    return out


def gated_delta(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    *,
    layer: int,
    scale: float | None = None,
    normalize: bool = True,
) -> torch.Tensor:
    """Run the gated delta rule over each request, from its own state.

    For each token and head, the `[key_dim, value_dim]` state is multiplied by `exp(decay)`, and
    then gains `beta * outer(key, value - key @ state)`. The result is `scale * query @ state`.

    Args:
        query: `[tokens, num_key_heads, key_dim]`.
        key: Likewise.
        value: `[tokens, num_heads, value_dim]`.
        decay: The decay's logarithm, at most 0: `[tokens, num_heads]`, or with `channel_decay`,
            `[tokens, num_heads, key_dim]`.
        beta: `[tokens, num_heads]`.
        layer: The layer's index in the plan.
        scale: `key_dim ** -0.5` unless given.
        normalize: Whether queries and keys are first divided by `sqrt(sum of squares + 1e-6)`.

    Returns:
        A tensor like `value`, with finite padding rows.
    """
    out = value.new_empty(value.shape)
    run = torch.ops.attnreg.gated_delta if torch.compiler.is_compiling() else _gated_delta
    tensors = _rows(query), _rows(key), _rows(value), _rows(decay), _rows(beta)
    run(out, *tensors, None if scale is None else float(scale), bool(normalize), layer)
    return out


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each row contiguous. A slice of a wider projection is not copied."""
    size = 1
    for dim in range(tensor.dim() - 1, 0, -1):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != size:
            return tensor.contiguous()
        size *= tensor.shape[dim]
    return tensor


def _whole(weight: torch.Tensor | None) -> torch.Tensor | None:
    return None if weight is None else weight.contiguous()


def _causal_conv(out: torch.Tensor, x: Any, weight: Any, bias: Any, silu: bool, layer: int) -> None:
    arguments = {"x": x, "weight": weight, "bias": bias, "silu": silu}
    run_layer(_recur, out, "causal_conv", arguments, layer)


def _mamba2(out: torch.Tensor, *args: Any) -> None:
    *tensors, least, most, layer = args
    limit = (least, math.inf if most is None else most)
    run_layer(_recur, out, "mamba2", _mamba_arguments(*tensors, limit), layer)


def _mamba1(out: torch.Tensor, *args: Any) -> None:
    run_layer(_recur, out, "mamba1", _mamba_arguments(*args[:-1], (0.0, math.inf)), args[-1])


def _mamba_arguments(*args: Any) -> dict[str, Any]:
    return dict(zip(("x", "dt", "A", "B", "C", "D", "dt_bias", "dt_limit"), args, strict=True))


def _gated_delta(out: torch.Tensor, *args: Any) -> None:
    *tensors, scale, normalize, layer = args
    arguments = dict(zip(("query", "key", "value", "decay", "beta"), tensors, strict=True))
    arguments["scale"] = tensors[0].shape[-1] ** -0.5 if scale is None else scale
    run_layer(_recur, out, "gated_delta", {**arguments, "normalize": normalize}, layer)


def _recur(out: torch.Tensor, name: str, arguments: dict[str, Any], layer: int) -> None:
    current_context().recur(layer, name, arguments, out)


_MAMBA = "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? dt_bias"
_SCHEMAS: dict[Callable[..., None], str] = {
    _causal_conv: "Tensor x, Tensor weight, Tensor? bias, bool silu",
    _mamba1: _MAMBA,
    _mamba2: f"{_MAMBA}, float least, float? most",
    _gated_delta: "Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta, "
    "float? scale, bool normalize",
}
for _function, _schema in _SCHEMAS.items():
    define_layer_op(_function, f"Tensor(a!) out, {_schema}, int layer")
