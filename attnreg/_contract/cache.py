"""The memory that layers keep between steps: the engine's own, or allocated here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from attnreg._errors import ConfigError, describe
from attnreg._resolver.plan import Group, Plan
from attnreg._specs.device import Device
from attnreg._specs.layers import AttentionSpec, StateSpec
from attnreg._specs.report import CacheLayout
from attnreg._specs.validate import check_count, check_positive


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
        key_scale: For an fp8 cache, what stored keys are multiplied by.
        value_scale: Likewise. For latent attention it equals `key_scale`.
    """

    keys: torch.Tensor
    values: torch.Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        check_positive("key_scale", self.key_scale)
        check_positive("value_scale", self.value_scale)


def split_pages(kv: KVCache, page_size: int) -> KVCache:
    """The same memory in smaller pages."""
    if page_size == kv.keys.shape[1]:
        return kv
    try:
        keys, values = (each.view(-1, page_size, *each.shape[2:]) for each in (kv.keys, kv.values))
    except RuntimeError:
        raise ConfigError(
            f"a cache with strides {kv.keys.stride()} cannot be split into kernel pages of "
            f"{page_size}: its tokens must be evenly spaced across pages"
        ) from None
    return replace(kv, keys=keys, values=values)


@dataclass(frozen=True)
class Cache:
    """A model's KV pages and recurrent state, by layer index.

    Attributes:
        kv: For each attention layer.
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

        `num_slots` is `max_seqs` unless given, and `device` the current one of the plan's platform.
        """
        config = plan.config
        num_slots = config.max_seqs if num_slots is None else num_slots
        check_count("num_pages", num_pages)
        check_count("num_slots", num_slots)
        device = device or Device.detect(config.device.platform).platform

        def zeros(shape: Sequence[int], dtype: str) -> torch.Tensor:
            try:
                with torch.inference_mode(False):
                    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)
            except RuntimeError as error:
                size = num_pages * plan.bytes_per_page + num_slots * plan.bytes_per_slot
                raise ConfigError(
                    f"cannot allocate a cache of {size / 2**30:,.1f} GiB: {describe(error)}"
                ) from error

        kv, state = {}, {}
        for group in plan.groups:
            spec = group.spec
            for layer in group.layers:
                if isinstance(spec, StateSpec):
                    slots = num_slots + plan.scratch_slots
                    state[layer] = tuple(
                        zeros((slots, *each.shape), each.dtype or config.dtype)
                        for each in spec.tensors
                    )
                    continue
                pages = num_pages + plan.scratch_pages
                shape = (pages, plan.page_size, spec.cache_heads, spec.key_dim)
                keys = zeros(shape, config.kv_dtype)
                values = keys if spec.latent else zeros(shape, config.kv_dtype)
                kv[layer] = KVCache(keys, values[..., : spec.value_dim])
        return cls(kv, state)


def check_cache(cache: Cache, plan: Plan, group: Group, device: torch.device) -> int:
    """Check a group's memory against the plan. Returns the pages or slots that are the engine's."""
    if not isinstance(cache, Cache):
        raise ConfigError(f"cache must be an attnreg.Cache, not {type(cache).__name__}")
    is_state = isinstance(group.spec, StateSpec)
    name, by_layer = ("cache.state", cache.state) if is_state else ("cache.kv", cache.kv)
    sizes = set()
    for layer in group.layers:
        where = f"{name}[{layer}]"
        if layer not in by_layer:
            raise ConfigError(f"{where} is missing")
        if isinstance(group.spec, StateSpec):
            sizes |= _check_state(where, cache.state[layer], group.spec, plan, device)
        else:
            sizes |= _check_kv(where, cache.kv[layer], group.spec, plan, device)
            for offer in group.served_by.offers:
                _check_layout(where, cache.kv[layer], group.spec, offer.support.layout)
    scratch = plan.scratch_slots if is_state else plan.scratch_pages
    if len(sizes) != 1 or min(sizes) <= scratch:
        raise ConfigError(
            f"the tensors of {group} in {name} must have one length, above the {scratch} "
            f"scratch entries; they have {sorted(sizes)}"
        )
    _check_apart(cache, group)
    if not is_state:
        check_count("the cache's number of token slots", min(sizes) * plan.page_size)
    return min(sizes) - scratch


def _check_apart(cache: Cache, group: Group) -> None:
    """A group's layers share their page ids, so they cannot share memory. Two groups can."""
    owners: dict[int, int] = {}
    for layer in group.layers:
        is_state = isinstance(group.spec, StateSpec)
        tensors = cache.state[layer] if is_state else (cache.kv[layer].keys, cache.kv[layer].values)
        for tensor in tensors:
            if (owner := owners.setdefault(tensor.data_ptr(), layer)) != layer:
                raise ConfigError(f"layers {owner} and {layer} have the same memory in the cache")


def _check_state(
    where: str, state: Sequence[torch.Tensor], spec: StateSpec, plan: Plan, device: torch.device
) -> set[int]:
    if len(state) != len(spec.tensors):
        raise ConfigError(f"{where} has {len(state)} tensors; its spec has {len(spec.tensors)}")
    return {
        _check_tensor(where, tensor, each.shape, each.dtype or plan.config.dtype, device)
        for tensor, each in zip(state, spec.tensors, strict=True)
    }


def _check_kv(
    where: str, kv: KVCache, spec: AttentionSpec, plan: Plan, device: torch.device
) -> set[int]:
    if not isinstance(kv, KVCache):
        raise ConfigError(f"{where} must be a KVCache, not {type(kv).__name__}")
    page, dtype = (plan.page_size, spec.cache_heads), plan.config.kv_dtype
    sizes = {
        _check_tensor(f"{where}.keys", kv.keys, (*page, spec.key_dim), dtype, device),
        _check_tensor(f"{where}.values", kv.values, (*page, spec.value_dim), dtype, device),
    }
    if not plan.config.fp8_kv and (kv.key_scale, kv.value_scale) != (1, 1):
        raise ConfigError(f"{where} has scales, which only an fp8 cache can use")
    aliased = kv.keys.data_ptr() == kv.values.data_ptr()
    if spec.latent:
        if not aliased or kv.keys.stride() != kv.values.stride() or kv.key_scale != kv.value_scale:
            raise ConfigError(f"{where}.values must be keys[..., :rank], with the same scale")
    elif aliased:
        raise ConfigError(f"{where}.keys and values are the same memory")
    return sizes


def _check_layout(where: str, kv: KVCache, spec: AttentionSpec, layout: CacheLayout) -> None:
    keys, values = kv.keys, kv.values
    fits = keys.stride(-1) == values.stride(-1) == 1
    if layout is CacheLayout.MATCHED:
        fits = fits and keys.stride() == values.stride()
    elif layout is CacheLayout.CONTIGUOUS:
        fits = keys.is_contiguous() and (bool(spec.latent) or values.is_contiguous())
    if not fits:
        raise ConfigError(
            f"{where} has strides {keys.stride()} and {values.stride()}, "
            f"and its backend needs the {layout} layout"
        )


def _check_tensor(
    where: str, tensor: object, shape: tuple[int, ...], dtype: str, device: torch.device
) -> int:
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"{where} must be a tensor, not {type(tensor).__name__}")
    if (tensor.shape[1:], tensor.dtype, tensor.device) != (shape, torch_dtype(dtype), device):
        raise ConfigError(
            f"{where} must be {dtype} of shape {('n', *shape)} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return len(tensor)
