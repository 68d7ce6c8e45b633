"""The contract that a backend implements."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import torch

from attnreg._contract.cache import KVCache, Scale
from attnreg._contract.driver import Driver
from attnreg._contract.extras import AttentionExtras, IndexerCall
from attnreg._contract.step import Step
from attnreg._specs.config import Config
from attnreg._specs.layers import AttentionSpec, Spec

Metadata = TypeVar("Metadata")
Call = TypeVar("Call")

Mixer: TypeAlias = Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]
"""A state layer's own code. It takes `[requests, tokens, ...]` and the `[requests, ...]` state,
updates the state in place, and returns a tensor of the input's shape and dtype."""


@dataclass(frozen=True, kw_only=True)
class BackendContext:
    """What a backend is built from. There is one backend object for each KV group.

    Attributes:
        spec: This rank's share of the group's spec.
        page_size: The kernel's page size. The cache and page ids that it sees are in this size.
        workspace: The bytes that its report asked for, zeroed once. Only its own groups, which
            run in turn, share them.
    """

    config: Config
    spec: Spec
    page_size: int
    driver: Driver
    workspace: torch.Tensor


class AttentionCall(NamedTuple):
    """One layer's tensors. Each has a contiguous last dimension; only `out` is contiguous.

    Attributes:
        query: `[tokens, num_heads, key_dim]`.
        key: `[tokens, cache_heads, key_dim]`.
        value: `[tokens, cache_heads, value_dim]`.
        out: `[tokens, num_heads, value_dim]`, to be filled.
        sinks: `[num_heads]` in float32, where the spec has sinks.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out: torch.Tensor
    cache: KVCache
    sinks: torch.Tensor | None


class StateCall(NamedTuple):
    """One state layer's tensors.

    Attributes:
        input: `[tokens, ...]`.
        out: Of the same shape, to be filled.
        state: `[slots, ...]` tensors. A request with no computed tokens must start from zeros.
    """

    input: torch.Tensor
    out: torch.Tensor
    state: Sequence[torch.Tensor]
    mixer: Mixer


class Backend(abc.ABC, Generic[Metadata, Call]):
    """Runs one KV group's layers.

    A step has three stages: a hook on the host (`capture`, `replay` or `eager`), then `derive`
    once, then `forward` for each layer. A graph records the last two and never runs their Python
    again. All three hooks go through `allocate` and `fill`, so that they cannot drift apart.

    Attributes:
        clears_padding: Whether `forward` leaves the output's padding rows finite. If not, the
            runtime zeroes them, at the cost of one more kernel a layer.
    """

    clears_padding = False

    def __init__(self, context: BackendContext) -> None:
        self.context = context

    def allocate(self, step: Step) -> Metadata:
        """New metadata for steps of `step.shape`. By default there is none."""
        return None  # type: ignore[return-value]

    def fill(self, metadata: Metadata, step: Step) -> None:
        """Bring `metadata` up to date in place, with no read from the device."""

    def capture(self, step: Step) -> Metadata:
        """The capture hook: one graph's lasting metadata, for a step that is all padding."""
        metadata = self.allocate(step)
        self.fill(metadata, step)
        return metadata

    def replay(self, metadata: Metadata, step: Step) -> None:
        """The replay hook: runs before each replay, on its stream, with that graph's metadata."""
        self.fill(metadata, step)

    def eager(self, step: Step) -> Metadata:
        """Metadata for one step whose calls are outside any graph."""
        return self.capture(step)

    def derive(self, metadata: Metadata, step: Step) -> None:
        """Device work that all layers share. It is recorded in the graph."""

    @abc.abstractmethod
    def forward(self, metadata: Metadata, step: Step, call: Call) -> None:
        """Run one layer into `call.out`."""

    def close(self) -> None:
        """Release whatever dropping the object would not."""


class AttentionBackend(Backend[Metadata, AttentionCall]):
    """A backend for attention layers: it writes the new keys and values, then attends."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        assert isinstance(context.spec, AttentionSpec)
        self.spec = context.spec

    def forward(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        self.write(metadata, step, call)
        self.attend(metadata, step, call)

    def forward_extended(
        self, metadata: Metadata, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        """Runs in place of `forward` when a call uses a feature that `AttentionExtras` carries."""
        raise NotImplementedError("its plugin lists a feature that needs this method")

    def select_tokens(self, metadata: Metadata, step: Step, call: IndexerCall) -> None:
        """Under `indexer`: store `call.key` at `step.slot_mapping`, and fill `call.out`."""
        raise NotImplementedError("its plugin lists indexer, which needs this method")

    def write(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        """Store `call.key` and `call.value` at `step.slot_mapping`. The default is plain torch."""
        store_kv(self.spec, step.slot_mapping, call)

    @abc.abstractmethod
    def attend(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        """Fill `call.out` with causal attention, aligned to the end of each request."""


def store_kv(spec: AttentionSpec, slots: torch.Tensor, call: AttentionCall) -> None:
    cache, page_size = call.cache, call.cache.keys.shape[1]
    where = (slots // page_size, slots % page_size)
    _store(cache.keys, where, call.key, cache.key_scale)
    if not spec.latent:
        _store(cache.values, where, call.value, cache.value_scale)


def _store(
    pages: torch.Tensor, where: tuple[torch.Tensor, torch.Tensor], rows: torch.Tensor, scale: Scale
) -> None:
    if pages.dtype != rows.dtype:
        limit = torch.finfo(pages.dtype).max
        scale = scale[:, None] if isinstance(scale, torch.Tensor) else scale
        rows = (rows.float() / scale).clamp(-limit, limit).to(pages.dtype)
        pages, rows = pages.view(torch.uint8), rows.view(torch.uint8)
    pages[where] = rows
