"""Watching torch's operators on the CPU, to hold code to the rules of a device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from attnreg._errors import HostReadError

P = ParamSpec("P")
R = TypeVar("R")
aten = torch.ops.aten

# On the CPU these read memory without going through any operator.
_READING_METHODS = {
    torch.Tensor.tolist,
    torch.Tensor.numpy,
    torch.Tensor.cpu,
    torch.Tensor.__array__,
    torch.Tensor.__repr__,
}
_MASKED_WRITES = {aten.index_put_.default, aten.index_put.default}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Watcher:
    """Sees each operator and opaque call. This one only makes the call."""

    def call(self, function: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        return function(*args, **kwargs)


_watcher: ContextVar[Watcher | None] = ContextVar("attnreg_watcher", default=None)


@contextlib.contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    """Pass every operator to `watcher`, and raise `HostReadError` on any read of values."""
    token = _watcher.set(watcher)
    try:
        with _MethodGuard(), _OperatorGuard(watcher):
            yield
    finally:
        _watcher.reset(token)


def opaque(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` as one kernel launch.

    On a device this is a plain call. The recorded driver cannot see work that bypasses torch's
    operators, such as an interpreted Triton kernel, so it records this call whole: each replay
    makes it again with the same tensors and the captured values of all other arguments. Pass
    everything that it uses as an argument.
    """
    watcher = _watcher.get()
    if watcher is None:
        return function(*args, **kwargs)
    token = _watcher.set(None)
    try:
        with _disable_current_modes(), contextlib.ExitStack() as lifted:
            # Modes are lifted and not disabled, as the function may use its own.
            while torch._C._len_torch_function_stack():
                lifted.enter_context(_pop_mode_temporarily())
            return watcher.call(function, args, kwargs)
    finally:
        _watcher.reset(token)


class _MethodGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READING_METHODS:
            raise HostReadError(f"Tensor.{func.__name__}() reads a tensor back to the host")
        if func is torch.nn.functional.one_hot and [*args[1:], *kwargs.values(), -1][0] > 0:
            # Only the CPU's version reads its input, to check the range.
            return opaque(func, *args, **kwargs)
        return func(*args, **kwargs)


class _OperatorGuard(TorchDispatchMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if func.namespace == "aten" and _is_composite(func):
            # Inference mode hands these over whole, which would hide the reads inside them.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if _reads_values(func, args, kwargs):
            raise HostReadError(f"{func} reads a tensor back to the host")
        return opaque(func, *args, **kwargs)


def _is_composite(func: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(func.name(), _COMPOSITE) and not has_kernel(func.name(), "CPU")


def _reads_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the result, or its shape, depends on values that the host would have to read."""
    if func is aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    if func in _MASKED_WRITES:
        is_fill = args[2].numel() == 1 and sum(index is not None for index in args[1]) == 1
        return any(map(_is_mask, args[1])) and not is_fill
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
