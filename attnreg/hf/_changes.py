"""Noticing that a model is no longer the one that was cloned and captured."""

import copy
import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as hooks

from attnreg.hf._adapter.contents import contents
from attnreg.hf._adapter.wrappers import unwrap

_ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
# Each live watch's alarm, and the ids of its modules.
_watched: dict[threading.Event, set[int]] = {}


class ModelWatch:
    """Remembers all that a model holds but its tensors' values, which the clone shares.

    Both checks return what has changed, as the start of a message, or `None`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._source, self._expired = model, ""
        inner = unwrap(model)
        held = list(contents(inner))
        self._state = _state(held)
        # The alarm only prompts a search: a module may be given what it had before.
        alarm = self._alarm = threading.Event()
        self._storages = [
            weakref.ref(each.untyped_storage(), lambda _: alarm.set())
            for _, each in held
            if _is_dense(each)
        ]
        _hook_registrations()
        _watched[alarm] = {id(module) for module in model.modules()}
        weakref.finalize(self, _watched.pop, alarm)
        # What is done to a whole model shows in any one part of it. The head is often set alone.
        head = inner.get_output_embeddings()
        ends = [inner.get_input_embeddings().weight, *(head.parameters() if head else ())]
        self._addresses = [(weight, weight.data_ptr()) for weight in ends]
        self._switches = _adapter_switches(inner)

    def search(self) -> str | None:
        """Compare everything."""
        if self._expired:
            return self._expired
        self._alarm.clear()
        before, now = self._state, _state(contents(unwrap(self._source)))
        if before == now:
            return None
        self._alarm.set()
        name = next(name for name in before | now if before.get(name) != now.get(name))
        return f"the model has changed since its graphs were captured ({name or 'as a whole'})"

    def poll(self) -> str | None:
        """Search only if there is a sign of change. The cost does not grow with the model."""
        if self._alarm.is_set() or any(each.data_ptr() != at for each, at in self._addresses):
            return self.search()
        for layer, name, value in self._switches:
            if getattr(layer, name) != value:
                return self.search()
        return None

    def expire(self, cause: str) -> None:
        """Make both checks return `cause` from now on."""
        self._expired = cause
        self._alarm.set()


def _state(held: Iterable[tuple[str, Any]]) -> dict[str, tuple[Any, ...]]:
    return {name: _mark(value) for name, value in held}


def _mark(value: Any) -> tuple[Any, ...]:
    """Equal for the same value. An object is held beside its id, so that no other can take it."""
    if value is None or isinstance(value, str | int | float):
        return (value,)
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes())
    if _is_dense(value):
        memory = (weakref.ref(value.untyped_storage()), value.data_ptr())
        return (id(value), value, *memory, value.dtype, value.shape, value.stride())
    return (id(value), value, type(value))


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _adapter_switches(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """The settings of one PEFT layer of each kind, for each set of adapters."""
    layers = {
        (type(module), *dict(module.named_parameters())): module
        for module in model.modules()
        if "merged_adapters" in vars(module)
    }
    return [
        (layer, name, copy.copy(getattr(layer, name)))
        for layer in layers.values()
        for name in _ADAPTER_SWITCHES
        if hasattr(layer, name)
    ]


@functools.cache
def _hook_registrations() -> None:
    """Once and for good: to remove a hook would break any thread that is going through them."""
    hooks.register_module_module_registration_hook(_on_registration)
    hooks.register_module_parameter_registration_hook(_on_registration)
    hooks.register_module_buffer_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, value: object) -> None:
    if torch.compiler.is_dynamo_compiling():  # what follows would break anyone's trace
        return
    for alarm, modules in _watched.copy().items():
        if id(module) in modules:
            alarm.set()
