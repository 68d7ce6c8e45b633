"""Changing which kernels a transformers module calls, for that module alone.

transformers binds its kernels to global names at import, so the clone's methods get globals of
their own.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, TypeAlias

from torch import nn

Function: TypeAlias = Callable[..., Any]


def with_stand_ins(function: object, stand_ins: Mapping[str, Function]) -> Function | None:
    """A copy that calls these in place of transformers' functions of their names, if it has any."""
    return _copier(lambda _: None, stand_ins)(function)


def _copier(
    substitute: Callable[[FunctionType], Function | None], stand_ins: Mapping[str, Function]
) -> Callable[[object], Function | None]:
    copies: dict[FunctionType, Function | None] = {}

    def copy(function: object) -> Function | None:
        """A copy, if it reaches a kernel through its closure or its file's other functions."""
        if isinstance(function, nn.Module):  # the `kernels` package turns functions into modules
            method = getattr(function.forward, "__func__", None)
            if stand_ins and method and (wrapped := _closure(method).get("func")):
                return copy(wrapped)  # the module may pass its calls to another that we cannot see
            forward = copy(method)
            return MethodType(forward, function) if forward else None
        if not isinstance(function, FunctionType):
            return None
        if function not in copies:
            copies[function] = None  # ends a recursion
            copies[function] = substitute(function) or _rebound(function, copy, stand_ins)
        return copies[function]

    return copy


def avoid_gpu_kernels(model: nn.Module) -> None:
    """Make its modules call transformers' PyTorch forms of fla's, mamba-ssm's and causal-conv1d's.

    If those are installed, transformers 5.17 calls them whatever the device.
    """
    without_kernels = _copier(_torch_form, {})
    methods = {
        kind: {name: without_kernels(inspect.getattr_static(kind, name)) for name in dir(kind)}
        for kind in set(map(type, model.modules()))
    }
    for module in model.modules():
        for name, function in methods[type(module)].items():
            if function:
                vars(module).setdefault(name, MethodType(function, module))


def _torch_form(function: FunctionType) -> Callable[..., Any] | None:
    """What `use_kernel_func_from_hub_with_fallback` falls back to, if it has found a kernel."""
    bound = _closure(function)
    plain: Callable[..., Any] | None = bound.get("torch_function")
    if plain is None or bound.get("implementation", plain) is plain:
        return None
    known = inspect.signature(plain).parameters
    if "kwargs" in known:
        return plain
    return lambda *args, **kwargs: plain(*args, **{k: v for k, v in kwargs.items() if k in known})


def _rebound(
    function: FunctionType, replace: Callable[[object], object], stand_ins: Mapping[str, Function]
) -> FunctionType | None:
    """A copy that uses the replacements of what it refers to, if there are any."""
    code, names = function.__code__, function.__globals__
    used = {name: names.get(name) for name in code.co_names}
    file = names.get("__name__")
    in_file = {
        name: each
        for name, each in used.items()
        if isinstance(each, nn.Module) or (inspect.isfunction(each) and each.__module__ == file)
    }
    new_names = {name: new for name, old in in_file.items() if (new := replace(old))}
    if str(file).startswith("transformers.models."):  # elsewhere a name may mean something else
        new_names |= {name: stand_ins[name] for name in stand_ins if used.get(name)}
    cells = {k: CellType(new) for k, old in _closure(function).items() if (new := replace(old))}
    if not (new_names or cells):
        return None
    closure = tuple(map(cells.get, code.co_freevars, function.__closure__ or ()))
    if stand_ins and new_names:
        # Dynamo would look the globals up in the module of that name.
        names = {name: each for name, each in names.items() if name != "__name__"}
    copy = FunctionType(
        code, names | new_names if new_names else names, None, function.__defaults__, closure
    )
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    return values
