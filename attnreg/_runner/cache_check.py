"""Holding an engine's cache against the plan."""

from collections.abc import Mapping, Sequence

import torch

from attnreg._contract.cache import Cache, KVCache, identity, reading_layers, torch_dtype
from attnreg._errors import ConfigError
from attnreg._metadata.layout import GroupMemory
from attnreg._registry.registry import Registry
from attnreg._resolver.groups import Group
from attnreg._resolver.plan import Plan
from attnreg._runner.overlap import find_pools
from attnreg._specs.layers import AttentionSpec, StateSpec
from attnreg._specs.report import CacheLayout
from attnreg._specs.validate import check_count


def check_cache(
    cache: Cache, plan: Plan, registry: Registry, device: torch.device
) -> list[GroupMemory]:
    """Each group's pages or slots, of which the last are scratch memory."""
    if not isinstance(cache, Cache):
        raise ConfigError(f"cache must be an attnreg.Cache, not {type(cache).__name__}")
    sizes = [_check_group(cache, plan, group, registry, device) for group in plan.groups]
    scratch = [size - _scratch(plan, group) for size, group in zip(sizes, plan.groups, strict=True)]
    return [
        GroupMemory(
            capacity=min(scratch[mate] for mate in pool),
            size=sizes[index],
            scratch=scratch[index],
            next_in_pool=pool[(pool.index(index) + 1) % len(pool)],
        )
        for index, pool in enumerate(find_pools(cache, plan.groups))
    ]


def _scratch(plan: Plan, group: Group) -> int:
    return plan.scratch_slots if isinstance(group.spec, StateSpec) else plan.scratch_pages


def _check_group(
    cache: Cache, plan: Plan, group: Group, registry: Registry, device: torch.device
) -> int:
    is_state = isinstance(group.spec, StateSpec)
    name, by_layer = ("cache.state", cache.state) if is_state else ("cache.kv", cache.kv)
    if not isinstance(by_layer, Mapping):
        raise ConfigError(f"{name} must be a dict by layer index, not {type(by_layer).__name__}")
    sizes, readers = set(), reading_layers(cache, group)
    for layer in group.layers:
        where = f"{name}[{layer}]"
        if layer in readers:
            _check_reader(cache, layer, readers[layer])
            continue
        if layer not in by_layer:
            raise ConfigError(f"{where} is missing")
        if isinstance(group.spec, StateSpec):
            sizes |= _check_state(where, cache.state[layer], group.spec, plan, device)
        else:
            sizes |= check_kv(where, cache.kv[layer], group, plan, registry, device)
            _check_scale_values(where, cache.kv[layer])
    scratch = _scratch(plan, group)
    if len(sizes) != 1 or min(sizes) <= scratch:
        raise ConfigError(
            f"the tensors of {group} in {name} must have one length, above the {scratch} "
            f"scratch entries; they have {sorted(sizes)}"
        )
    if not is_state:
        check_count("the cache's number of token slots", min(sizes) * plan.page_size)
    return min(sizes)


def _check_reader(cache: Cache, layer: int, source: int) -> None:
    for name, part in vars(cache.kv.get(layer, cache.kv[source])).items():
        if identity(part) != identity(getattr(cache.kv[source], name)):
            raise ConfigError(
                f"cache.kv[{layer}] has the keys of cache.kv[{source}], its kv_source, and not the "
                f"same {name}; give it that layer's entry, or none"
            )


def _check_state(
    where: str, state: Sequence[torch.Tensor], spec: StateSpec, plan: Plan, device: torch.device
) -> set[int]:
    if len(state) != len(spec.tensors):
        raise ConfigError(f"{where} has {len(state)} tensors; its spec has {len(spec.tensors)}")
    sizes = {
        _check_tensor(where, tensor, each.shape, each.dtype or plan.config.dtype, device)
        for tensor, each in zip(state, spec.tensors, strict=True)
    }
    if spec.recurrence and not all(tensor[:1].is_contiguous() for tensor in state):
        strides = [tensor.stride() for tensor in state]
        raise ConfigError(f"{where} has strides {strides}; each slot must be contiguous")
    return sizes


def check_kv(
    where: str, kv: KVCache, group: Group, plan: Plan, registry: Registry, device: torch.device
) -> set[int]:
    """Check one attention layer's cache. Returns the numbers of pages in its tensors."""
    spec = group.spec
    assert isinstance(spec, AttentionSpec)
    if not isinstance(kv, KVCache):
        raise ConfigError(f"{where} must be a KVCache, not {type(kv).__name__}")
    page, dtype = (plan.page_size, spec.cache_heads), plan.config.kv_dtype
    sizes = {
        _check_tensor(f"{where}.keys", kv.keys, (*page, spec.key_dim), dtype, device),
        _check_tensor(f"{where}.values", kv.values, (*page, spec.value_dim), dtype, device),
    }
    if spec.index_dim:
        sizes.add(_check_index_keys(f"{where}.index_keys", kv.index_keys, spec, plan, device))
    elif kv.index_keys is not None:
        raise ConfigError(f"{where} has index_keys, and its layer has no indexer of its own")
    has_tensors = _check_scales(where, kv, spec, plan, device)
    aliased = kv.keys.data_ptr() == kv.values.data_ptr()
    if spec.latent:
        if not aliased or kv.keys.stride() != kv.values.stride() or not _has_one_scale(kv):
            raise ConfigError(f"{where}.values must be keys[..., :rank], with the same scale")
    elif aliased:
        raise ConfigError(f"{where}.keys and values are the same memory")
    for offer in group.served_by.offers:
        _check_layout(where, kv, spec, offer.support.layout)
        if has_tensors and "tensor_scales" not in registry[offer.backend].info.features:
            raise ConfigError(
                f"{where} has tensors for scales, and {offer.backend} does not support "
                "tensor_scales; give numbers, or choose another backend"
            )
    return sizes


def _check_index_keys(
    where: str, keys: torch.Tensor | None, spec: AttentionSpec, plan: Plan, device: torch.device
) -> int:
    pages = _check_tensor(where, keys, (plan.page_size, spec.index_dim), plan.config.dtype, device)
    if keys is not None and keys.stride(-1) != 1:
        raise ConfigError(f"{where} has strides {keys.stride()}; each key must be contiguous")
    return pages


def _check_scales(
    where: str, kv: KVCache, spec: AttentionSpec, plan: Plan, device: torch.device
) -> bool:
    """Returns whether either scale is a tensor."""
    scales = {"key_scale": kv.key_scale, "value_scale": kv.value_scale}
    tensors = {name: each for name, each in scales.items() if isinstance(each, torch.Tensor)}
    if not plan.config.fp8_kv and (tensors or set(scales.values()) != {1}):
        raise ConfigError(f"{where} has scales, which only an fp8 cache can use")
    for name, scale in tensors.items():
        shapes = {(), (1,), (spec.cache_heads,)}
        if scale.shape not in shapes or (scale.dtype, scale.device) != (torch.float32, device):
            raise ConfigError(
                f"{where}.{name} must be float32 on {device}, with one value or "
                f"{spec.cache_heads}, not {scale.dtype} {tuple(scale.shape)} on {scale.device}"
            )
    return bool(tensors)


def _check_scale_values(where: str, kv: KVCache) -> None:
    """This reads from the device, so it is for start-up."""
    for scale in (kv.key_scale, kv.value_scale):
        if isinstance(scale, torch.Tensor) and not (scale.isfinite() & (scale > 0)).all():
            raise ConfigError(f"{where}'s scales must be positive and finite, not {scale.tolist()}")


def _has_one_scale(kv: KVCache) -> bool:
    key, value = (
        (each.data_ptr(), each.numel()) if isinstance(each, torch.Tensor) else each
        for each in (kv.key_scale, kv.value_scale)
    )
    return key == value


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
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ConfigError(f"{where} has no memory: its storage has been resized to nothing")
    return len(tensor)
