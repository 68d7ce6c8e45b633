"""One backend at work on one KV group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from attnreg._contract.backend import AttentionCall, Backend, BackendContext, StateCall
from attnreg._contract.cache import Cache, split_pages
from attnreg._contract.driver import Driver
from attnreg._contract.step import Step
from attnreg._errors import AttnregError, PluginError, describe
from attnreg._graphs.dispatch import GraphKey
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Group, Offer, Plan
from attnreg._specs.layers import StateSpec
from attnreg._specs.report import Padding

R = TypeVar("R")


class Lane:
    """A backend with its view of the cache and its graphs' metadata.

    Attributes:
        kv: The cache by layer, in the kernel's pages.
    """

    def __init__(
        self, plugin: Plugin, context: BackendContext, group: Group, cache: Cache, padding: Padding
    ) -> None:
        self._name = f"{plugin.name} on {group}"
        self.page_size, self.padding = context.page_size, padding
        layers = () if isinstance(group.spec, StateSpec) else group.layers
        self.kv = {layer: split_pages(cache.kv[layer], self.page_size) for layer in layers}
        self._graph_metadata: dict[GraphKey | None, Any] = {}
        try:
            self.backend: Backend[Any, Any] = plugin.build(context)
        except PluginError as error:
            raise PluginError(f"{self._name}: {error}") from error.__cause__
        if not isinstance(self.backend, Backend):
            raise PluginError(f"{plugin.name} built {self.backend!r}, not an attnreg.Backend")

    @property
    def has_replay_hook(self) -> bool:
        """Whether the backend does anything on the host before a replay."""
        hooks = (self.backend.replay, self.backend.fill)
        return [getattr(hook, "__func__", hook) for hook in hooks] != [Backend.replay, Backend.fill]

    def load(self, step: Step, key: GraphKey | None) -> "LoadedLane":
        """Run the hook that the step calls for."""
        backend = self.backend
        if not step.shape.captured:
            metadata = self.guard(backend.eager, step)
        elif key in self._graph_metadata:
            metadata = self._graph_metadata[key]
            self.guard(backend.replay, metadata, step)
        else:
            metadata = self._graph_metadata[key] = self.guard(backend.capture, step)
        return LoadedLane(self, step, metadata)

    def guard(self, method: Callable[..., R], *args: Any) -> R:
        """Call one of the backend's methods, and put its name to any fault."""
        try:
            return method(*args)
        except (AttnregError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            hook = getattr(method, "__name__", "a hook")
            raise PluginError(f"{self._name}: {hook} raised {describe(error)}") from error


@dataclass(slots=True)
class LoadedLane:
    """A lane with the step that is now on the device."""

    lane: Lane
    step: Step
    metadata: Any
    is_padding: torch.Tensor | None = None

    def derive(self) -> None:
        backend, shape, counts = self.lane.backend, self.step.shape, self.step.device.counts
        self.lane.guard(backend.derive, self.metadata, self.step)
        has_padding = shape.captured or self.step.num_tokens < shape.tokens
        if has_padding and not backend.clears_padding:
            self.is_padding = torch.arange(shape.tokens, device=counts.device) >= counts[1:]

    def forward(self, call: AttentionCall | StateCall) -> None:
        self.lane.guard(self.lane.backend.forward, self.metadata, self.step, call)
        if self.is_padding is not None:
            call.out.view(len(call.out), -1).masked_fill_(self.is_padding[:, None], 0)


def build_lanes(
    plan: Plan, cache: Cache, registry: Registry, driver: Driver
) -> list[tuple[Lane, Lane]]:
    """For each group, its lane for other steps and its lane for decodes."""
    workspaces = {
        name: torch.zeros(size, dtype=torch.uint8, device=driver.device)
        for name, size in plan.workspaces.items()
    }

    def build(group: Group, offer: Offer) -> Lane:
        context = BackendContext(
            config=plan.config,
            spec=group.spec,
            page_size=plan.kernel_page(offer),
            driver=driver,
            workspace=workspaces[offer.backend],
        )
        return Lane(registry[offer.backend], context, group, cache, offer.support.padding)

    pairs = []
    for group in plan.groups:
        choice = group.served_by
        lanes = {offer: build(group, offer) for offer in choice.offers}
        pairs.append((lanes[choice.prefill], lanes[choice.decode]))
    return pairs
