"""One backend at work on one KV group."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from attnreg._contract.backend import (
    AttentionBackend,
    AttentionCall,
    Backend,
    BackendContext,
    StateCall,
    store_kv,
)
from attnreg._contract.cache import KVCache
from attnreg._contract.driver import Driver
from attnreg._contract.extras import AttentionExtras, IndexerCall
from attnreg._contract.recurrences import RecurrenceCall
from attnreg._contract.step import Step
from attnreg._errors import AttnregError, ConfigError, PluginError, describe
from attnreg._forward.attention_calls import CallChecker, first_rows, is_plain
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.groups import Group, Offer
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import AttentionSpec

R = TypeVar("R")


class GroupBackend:
    """Calls a backend's hooks, keeps its graphs' metadata, and checks the calls of its layers.

    Attributes:
        step: The one that was loaded last.
    """

    step: Step

    def __init__(self, plugin: Plugin, context: BackendContext, group: Group) -> None:
        self._name, self._context = f"{plugin.name} on {group}", context
        self._check, self._expands = CallChecker(context), "expanded_latent" in plugin.info.features
        self._device_type = context.driver.device.type
        self._graph_metadata: dict[Hashable, Any] = {}
        self._metadata: Any = None
        self._is_padding: torch.Tensor | None = None
        try:
            self._backend: Backend[Any, Any] = plugin.build(context)
        except PluginError as error:
            raise PluginError(f"{self._name}: {error}") from error.__cause__
        if not isinstance(self._backend, Backend):
            raise PluginError(f"{plugin.name} built {self._backend!r}, not an attnreg.Backend")

    @property
    def has_replay_hook(self) -> bool:
        """Whether the backend does anything on the host before a replay."""
        return not self._inherits(Backend, "replay", "fill")

    @property
    def has_default_write(self) -> bool:
        """Whether the backend stores all new keys and values, in torch, before it attends."""
        return self._inherits(AttentionBackend, "forward", "write")

    def _inherits(self, base: type, *names: str) -> bool:
        """Whether each of these methods is still the one of `base`."""
        hooks = (getattr(self._backend, name, None) for name in names)
        defaults = [getattr(base, name) for name in names]
        return [getattr(hook, "__func__", hook) for hook in hooks] == defaults

    def view(self, kv: KVCache) -> KVCache:
        """A layer's cache as the backend takes it: in its pages, and with scales of one form."""
        keys, values = self._in_kernel_pages(kv.keys), self._in_kernel_pages(kv.values)
        index_keys = None if kv.index_keys is None else self._in_kernel_pages(kv.index_keys)
        scales = (kv.key_scale, kv.value_scale)
        if not any(isinstance(each, torch.Tensor) for each in scales):
            return replace(kv, keys=keys, values=values, index_keys=index_keys)
        heads = keys.shape[2]
        key_scale, value_scale = (
            each.detach().expand(heads)
            if isinstance(each, torch.Tensor)
            else keys.new_full((heads,), each, dtype=torch.float32)
            for each in scales
        )
        return KVCache(keys, values, key_scale, value_scale, index_keys=index_keys)

    def _in_kernel_pages(self, pages: torch.Tensor) -> torch.Tensor:
        size = self._context.page_size
        try:
            return pages if pages.shape[1] == size else pages.view(-1, size, *pages.shape[2:])
        except RuntimeError:
            raise ConfigError(
                f"a cache with strides {pages.stride()} cannot be split into kernel pages of "
                f"{size}: its tokens must be evenly spaced across pages"
            ) from None

    def load(self, step: Step, graph: Hashable) -> None:
        """Run the hook that the step calls for. A captured step belongs to `graph`."""
        backend = self._backend
        if not step.shape.captured:
            metadata = self._guard(backend.eager, step)
        elif graph in self._graph_metadata:
            metadata = self._graph_metadata[graph]
            self._guard(backend.replay, metadata, step)
        else:
            metadata = self._graph_metadata[graph] = self._guard(backend.capture, step)
        self.step, self._metadata = step, metadata

    def derive(self) -> None:
        """Queue the device work that the group's layers share."""
        step, backend = self.step, self._backend
        self._guard(backend.derive, self._metadata, step)
        self._is_padding = None
        if not backend.clears_padding and (
            step.shape.captured or step.num_tokens < step.shape.tokens
        ):
            counts = step.device.counts
            self._is_padding = torch.arange(step.shape.tokens, device=counts.device) >= counts[1:]

    def attend(
        self,
        layer: str,
        call: AttentionCall,
        extras: AttentionExtras,
        tokens: int,
        store: bool = False,
    ) -> None:
        """Run an attention layer. Its tensors have `tokens` rows, which may exceed the step's.

        With `store`, the new keys and values are in the cache before the backend is called.
        """
        self._check.attention(layer, call, extras, tokens)
        if (rows := self.step.shape.tokens) < tokens:
            call, extras = first_rows(call, extras, rows)
        if store:
            store_kv(cast(AttentionSpec, self._context.spec), self.step.slot_mapping, call)
        self._without_autocast(self._attend, call, extras)
        self._clear_padding(call.out, extras.lse)

    def select(self, layer: str, call: IndexerCall, tokens: int) -> None:
        """Run a layer's indexer, likewise."""
        self._check.indexer(layer, call, tokens)
        if (rows := self.step.shape.tokens) < tokens:
            names = ("query", "key", "weights", "out")
            call = replace(call, **{name: getattr(call, name)[:rows] for name in names})
        select = cast(AttentionBackend[Any], self._backend).select_tokens
        self._without_autocast(self._guard, select, self._metadata, self.step, call)

    def mix(self, layer: str, call: StateCall, tokens: int) -> None:
        """Run a state layer, likewise."""
        self._check.tensor(layer, "input", call.input, (tokens, *call.input.shape[1:]))
        if (rows := self.step.shape.tokens) < tokens:
            call = call._replace(input=call.input[:rows], out=call.out[:rows])
        self._forward(call)

    def close(self) -> None:
        self._guard(self._backend.close)

    def run(self, call: RecurrenceCall) -> None:
        """Run a call that has been checked, and cut to the step's rows."""
        self._without_autocast(self._forward, call)

    def _without_autocast(self, function: Callable[..., None], *args: Any) -> None:
        """A backend chooses its own precision."""
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return function(*args)
        return function(*args)

    def _attend(self, call: AttentionCall, extras: AttentionExtras) -> None:
        backend, step, up = self._backend, self.step, extras.up_projection
        if up and (step.shape.decode or step.ragged_decode or not self._expands):
            out = call.out.new_empty((*call.out.shape[:2], call.value.shape[2]))
            absorbed = call._replace(query=up.absorb(call.query), out=out)
            self._attend(absorbed, replace(extras, up_projection=None))
            up.project(out, call.out)
        elif is_plain(extras):
            self._guard(backend.forward, self._metadata, step, call)
        else:
            forward = cast(AttentionBackend[Any], backend).forward_extended
            self._guard(forward, self._metadata, step, call, extras)

    def _forward(self, call: StateCall | RecurrenceCall) -> None:
        self._guard(self._backend.forward, self._metadata, self.step, call)
        self._clear_padding(call.out)

    def _clear_padding(self, *results: torch.Tensor | None) -> None:
        for result in results:
            if self._is_padding is not None and result is not None:
                result.view(len(result), -1).masked_fill_(self._is_padding[:, None], 0)

    def _guard(self, method: Callable[..., R], *args: Any) -> R:
        """Call one of the backend's methods, and put its name to any fault."""
        try:
            return method(*args)
        except (AttnregError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            hook = getattr(method, "__name__", "a hook")
            raise PluginError(f"{self._name}: {hook} raised {describe(error)}") from error


def build_backends(
    plan: Plan, registry: Registry, driver: Driver, cleanup: contextlib.ExitStack
) -> list[list[GroupBackend]]:
    """Each group's backend for steps other than decodes, and then for decodes.

    `cleanup` closes each one that was built.
    """
    workspaces: Mapping[str, torch.Tensor] = {
        name: torch.zeros(size, dtype=torch.uint8, device=driver.device)
        for name, size in plan.workspaces.items()
    }

    def build(group: Group, offer: Offer) -> GroupBackend:
        context = BackendContext(
            config=plan.config,
            spec=group.spec,
            page_size=plan.kernel_page(offer),
            driver=driver,
            workspace=workspaces[offer.backend],
        )
        backend = GroupBackend(registry[offer.backend], context, group)
        cleanup.callback(backend.close)
        return backend

    backends: list[list[GroupBackend]] = [[], []]
    for group in plan.groups:
        choice = group.served_by
        built = {offer: build(group, offer) for offer in choice.offers}
        backends[0].append(built[choice.prefill])
        backends[1].append(built[choice.decode])
    return backends
