"""What a model calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import torch

from attnreg._errors import StepError
from attnreg._runtime.capture import current_capture
from attnreg._runtime.forward import NoCache, current_pass, running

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
    out = _output(query, (*query.shape[:2], value.shape[2]))
    _break_pieces(_attend, layer, query, key, value, out, sinks)
    return out


def recurrent(hidden: torch.Tensor, *, layer: int) -> torch.Tensor:
    """Run one state layer's mixer over each request's rows of `hidden`, with its own state.

    Args:
        hidden: `[tokens, ...]`.
        layer: The layer's index in the plan, and in the runner's `mixers`.
    """
    out = _output(hidden, hidden.shape)
    _break_pieces(_mix, layer, hidden, out)
    return out


def eagerly(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call code that cannot be captured, such as code that reads back to the host.

    It runs between piecewise graphs, and must be named in `Config.uncapturable`. Pass it every
    tensor that changes from step to step. Its results must keep their shapes at each size.
    """
    capture = current_capture()
    if capture is None:
        return function(*args, **kwargs)
    result: R = capture.eager(function, *args, **kwargs)
    capture.resume()
    return result


def without_cache() -> AbstractContextManager[None]:
    """A scope in which `attention` and `recurrent` return zeros and need no cache or runner.

    Use it to measure the model's peak memory before the cache is sized.
    """
    return running(NoCache())


def _output(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    filled = current_pass().fills_every_row and not _in_pieces()
    return like.new_empty(shape) if filled else like.new_zeros(shape)


def _in_pieces() -> bool:
    capture = current_capture()
    return capture is not None and capture.piecewise


def _break_pieces(function: Callable[..., None], *args: object) -> None:
    if _in_pieces():
        eagerly(function, *args)
    else:
        function(*args)


# A replay calls these again under a later pass, so they look the pass up each time.
def _attend(
    layer: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor,
    sinks: torch.Tensor | None,
) -> None:
    current_pass().attend(layer, query, key, value, out, sinks)


def _mix(layer: int, hidden: torch.Tensor, out: torch.Tensor) -> None:
    current_pass().mix(layer, hidden, out)
