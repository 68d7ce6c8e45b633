"""One backend at work on one KV group."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from attnreg._contract.backend import (
    AttentionBackend,
    AttentionCall,
    Backend,
    BackendContext,
    StateCall,
    store_kv,
)
from attnreg._contract.cache import KVCache, torch_dtype
from attnreg._contract.driver import Driver
from attnreg._contract.recurrences import RecurrenceCall
from attnreg._contract.step import Step
from attnreg._errors import AttnregError, ConfigError, PluginError, StepError, describe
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
        self._dtype = torch_dtype(context.config.dtype)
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
        page_size = self._context.page_size
        try:
            keys, values = (
                each if each.shape[1] == page_size else each.view(-1, page_size, *each.shape[2:])
                for each in (kv.keys, kv.values)
            )
        except RuntimeError:
            raise ConfigError(
                f"a cache with strides {kv.keys.stride()} cannot be split into kernel pages of "
                f"{page_size}: its tokens must be evenly spaced across pages"
            ) from None
        scales = (kv.key_scale, kv.value_scale)
        if not any(isinstance(each, torch.Tensor) for each in scales):
            return replace(kv, keys=keys, values=values)
        heads = keys.shape[2]
        key_scale, value_scale = (
            each.detach().expand(heads)
            if isinstance(each, torch.Tensor)
            else keys.new_full((heads,), each, dtype=torch.float32)
            for each in scales
        )
        return KVCache(keys, values, key_scale, value_scale)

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

    def attend(self, layer: str, call: AttentionCall, tokens: int, store: bool = False) -> None:
        """Run an attention layer. Its tensors have `tokens` rows, which may exceed the step's.

        With `store`, the new keys and values are in the cache before the backend is called.
        """
        spec, (query, key, value, out, cache, sinks) = self._context.spec, call
        assert isinstance(spec, AttentionSpec)
        self._check(layer, "query", query, (tokens, spec.num_heads, spec.key_dim))
        self._check(layer, "key", key, (tokens, spec.cache_heads, spec.key_dim))
        self._check(layer, "value", value, (tokens, spec.cache_heads, spec.value_dim))
        given = None if sinks is None else (*sinks.shape, sinks.device)
        if given != ((spec.num_heads, query.device) if spec.sinks else None):
            wanted = f"{spec.num_heads} sinks on {query.device}" if spec.sinks else "no sinks"
            raise StepError(f"{layer}: its spec has {wanted}, and the call has {given}")
        if (rows := self.step.shape.tokens) < tokens:
            call = AttentionCall(query[:rows], key[:rows], value[:rows], out[:rows], cache, sinks)
        if store:
            store_kv(spec, self.step.slot_mapping, call)
        self.run(call)

    def mix(self, layer: str, call: StateCall, tokens: int) -> None:
        """Run a state layer, likewise."""
        self._check(layer, "input", call.input, (tokens, *call.input.shape[1:]))
        if (rows := self.step.shape.tokens) < tokens:
            call = call._replace(input=call.input[:rows], out=call.out[:rows])
        self._forward(call)

    def close(self) -> None:
        self._guard(self._backend.close)

    def run(self, call: AttentionCall | RecurrenceCall) -> None:
        """Run a call that has been checked, and cut to the step's rows."""
        if torch.is_autocast_enabled(self._device_type):  # a backend chooses its own precision
            with torch.autocast(self._device_type, enabled=False):
                return self._forward(call)
        return self._forward(call)

    def _forward(self, call: AttentionCall | StateCall | RecurrenceCall) -> None:
        self._guard(self._backend.forward, self._metadata, self.step, call)
        if self._is_padding is not None:
            call.out.view(len(call.out), -1).masked_fill_(self._is_padding[:, None], 0)

    def _check(self, layer: str, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
        dtype, device = self._dtype, self._context.driver.device
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            raise StepError(
                f"{layer}: {name} must be {dtype} of shape {shape} on {device}, "
                f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )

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
