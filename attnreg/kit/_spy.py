"""Standing between the runtime and a backend, to see what the backend's output cannot show."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from attnreg._errors import PluginError
from attnreg._registry.hooks import hookimpl
from attnreg._registry.plugin import Plugin
from attnreg._runner import Backend, BackendContext, Step
from attnreg._specs.config import Config
from attnreg._specs.layers import Spec
from attnreg._specs.report import BackendInfo, Refusal, Support


class SpiedPlugin:
    """A plugin's hooks, but for building each backend inside a `Spy`."""

    def __init__(self, plugin: Plugin, spies: list["Spy"]) -> None:
        self._plugin, self._spies = plugin, spies

    @hookimpl
    def attnreg_backend(self) -> BackendInfo:
        return self._plugin.info

    @hookimpl
    def attnreg_report(self, config: Config, spec: Spec) -> Support | Refusal:
        return self._plugin.report(config, spec)

    @hookimpl
    def attnreg_build(self, context: BackendContext) -> object:
        try:
            backend = self._plugin.build(context)
        except PluginError as error:
            raise error.__cause__ or error from None  # it is about to be wrapped again
        if not isinstance(backend, Backend):
            return backend
        self._spies.append(Spy(backend, context))
        return self._spies[-1]


class Spy(Backend[Any, Any]):
    """Hands a backend outputs full of NaN, and keeps the metadata of its graphs."""

    def __init__(self, backend: Backend[Any, Any], context: BackendContext) -> None:
        super().__init__(context)
        self._backend = backend
        self._graphs: list[tuple[int, object]] = []
        self.clears_padding = backend.clears_padding

    def capture(self, step: Step) -> Any:
        metadata = self._backend.capture(step)
        self._graphs.append((step.shape.tokens, metadata))
        return metadata

    def replay(self, metadata: Any, step: Step) -> None:
        self._backend.replay(metadata, step)

    def eager(self, step: Step) -> Any:
        return self._backend.eager(step)

    def derive(self, metadata: Any, step: Step) -> None:
        self._backend.derive(metadata, step)

    def forward(self, metadata: Any, step: Step, call: Any) -> None:
        call.out.fill_(math.nan)
        self._backend.forward(metadata, step, call)

    def close(self) -> None:
        self._backend.close()

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        """The device tensors that graphs may use: the backend's own, and their metadata's."""
        backend, device = self._backend, self.context.driver.device
        found = {f"self.{k}": v for k, v in vars(backend).items() if isinstance(v, torch.Tensor)}
        packages = {_package(each) for each in type(backend).__mro__} - {"attnreg", "builtins"}
        tensors = list(found.items())
        for tokens, metadata in self._graphs:
            inside = _tensors(metadata, "metadata", packages, {id(backend)})
            tensors += [(f"{path} of a {tokens}-token graph", each) for path, each in inside]
        return [(path, tensor) for path, tensor in tensors if tensor.device == device]


def _tensors(
    value: Any, path: str, packages: set[str], seen: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Looks into containers and the backend's own classes. A library's objects are its affair."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    children = {}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        children = {f"{path}[{key!r}]": item for key, item in items}
    elif isinstance(value, SimpleNamespace) or _package(type(value)) in packages:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        children = {f"{path}.{name}": getattr(value, name, None) for name in names}
    for child_path, child in children.items():
        yield from _tensors(child, child_path, packages, seen)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
