"""What a model calls."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, ParamSpec, TypeVar, overload

import torch

from attnreg._errors import StepError
from attnreg._forward.context import NoCache, current_context, set_forward_context
from attnreg._forward.tape import CALLS, TAPE
from attnreg._graphs.capture import current_capture, piecewise_capture

P = ParamSpec("P")
R = TypeVar("R")


@overload
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Store one layer's new keys and values, and attend to each request's cache.

    A layer with a `kv_source` passes the key and value that its source did.

    Args:
        query: `[tokens, num_heads, key_dim]`.
        key: `[tokens, cache_heads, key_dim]`.
        value: `[tokens, cache_heads, value_dim]`. For latent attention, `key[..., :rank]`.
        layer: The layer's index in the plan.
        sinks: `[num_heads]`, if and only if the layer's spec has sinks.
        slopes: `[num_heads]`, if and only if it has `alibi`. A score falls by its head's slope for
            each token between the key and the query. The softmax's scale does not apply to that.
        indices: What `select_tokens` returned in this step, if and only if it has an indexer.
        return_lse: Whether to return the log-sum-exp too. It needs `Config(lse=True)`.

    Returns:
        `[tokens, num_heads, value_dim]`, with finite padding rows. With `return_lse`, also float32
        `[tokens, num_heads]`: the natural logarithm of each softmax's denominator.
    """
    if key is None or value is None:
        raise StepError(
            f"layer {layer}: give key and value; with a kv_source, the ones that its source gave"
        )
    if not query.dim() == key.dim() == value.dim() == 3:
        raise StepError(f"layer {layer}: query, key and value must each be [tokens, heads, dim]")
    query, key, value = dense_rows(query), dense_rows(key), dense_rows(value)
    out, lse = query.new_empty((*query.shape[:2], value.shape[2])), new_lse(query, return_lse)
    run = torch.ops.attnreg.attention if torch.compiler.is_compiling() else _attention
    run(out, query, key, value, floats(sinks), layer, lse, floats(slopes), indices)
    return out if lse is None else (out, lse)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def floats(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def new_lse(query: torch.Tensor, is_wanted: bool) -> torch.Tensor | None:
    """It starts as zeros, which padding rows keep where a backend does not see them."""
    return query.new_zeros(query.shape[:2], dtype=torch.float32) if is_wanted else None


def recurrent(hidden: torch.Tensor, *, layer: int) -> torch.Tensor:
    """Run one state layer's mixer over each request's rows of `hidden`, with its own state.

    Args:
        hidden: `[tokens, ...]`.
        layer: The layer's index in the plan, and in the runner's `mixers`.
    """
    out = hidden.new_empty(hidden.shape)
    run = torch.ops.attnreg.recurrent if torch.compiler.is_compiling() else _recurrent
    run(out, hidden, layer)
    return out


def last_tokens(x: torch.Tensor) -> torch.Tensor:
    """The row of each request's last token, which is all that the output head and sampling need.

    Args:
        x: `[tokens, ...]`.

    Returns:
        `[requests, ...]`. Like `x`, it ends with padding rows, which repeat the first token's.
    """
    _check_tensor("last_tokens", x)
    if not torch.compiler.is_dynamo_compiling():
        return per_request(current_context().last_rows(x))
    if TAPE.last_tokens is None:
        # An engine's own torch.compile: the rows are not among the trace's inputs.
        rows: torch.Tensor = torch.compiler.disable(last_tokens)(x)
        return rows
    return per_request(x.index_select(0, TAPE.last_tokens))


def per_request(x: torch.Tensor) -> torch.Tensor:
    """Mark a tensor that the forward function returns as having a row for each request.

    Returns:
        `x` itself. Return that very tensor: one that is computed from it is not marked.
    """
    _check_tensor("per_request", x)
    if not torch.compiler.is_dynamo_compiling():
        current_context().per_request.append(weakref.ref(x))
    elif TAPE.last_tokens is not None:
        TAPE.per_request.append(x)
    return x


def _check_tensor(function: str, x: object) -> None:
    if not isinstance(x, torch.Tensor):
        raise StepError(f"{function} takes one tensor, not {type(x).__name__}")


def eagerly(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call code that cannot be captured, such as code that reads back to the host.

    It runs between piecewise graphs, and must be named in `Config.uncapturable`. Pass it every
    tensor that changes from step to step. Its results must keep their shapes at each size.
    Graphs see copies of them, so do not rely on a result being a view of an argument.
    """
    result: R
    if not torch.compiler.is_dynamo_compiling():
        capture = current_capture()
        result = capture.eager(function, *args, **kwargs) if capture else function(*args, **kwargs)
    elif TAPE.calls is None:
        # An engine's own torch.compile: nothing has told us the shapes of the results.
        result = torch.compiler.disable(eagerly)(function, *args, **kwargs)
    else:
        result = TAPE.trace_call((args, kwargs))
    return result


def without_cache(requests: int | None = None) -> AbstractContextManager[None]:
    """A scope in which attention and state layers return zeros and need no cache or runner.

    Use it to measure the model's peak memory before the cache is sized.

    Args:
        requests: The most rows that `last_tokens` gives. By default, one for each token.
    """
    return set_forward_context(NoCache(requests))


def run_layer(function: Callable[..., None], out: torch.Tensor, *args: object) -> None:
    """Call `function(out, *args)`, between piecewise graphs if those are being captured."""
    if capture := piecewise_capture():
        capture.layer(function, out, *args)
    else:
        function(out if current_context().fills_every_row else out.zero_(), *args)


# A replay calls these again in a later step, so they look the context up each time.
def _attend(
    out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    layer: int,
    lse: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
) -> None:
    tensors = query, key, value, out, sinks
    current_context().attend(layer, *tensors, lse=lse, slopes=slopes, indices=indices)


def _mix(out: torch.Tensor, hidden: torch.Tensor, layer: int) -> None:
    current_context().mix(layer, hidden, out)


def _attention(out: torch.Tensor, *args: object) -> None:
    run_layer(_attend, out, *args)


def _recurrent(out: torch.Tensor, *args: object) -> None:
    run_layer(_mix, out, *args)


def _eagerly(handle: int, *args: Any) -> None:
    eagerly(CALLS[handle], *args)


def define_layer_op(function: Callable[..., None], arguments: str) -> None:
    """An operator that allocates nothing: its results' buffers belong to the graph before it."""
    name = function.__name__.removeprefix("_")
    # By default Inductor copies an argument unless it can prove that its strides are exact.
    _LIBRARY.define(f"{name}({arguments}) -> ()", tags=[torch.Tag.needs_fixed_stride_order])
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnreg::{name}", lambda *args: None, lib=_LIBRARY)
    LAYER_OPS[getattr(torch.ops.attnreg, name)] = function


LAYER_OPS: dict[Any, Callable[..., None]] = {}
"""The operators that stand for a model's calls in a trace, each with the function behind it."""

_LIBRARY = torch.library.Library("attnreg", "DEF")
_SCHEMAS: dict[Callable[..., None], str] = {
    _attention: "Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor? sinks, "
    "int layer, Tensor(b!)? lse=None, Tensor? slopes=None, Tensor? indices=None",
    _recurrent: "Tensor(a!) out, Tensor hidden, int layer",
    _eagerly: "int call, Tensor(a!)[] tensors, SymInt[] integers, Tensor(b!)[] results",
}
for _function, _schema in _SCHEMAS.items():
    define_layer_op(_function, _schema)
