"""Noticing, at a constant cost a step, that a tensor which the graphs read has been replaced.

A search at each step would grow with the model. So torch tells us of the changes that it can, and
only then are the tensors looked through.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as hooks

from attnreg._errors import StepError

_CHECKS_A_LOOK = 8


class _Watched(NamedTuple):
    get: Callable[[], torch.Tensor | None]
    memory: object
    description: str


class TensorWatch:
    """Watches a cache's tensors and a model's weights."""

    def __init__(self) -> None:
        self._is_suspect, self._checks = False, 0
        self._watched: dict[int, _Watched] = {}
        self._storages: list[object] = []
        self._replaced: list[tuple[weakref.ref[nn.Module], str, object]] = []
        self._turns: Iterator[_Watched] = iter(())
        _listeners.add(self)

    def add(self, tensor: torch.Tensor, description: str, *, hold: bool) -> None:
        """Unless it is held, a tensor's death counts as its replacement."""
        get = (lambda: tensor) if hold else weakref.ref(tensor, self._suspect)
        self._watched.setdefault(id(tensor), _Watched(get, memory_of(tensor), description))
        self._turns = itertools.cycle(self._watched.values())
        if tensor.layout is torch.strided:
            self._storages.append(weakref.ref(tensor.untyped_storage(), self._suspect))

    def add_weight(self, tensor: torch.Tensor) -> None:
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
        description = f"a {tensor.dtype} weight of shape {tuple(tensor.shape)}"
        self.add(tensor, description, hold=isinstance(tensor, nn.Parameter))

    def check(self, *_: object) -> None:
        """Raise if a change has been announced. Now and then, one tensor is also looked at."""
        self._checks += 1
        one = None if self._checks % _CHECKS_A_LOOK else next(self._turns, None)
        if self._is_suspect or (one and _has_moved(one)):
            self.check_all()

    def check_all(self) -> None:
        self._is_suspect = False
        if change := self._find_change():
            self._is_suspect = True
            raise StepError(
                f"{change} since the start, and steps would still use the old one; "
                "call recapture(), or update tensors in place with copy_()"
            )

    def close(self) -> None:
        _listeners.discard(self)
        self._watched, self._storages, self._replaced, self._turns = {}, [], [], iter(())

    def _find_change(self) -> str | None:
        for owner, name, old in list(self._replaced):
            if (module := owner()) is not None and getattr(module, name, None) is not old:
                return f"{type(module).__name__}.{name} has been replaced"
        self._replaced.clear()
        moved = next(filter(_has_moved, self._watched.values()), None)
        return moved and f"{moved.description} has been replaced or given other memory"

    def _suspect(self, *_: object) -> None:
        self._is_suspect = True

    def note_new_memory(self, tensor: torch.Tensor) -> None:
        self._is_suspect |= id(tensor) in self._watched

    def note_replacement(self, module: nn.Module, name: str, old: torch.Tensor | nn.Module) -> None:
        inside = [*old.parameters(), *old.buffers()] if isinstance(old, nn.Module) else [old]
        if any(id(tensor) in self._watched for tensor in inside):
            self._replaced.append((weakref.ref(module), name, old))
            self._is_suspect = True


def memory_of(tensor: torch.Tensor) -> object:
    """What a graph freezes of a tensor."""
    if tensor.layout is not torch.strided:
        return tensor.dtype, tensor.shape
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _has_moved(one: _Watched) -> bool:
    return (tensor := one.get()) is None or memory_of(tensor) != one.memory


class _Listeners:
    """The hooks into torch, which are in place only while there is a watch."""

    def __init__(self) -> None:
        self._watches: tuple[weakref.ref[TensorWatch], ...] = ()
        self._lock, self._hooks = threading.RLock(), contextlib.ExitStack()

    def add(self, watch: TensorWatch) -> None:
        with self._lock:
            if not self._watches:
                self._install()
            self._watches += (weakref.ref(watch),)

    def discard(self, watch: TensorWatch) -> None:
        with self._lock:
            self._watches = tuple(each for each in self._watches if each() not in (watch, None))
            if not self._watches:
                self._hooks.close()

    def _install(self) -> None:
        def set_attribute(tensor: torch.Tensor, name: str, value: Any) -> None:
            super(torch.Tensor, tensor).__setattr__(name, value)
            # `Module.to` assigns `data`, and `swap_tensors` assigns `__class__`.
            if name in ("data", "__class__"):
                for watch in self._alive():
                    watch.note_new_memory(tensor)

        torch.Tensor.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]
        self._hooks.callback(delattr, torch.Tensor, "__setattr__")
        for register in (
            hooks.register_module_parameter_registration_hook,
            hooks.register_module_buffer_registration_hook,
            hooks.register_module_module_registration_hook,
        ):
            self._hooks.enter_context(register(self._registered))

    def _registered(self, module: nn.Module, name: str, new: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        for members in (module._parameters, module._buffers, module._modules):
            if (old := members.get(name)) is not None and old is not new:
                for watch in self._alive():
                    watch.note_replacement(module, name, old)

    def _alive(self) -> list[TensorWatch]:
        return [watch for each in self._watches if (watch := each())]


_listeners = _Listeners()
