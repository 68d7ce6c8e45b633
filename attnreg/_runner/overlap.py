"""Which of a cache's tensors share memory, and whether they may."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from attnreg._contract.cache import Cache, reading_layers
from attnreg._errors import ConfigError
from attnreg._resolver.groups import Group
from attnreg._specs.layers import StateSpec


class _Region(NamedTuple):
    """One tensor. `addresses` is an array that lies where it does, and is never read."""

    start: int
    end: int
    name: str
    group: Group
    addresses: npt.NDArray[Any]


def find_pools(cache: Cache, groups: Sequence[Group]) -> list[list[int]]:
    """For each group, those that draw their ids from one pool with it, itself included.

    Two groups may share memory page for page, which keeps them apart while their ids differ.

    Raises:
        ConfigError: Memory is shared in any other way.
    """
    pools = [[group.index] for group in groups]
    regions = sorted(
        (region for group in groups for region in _regions(cache, group)), key=lambda r: r.start
    )
    for at, one in enumerate(regions):
        for other in regions[at + 1 :]:
            if other.start >= one.end:
                break
            if np.shares_memory(one.addresses, other.addresses):
                _check_page_for_page(one, other)
                pool = sorted({*pools[one.group.index], *pools[other.group.index]})
                pools = [pool if index in pool else old for index, old in enumerate(pools)]
    return pools


def _check_page_for_page(one: _Region, other: _Region) -> None:
    a, b, both = one.addresses, other.addresses, f"{one.name} and {other.name}"
    if one.group is other.group:
        raise ConfigError(f"{both} have some of the same memory, and they use the same ids")
    if isinstance(one.group.spec, StateSpec) and isinstance(other.group.spec, StateSpec):
        raise ConfigError(f"{both} have some of the same memory, and they use the same slots")
    is_aligned = (len(a), a.strides[0]) == (len(b), b.strides[0])
    if not is_aligned or np.shares_memory(a[:1], b[1:]) or np.shares_memory(a[1:], b[:1]):
        raise ConfigError(
            f"{both} overlap. Groups may share memory only page for page: as many pages, with "
            "each in the same bytes for both"
        )


def _regions(cache: Cache, group: Group) -> Iterator[_Region]:
    for layer in sorted({*group.layers} - {*reading_layers(cache, group)}):
        if isinstance(group.spec, StateSpec):
            named = {f"cache.state[{layer}][{at}]": t for at, t in enumerate(cache.state[layer])}
        else:
            named = {f"cache.kv[{layer}].keys": cache.kv[layer].keys}
            if not group.spec.latent:
                named[f"cache.kv[{layer}].values"] = cache.kv[layer].values
            if (index_keys := cache.kv[layer].index_keys) is not None:
                named[f"cache.kv[{layer}].index_keys"] = index_keys
        for name, tensor in named.items():
            addresses = _addresses(tensor)
            if _overlaps_itself(addresses):
                raise ConfigError(f"{name} overlaps itself: its strides are {tensor.stride()}")
            start, last = tensor.data_ptr(), np.dot(np.array(tensor.shape) - 1, addresses.strides)
            yield _Region(start, start + int(last) + tensor.itemsize, name, group, addresses)


def _addresses(tensor: torch.Tensor) -> npt.NDArray[Any]:
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr(), True),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(array: npt.NDArray[Any]) -> bool:
    """Any two elements that coincide can be shifted until one is first along some axis."""
    return any(
        np.shares_memory(array[(0,) * axis + (slice(1),)], array[(0,) * axis + (slice(1, None),)])
        for axis in range(array.ndim)
    )
