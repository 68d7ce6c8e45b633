"""Standing between the runtime and a backend, to see what the backend's output cannot show."""

import contextlib
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch

from attnreg._contract.step import visible_columns
from attnreg._errors import PluginError
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg._registry.hooks import hookimpl
from attnreg._registry.plugin import Plugin
from attnreg._runner import Backend, BackendContext, HostLengths, Step
from attnreg._specs.config import Config
from attnreg._specs.layers import Spec
from attnreg._specs.report import BackendInfo, Refusal, Support
from attnreg.kit._footprint import own_classes, reachable, storage_address
from attnreg.kit._tracked import untouched

_GUARD_BYTES = 2**18
_GUARD = 0xA5


class SpiedPlugin:
    """A plugin's hooks, but for building each backend inside a `Spy`, on a guarded workspace.

    Args:
        nan_slot: As for `Spy`.

    Attributes:
        spies: One for each group that it serves.
    """

    def __init__(self, plugin: Plugin, *, nan_slot: int | None) -> None:
        self.name, self._plugin, self._nan_slot = plugin.name, plugin, nan_slot
        self.spies: list[Spy] = []
        self._guarded: torch.Tensor | None = None

    @hookimpl
    def attnreg_backend(self) -> BackendInfo:
        return self._plugin.info

    @hookimpl
    def attnreg_report(self, config: Config, spec: Spec) -> Support | Refusal:
        return self._plugin.report(config, spec)

    @hookimpl
    def attnreg_build(self, context: BackendContext) -> object:
        if self._guarded is None:
            size = len(context.workspace) + 2 * _GUARD_BYTES
            self._guarded = untouched([size], torch.uint8, context.workspace.device)
            if not self._guarded.is_cpu:  # a sparse file starts as zeros
                self._guarded.zero_()
            self._guarded[:_GUARD_BYTES] = self._guarded[-_GUARD_BYTES:] = _GUARD
        context = replace(context, workspace=self._guarded[_GUARD_BYTES:-_GUARD_BYTES])
        try:
            backend = self._plugin.build(context)
        except PluginError as error:
            raise error.__cause__ or error from None  # it is about to be wrapped again
        if not isinstance(backend, Backend):
            return backend
        is_paged = context.spec.kind != "state"
        self.spies.append(Spy(backend, context, self._nan_slot if is_paged else None))
        return self.spies[-1]

    def overran_workspace(self) -> bool:
        """Whether the bytes on either side of the workspace have changed."""
        if self._guarded is None:
            return False
        guards = torch.stack([self._guarded[:_GUARD_BYTES], self._guarded[-_GUARD_BYTES:]])
        is_resized = self._guarded.untyped_storage().nbytes() != len(self._guarded)
        return is_resized or not torch.equal(guards, torch.full_like(guards, _GUARD))


class Spy(Backend[Any, Any]):
    """Hands a backend outputs full of NaN, and remembers its steps and its graphs' metadata.

    Args:
        nan_slot: If given, the page table is as an engine's own may be: its rows lie apart, and
            outside a request's `page_range` it names the page of this slot, which holds NaN.

    Attributes:
        lent: The addresses of the storages that it was given, and so need not declare.
        may_read: Whether the backend may now read a tensor's values on the host.
        built: What it held when its constructor returned.
    """

    def __init__(
        self, backend: Backend[Any, Any], context: BackendContext, nan_slot: int | None
    ) -> None:
        super().__init__(context)
        self._nan_slot, self._tables = nan_slot, dict[object, torch.Tensor]()
        self._backend = backend
        self._graphs: list[tuple[int, object]] = []
        self._last_step: dict[str, tuple[Any, Any]] = {}
        self.clears_padding, self.may_read = backend.clears_padding, True
        self.lent = {storage_address(context.workspace)}
        self.built = [(path, v) for path, v in self.holdings() if isinstance(v, torch.Tensor)]

    def capture(self, step: Step) -> Any:
        step = self._load(step)
        metadata = self._backend.capture(step)
        self._graphs.append((step.shape.tokens, metadata))
        return metadata

    def replay(self, metadata: Any, step: Step) -> None:
        step = self._load(step)
        with self._rules():
            self._backend.replay(metadata, step)

    def eager(self, step: Step) -> Any:
        step = self._load(step)
        with self._rules():
            return self._backend.eager(step)

    def derive(self, metadata: Any, step: Step) -> None:
        with self._rules():
            self._backend.derive(metadata, self._shown(step))

    def forward(self, metadata: Any, step: Step, call: Any) -> None:
        call.out.fill_(math.nan)
        with self._rules():
            self._backend.forward(metadata, self._shown(step), call)

    def forward_extended(self, metadata: Any, step: Step, call: Any, extras: Any) -> None:
        for result in (call.out, extras.lse):
            if result is not None:
                result.fill_(math.nan)
        with self._rules():
            cast(Any, self._backend).forward_extended(metadata, self._shown(step), call, extras)

    def select_tokens(self, metadata: Any, step: Step, call: Any) -> None:
        call.out.zero_()
        with self._rules():
            cast(Any, self._backend).select_tokens(metadata, self._shown(step), call)

    def close(self) -> None:
        self._backend.close()

    def _rules(self) -> contextlib.AbstractContextManager[None]:
        device = self.context.driver.device
        return contextlib.nullcontext() if self.may_read else forbid_host_reads(device)

    def _load(self, step: Step) -> Step:
        if self._nan_slot is not None:
            table, key = step.page_table, _table_key(step)
            if not step.shape.captured or key not in self._tables:
                self._tables[key] = table.new_zeros(len(table), table.shape[1] + 3)[:, :-3]
            columns = torch.arange(table.shape[1], device=table.device)
            is_seen = visible_columns(columns, step.page_range) == columns
            self._tables[key].copy_(table.where(is_seen, self._nan_slot // self.context.page_size))
        self._remember(step := self._shown(step))
        return step

    def _shown(self, step: Step) -> Step:
        if self._nan_slot is None:
            return step
        return replace(step, page_table=self._tables[_table_key(step)])

    def _remember(self, step: Step) -> None:
        parts: dict[str, Any] = {f"device.{name}": t for name, t in step.device._asdict().items()}
        parts |= {
            name: getattr(step, name)
            for name in ("page_table", "page_range", "shares_pages", "lookahead")
        }
        self.lent.update(map(storage_address, parts.values()))
        self._last_step = {name: (tensor, tensor.clone()) for name, tensor in parts.items()}
        if isinstance(step.host, HostLengths):
            arrays = step.host._asdict().items()
            self._last_step |= {f"host.{name}": (array, array.copy()) for name, array in arrays}

    def changed_metadata(self) -> list[str]:
        """The parts of its last step that it has written to. The step is then forgotten."""
        parts, self._last_step = self._last_step, {}
        return [f"step.{name}" for name, (now, then) in parts.items() if (now != then).any()]

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        """The device tensors that graphs may use: the backend's own, and their metadata's."""
        found = [(f"self.{name}", value) for name, value in vars(self._backend).items()]
        for tokens, metadata in self._graphs:
            inside = reachable({"metadata": metadata}, self._backend)
            found += [(f"{path} of a {tokens}-token graph", value) for path, value in inside]
        device = self.context.driver.device
        return [
            (path, t) for path, t in found if isinstance(t, torch.Tensor) and t.device == device
        ]

    def holdings(
        self, *, graphs: bool = False, modules: bool = False
    ) -> Iterator[tuple[str, object]]:
        """All that the backend and its classes hold, and if asked its graphs and its modules."""
        classes = own_classes(self._backend)
        scopes: dict[str, Any] = {"self": self._backend} | {each.__name__: each for each in classes}
        if modules:
            scopes |= {each.__module__: sys.modules.get(each.__module__, each) for each in classes}
        roots = {
            f"{scope}.{name}": value
            for scope, holder in scopes.items()
            for name, value in vars(holder).items()
            if not name.startswith("__")
        }
        return reachable(
            roots | {"metadata": [each for _, each in self._graphs if graphs]}, self._backend
        )


def _table_key(step: Step) -> object:
    """A graph's table keeps its address. Eager steps each get a new one."""
    return step.shape.captured and step.page_table.shape
