"""The memory that layers keep between steps: the engine's own, or allocated here."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import torch

from attnreg._errors import ConfigError, describe
from attnreg._resolver.groups import Group
from attnreg._resolver.plan import Plan
from attnreg._specs.device import Device
from attnreg._specs.layers import StateSpec
from attnreg._specs.validate import check_count, check_positive

Scale: TypeAlias = float | torch.Tensor


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@dataclass(frozen=True)
class KVCache:
    """One layer's pages. The last `plan.scratch_pages` are attnreg's.

    Start it zeroed: some kernels multiply the unused end of a page by zero, so it must be finite.

    Attributes:
        keys: A `[pages, page_size, heads, key_dim]` view.
        values: A `[pages, page_size, heads, value_dim]` view. For latent attention it is
            `keys[..., :rank]`.
        key_scale: For an fp8 cache, what stored keys are multiplied by. Graphs freeze a number. A
            float32 tensor on the device, of one value or one for each head, may be updated in
            place. A backend sees such a tensor as `[heads]`, and both scales in the same form.
        value_scale: Likewise. For latent attention it equals `key_scale`.
        index_keys: For a layer with an indexer of its own, a `[pages, page_size, index_dim]` view
            in the model's dtype. A page's id is the same here as in `keys`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    key_scale: Scale = 1.0
    value_scale: Scale = 1.0
    index_keys: torch.Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("key_scale", "value_scale"):
            if not isinstance(scale := getattr(self, name), torch.Tensor):
                check_positive(name, scale)

    def __eq__(self, other: object) -> bool:
        """A tensor equals only itself: another, of equal values, is other memory to a graph."""
        return isinstance(other, KVCache) and all(
            a is b or (not (torch.is_tensor(a) or torch.is_tensor(b)) and a == b)
            for a, b in zip(vars(self).values(), vars(other).values(), strict=False)
        )


@dataclass(frozen=True)
class Cache:
    """A model's KV pages and recurrent state, by layer index.

    Attributes:
        kv: For each attention layer. One that reads another's cache has that layer's memory and
            scales, or no entry. Given tensors of its own, it keeps a copy there.
        state: For each state layer, a `[slots, *shape]` tensor for each of its spec's tensors.
            The last `plan.scratch_slots` are attnreg's.
    """

    kv: Mapping[int, KVCache] = field(default_factory=dict)
    state: Mapping[int, Sequence[torch.Tensor]] = field(default_factory=dict)

    @classmethod
    def allocate(
        cls,
        plan: Plan,
        num_pages: int,
        *,
        num_slots: int | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """A zeroed cache with `num_pages` pages and `num_slots` slots, plus the scratch ones.

        `num_slots` is `max_seqs` unless given, and `device` the plan's.
        """
        config = plan.config
        num_slots = config.max_seqs if num_slots is None else num_slots
        num_pages = check_count("num_pages", num_pages)
        num_slots = check_count("num_slots", num_slots)
        device = device or Device.detect(config.device.torch_device).torch_device

        def zeros(shape: Sequence[int], dtype: str) -> torch.Tensor:
            try:
                with torch.inference_mode(False):
                    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)
            except RuntimeError as error:
                size = num_pages * plan.bytes_per_page + num_slots * plan.bytes_per_slot
                raise ConfigError(
                    f"cannot allocate a cache of {size / 2**30:,.1f} GiB: {describe(error)}"
                ) from error

        kv, state = dict[int, KVCache](), {}
        for group in plan.groups:
            spec = group.spec
            for layer in group.stored_layers:
                if isinstance(spec, StateSpec):
                    slots = num_slots + plan.scratch_slots
                    state[layer] = tuple(
                        zeros((slots, *each.shape), each.dtype or config.dtype)
                        for each in spec.tensors
                    )
                    continue
                pages = num_pages + plan.scratch_pages
                shape = (pages, plan.page_size, spec.cache_heads)
                keys = zeros((*shape, spec.key_dim), config.kv_dtype)
                values = keys if spec.latent else zeros((*shape, spec.value_dim), config.kv_dtype)
                index = (
                    zeros((*shape[:2], spec.index_dim), config.dtype) if spec.index_dim else None
                )
                kv[layer] = KVCache(keys, values[..., : spec.value_dim], index_keys=index)
            kv |= {layer: kv[source] for layer, source in group.kv_sources if group.shares_kv}
        return cls(kv, state)


def reading_layers(cache: Cache, group: Group) -> dict[int, int]:
    """The group's layers that have no memory of their own in `cache`, each with its source."""
    return {
        layer: source
        for layer, source in group.kv_sources
        if group.shares_kv
        and (layer not in cache.kv or _has_same_keys(cache.kv[layer], cache.kv.get(source)))
    }


def identity(value: object) -> Hashable:
    """Equal for two views of the same memory, since engines make new ones as they go."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return value


def _has_same_keys(one: object, other: object) -> bool:
    if not (isinstance(one, KVCache) and isinstance(other, KVCache)):
        return False
    return identity(one.keys) == identity(other.keys)
