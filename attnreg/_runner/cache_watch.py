"""Noticing that an entry of the cache has been replaced."""

from collections.abc import Iterable, Iterator

import torch

from attnreg._contract.cache import Cache, KVCache
from attnreg._errors import StepError
from attnreg._resolver.plan import Plan
from attnreg._runner.tensor_watch import TensorWatch, memory_of


class CacheWatch:
    """Backends and graphs keep the tensors and the scales that the cache had at the start."""

    def __init__(self, cache: Cache, plan: Plan, tensors: TensorWatch) -> None:
        self._cache, self._groups = cache, plan.groups
        self._memory = self._current_memory()
        self._remember_entries()
        for name, parts in self._entries():
            for tensor in parts:
                if isinstance(tensor, torch.Tensor):
                    tensors.add(tensor, f"a tensor of {name}", hold=True)

    def check(self, *_: object) -> None:
        """Equal mappings are told by their entries' identity, with no call for any layer."""
        cache = self._cache
        try:
            if cache.kv == self._kv and cache.state == self._state:
                return
        except RuntimeError:  # an entry is another, so its tensors were compared
            pass
        self.check_all()

    def check_all(self) -> None:
        for entry, memory in self._current_memory().items():
            if memory != self._memory[entry]:
                raise StepError(
                    f"{entry} has other tensors or scales than at the start, and steps would "
                    "still use the old ones; call recapture(), or update tensors in place"
                )
        self._remember_entries()

    def _remember_entries(self) -> None:
        self._kv = dict(self._cache.kv)
        self._state = {
            layer: each if isinstance(each, torch.Tensor) else each[:]
            for layer, each in self._cache.state.items()
        }

    def _current_memory(self) -> dict[str, object]:
        return {
            name: [memory_of(part) if isinstance(part, torch.Tensor) else part for part in parts]
            for name, parts in self._entries()
        }

    def _entries(self) -> Iterator[tuple[str, Iterable[object]]]:
        for group in self._groups:
            name = "state" if group.spec.kind == "state" else "kv"
            for layer in group.layers:
                entry = getattr(self._cache, name).get(layer)
                parts = vars(entry).values() if isinstance(entry, KVCache) else entry
                yield f"cache.{name}[{layer}]", () if parts is None else parts
