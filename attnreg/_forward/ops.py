"""What a model calls."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch

from attnreg._errors import StepError
from attnreg._forward.context import NoCache, current_context, set_forward_context
from attnreg._forward.tape import CALLS, TAPE
from attnreg._graphs.capture import current_capture, piecewise_capture

P = ParamSpec("P")
R = TypeVar("R")


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Store one layer's new keys and values, and attend to each request's cache.

    Args:
        query: `[tokens, num_heads, key_dim]`.
        key: `[tokens, cache_heads, key_dim]`.
        value: `[tokens, cache_heads, value_dim]`. For latent attention, `key[..., :rank]`.
        layer: The layer's index in the plan.
        sinks: `[num_heads]`, if and only if the layer's spec has sinks.

    Returns:
        `[tokens, num_heads, value_dim]`, with finite padding rows.
    """
    if not query.dim() == key.dim() == value.dim() == 3:
        raise StepError(f"layer {layer}: query, key and value must each be [tokens, heads, dim]")
    query, key, value = (t if t.stride(-1) == 1 else t.contiguous() for t in (query, key, value))
    sinks = None if sinks is None else sinks.float().contiguous()
    out = query.new_empty((*query.shape[:2], value.shape[2]))
    run = torch.ops.attnreg.attention if torch.compiler.is_compiling() else _attention
    run(out, query, key, value, sinks, layer)
    return out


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
    if not torch.compiler.is_dynamo_compiling():
        current_context().per_request.append(weakref.ref(x))
    elif TAPE.last_tokens is not None:
        TAPE.per_request.append(x)
    return x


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
) -> None:
    current_context().attend(layer, query, key, value, out, sinks)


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
    _attention: "Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor? sinks, int layer",
    _recurrent: "Tensor(a!) out, Tensor hidden, int layer",
    _eagerly: "int call, Tensor(a!)[] tensors, SymInt[] integers, Tensor(b!)[] results",
}
for _function, _schema in _SCHEMAS.items():
    define_layer_op(_function, _schema)
