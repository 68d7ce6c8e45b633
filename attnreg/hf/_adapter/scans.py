"""attnreg's recurrences under the names and signatures of transformers' own functions.

With no cache, a mixer hands all its tokens to these as one sequence. They run them as the step's
requests instead, each from its own state.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

# They choose between ways to compute the same thing.
_IGNORED = ("chunk_size", "use_mambapy", "use_associative_scan")


class UnknownRecurrence(Exception):
    """A mixer does something that no named recurrence does."""


def stand_ins(ops: Any, layer: int, key_repeats: int = 1) -> dict[str, Callable[..., Any]]:
    """By transformers' names.

    Args:
        ops: `attnreg`, or something with its functions.
        key_repeats: How many times the mixer has repeated each key head before the delta rule.
    """
    delta = functools.partial(_gated_delta, ops, layer, key_repeats)
    return {
        "causal_conv1d_fn": functools.partial(_causal_conv, ops, layer),
        "mamba_selective_scan": functools.partial(_mamba1, ops, layer),
        "mamba2_chunk_scan": functools.partial(_mamba2, ops, layer),
        "torch_chunk_gated_delta_rule": delta,
        "chunk_kimi_delta_attention": delta,
    }


def _causal_conv(
    ops: Any,
    layer: int,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: Any,
) -> Any:
    _require(activation in (None, "silu", "swish") and dilation == 1, options)
    silu = activation is not None
    return ops.causal_conv(_only(hidden_states).T, weight, bias, layer=layer, silu=silu).T[None]


def _mamba1(
    ops: Any,
    layer: int,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **options: Any,
) -> Any:
    _require(delta_softplus, options)
    x, dt, B, C = [_only(each).T for each in (hidden_states, dt, B, C)]
    out = ops.mamba1(x, dt, A, B.to(x.dtype), C.to(x.dtype), layer=layer, D=D, dt_bias=delta_bias)
    return (out if z is None else out * functional.silu(_only(z).T)).T[None]


def _mamba2(
    ops: Any,
    layer: int,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **options: Any,
) -> Any:
    _require(dt_softplus, options)
    x, dt, B, C = [_only(each) for each in (hidden_states, dt, B, C)]
    return ops.mamba2(x, dt, A, B, C, layer=layer, D=D, dt_bias=dt_bias, dt_limit=dt_limit)[None]


def _gated_delta(
    ops: Any,
    layer: int,
    key_repeats: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Any:
    _require(True, options)
    query, key = [_only(each)[:, ::key_repeats] for each in (query, key)]
    inputs = query, key, _only(value), _only(g), _only(beta)
    return ops.gated_delta(*inputs, layer=layer, normalize=use_qk_l2norm_in_kernel)[None], None


def _only(batch: Tensor) -> Tensor:
    if batch.shape[0] != 1:
        raise UnknownRecurrence("it has moved something other than requests into the batch")
    return batch[0]


def _require(is_usual: bool, options: Mapping[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    if not is_usual or any(name not in _IGNORED for name in given):
        raise UnknownRecurrence("it calls its kernels with options that attnreg lacks")
