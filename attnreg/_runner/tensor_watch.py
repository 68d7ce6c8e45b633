"""Noticing, at a constant cost a step, that a tensor which the graphs read has been replaced.

A search at each step would grow with the model. So torch tells us of the changes that it can, and
only then are the tensors looked through.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.nn.modules import module as hooks

from attnreg._contract.cache import identity
from attnreg._errors import StepError

_CHECKS_A_LOOK = 8

Member: TypeAlias = torch.Tensor | nn.Module | None


class _Watched(NamedTuple):
    get: Callable[[], torch.Tensor | None]
    memory: object
    description: str


class _Place(NamedTuple):
    """Where a module keeps a weight, or a submodule with weights."""

    members: Mapping[str, object]
    name: str
    identity: int
    owner: nn.Module | None


_NOWHERE = _Place({}, "", id(None), None)


class TensorWatch:
    """Watches a cache's tensors and a model's weights."""

    def __init__(self) -> None:
        self._is_suspect, self._checks = False, 0
        self._watched: dict[int, _Watched] = {}
        self._storages: list[object] = []
        self._replaced: list[tuple[weakref.ref[nn.Module], str, object]] = []
        self._turns: Iterator[_Watched] = iter(())
        self._owners: set[int] = set()
        self._places: list[_Place] = []
        self._next_place = itertools.repeat(_NOWHERE).__next__
        _listeners.add(self)

    def add(self, tensor: torch.Tensor, description: str, *, hold: bool) -> None:
        """Unless it is held, a tensor's death counts as its replacement."""
        get = (lambda: tensor) if hold else weakref.ref(tensor, self._suspect)
        self._watched.setdefault(id(tensor), _Watched(get, memory_of(tensor), description))
        self._turns = itertools.cycle(self._watched.values())
        if _is_dense(tensor):
            self._storages.append(weakref.ref(tensor.untyped_storage(), self._suspect))

    def add_weight(self, tensor: torch.Tensor) -> None:
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
        shape = "nested" if tensor.is_nested else tuple(tensor.shape)
        description = f"a {tensor.dtype} weight of shape {shape}"
        self.add(tensor, description, hold=isinstance(tensor, nn.Parameter))

    def add_modules(self, modules: Iterable[nn.Module]) -> None:
        """Note where these, and those inside them, keep the weights that have been added."""
        found = {id(each): each for module in modules for each in module.modules()}
        self._places = [
            _Place(members, name, id(member), module)
            for module in found.values()
            if not isinstance(module, torch.jit.ScriptModule)
            for members in _members(module)
            for name, member in members.items()
            if member is not None and self._has_weights(member)
        ]
        self._owners = {id(place.owner) for place in self._places}
        # What is done to a whole model, such as `to_empty`, shows in any one tensor's place.
        of_tensors = [place for place in self._places if place.identity in self._watched]
        self._next_place = itertools.cycle(of_tensors or [_NOWHERE]).__next__

    def check(self, *_: object) -> None:
        """Raise if a change was announced. It also looks at one place, and at times one tensor."""
        self._checks += 1
        members, name, identity, _owner = self._next_place()
        one = None if self._checks % _CHECKS_A_LOOK else next(self._turns, None)
        if self._is_suspect or id(members.get(name)) != identity or (one and _has_moved(one)):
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
        self.add_modules(())

    def _find_change(self) -> str | None:
        for owner, name, old in list(self._replaced):
            if (module := owner()) is not None and getattr(module, name, None) is not old:
                return f"{type(module).__name__}.{name} has been replaced"
        self._replaced.clear()
        for members, name, known_id, holder in self._places:
            if id(members.get(name)) != known_id:
                return f"{type(holder).__name__}.{name} has been replaced"
        moved = next(filter(_has_moved, self._watched.values()), None)
        return moved and f"{moved.description} has been replaced or given other memory"

    def _suspect(self, *_: object) -> None:
        self._is_suspect = True

    def _has_weights(self, member: torch.Tensor | nn.Module) -> bool:
        if not isinstance(member, nn.Module):
            return id(member) in self._watched
        inside = itertools.chain(member.parameters(), member.buffers())
        return any(id(tensor) in self._watched for tensor in inside)

    def note_new_memory(self, tensor: torch.Tensor) -> None:
        self._is_suspect |= id(tensor) in self._watched

    def note_addition(self, module: nn.Module) -> None:
        """torch announces no deletion, but one is mostly followed by a new member."""
        self._is_suspect |= id(module) in self._owners

    def note_replacement(self, module: nn.Module, name: str, old: Member, new: Member) -> None:
        """An empty place, such as a bias of `None` or an `Identity`, counts once it is filled."""
        is_filled = id(module) in self._owners and _has_parameters(new) and not _has_parameters(old)
        if is_filled or (old is not None and self._has_weights(old)):
            self._replaced.append((weakref.ref(module), name, old))
            self._is_suspect = True


def memory_of(tensor: torch.Tensor) -> object:
    """What a graph freezes of a tensor."""
    if not _is_dense(tensor):
        return tensor.dtype, tensor.is_nested or tensor.shape
    return identity(tensor)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _members(module: nn.Module) -> tuple[Mapping[str, Any], ...]:
    return module._parameters, module._buffers, module._modules


def _has_parameters(member: Member) -> bool:
    if isinstance(member, nn.Module):
        return next(member.parameters(), None) is not None
    return isinstance(member, nn.Parameter)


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

    def _registered(self, module: nn.Module, name: str, new: Member) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        # A scripted module's members are no dicts, and have no `get`.
        olds = [members[name] for members in _members(module) if name in members]
        for watch in self._alive():
            if not olds or olds[0] is None:
                watch.note_addition(module)
            if olds and olds[0] is not new:
                watch.note_replacement(module, name, olds[0], new)

    def _alive(self) -> list[TensorWatch]:
        return [watch for each in self._watches if (watch := each())]


_listeners = _Listeners()
