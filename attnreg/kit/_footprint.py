"""The memory that a backend keeps, and what a step allocates for a moment."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from attnreg._runner import Backend

_NOT_ITS_OWN = {"attnreg", "builtins", "abc", "typing"}
_CACHED_FUNCTION = type(functools.cache(print))


def own_classes(backend: object) -> list[type]:
    return [each for each in type(backend).__mro__ if _package(each) not in _NOT_ITS_OWN]


def reachable(roots: Mapping[str, object], backend: object) -> Iterator[tuple[str, object]]:
    """All that the roots hold, with its path. A library's objects are its own affair."""
    packages, seen = set(map(_package, own_classes(backend))), {id(backend)}
    pending = collections.deque(roots.items())
    while pending:
        path, value = pending.popleft()
        if isinstance(value, torch.Tensor) or id(value) not in seen:
            seen.add(id(value))
            yield path, value
            pending += ((path + step, child) for step, child in _children(value, packages))


def _children(value: Any, packages: Collection[str]) -> Iterable[tuple[str, object]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, collections.deque) and value.maxlen:
        return ()  # it is bounded, as is a cache with a size
    if isinstance(value, list | tuple | set | collections.deque):
        return [(f"[{at}]", item) for at, item in enumerate(value)]
    if isinstance(value, _CACHED_FUNCTION):
        kept = () if value.cache_info().maxsize else gc.get_referents(value)
        return [("'s cache", each) for each in kept]
    if isinstance(value, FunctionType):
        is_own = (value.__module__ or "").partition(".")[0] in packages
        cells = gc.get_referents(*value.__closure__ or ()) if is_own else ()
        return [("'s closure", each) for each in cells]
    if isinstance(value, SimpleNamespace | Backend) or _package(type(value)) in packages:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        return [(f".{name}", getattr(value, name, None)) for name in names]
    return ()


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def tensor_bytes(
    found: Iterable[tuple[str, object]], device: torch.device, lent: Collection[int]
) -> dict[str, int]:
    """The bytes behind each tensor on the device, counted once. `lent` storages are not its own."""
    tensors = {
        storage_address(value): (path, value.untyped_storage().nbytes())
        for path, value in reversed(list(found))
        if isinstance(value, torch.Tensor) and value.device == device
    }
    sizes: dict[str, int] = collections.Counter()
    for address, (path, size) in tensors.items():
        sizes[path] += size * (address not in lent)
    return sizes


def host_bytes(found: Iterable[tuple[str, object]]) -> int:
    """Of arrays and Python's objects."""
    return sum(v.nbytes if isinstance(v, np.ndarray) else sys.getsizeof(v) for _, v in found)


def allocated_bytes(device: torch.device) -> int:
    """All that torch has allocated on an accelerator. The CPU keeps no such count."""
    return 0 if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that torch allocates on the device at one time during `work`."""
    if device.type != "cpu":
        module, before = torch.get_device_module(device), allocated_bytes(device)
        module.reset_peak_memory_stats(device)
        work()
        return int(module.max_memory_allocated(device)) - before
    with _no_logs(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


@contextlib.contextmanager
def _no_logs() -> Iterator[None]:
    """The profiler writes notes to standard error, from C++."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
