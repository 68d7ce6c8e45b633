"""Holding a backend's memory against what its report declares."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from attnreg._resolver.explain import explain_bytes
from attnreg._specs.layers import Spec, StateSpec
from attnreg.kit._causes import failure
from attnreg.kit._footprint import allocated_bytes, host_bytes, storage_address, tensor_bytes
from attnreg.kit._harness import Harness
from attnreg.kit._report import Failure
from attnreg.kit._spy import SpiedPlugin

_UNDECLARED_BYTES = 2**20
_TEMPORARY_BYTES = 2**24
_HOST_BYTES_A_STEP = 256


def temporaries_allowed(spec: Spec, page_size: int) -> int:
    """For a step of a few tokens: far more than any kernel needs, and far less than a cache."""
    if isinstance(spec, StateSpec):
        return _TEMPORARY_BYTES + 64 * spec.bytes_per_slot("float32")
    return _TEMPORARY_BYTES + 64 * max(16, page_size) * spec.num_heads * spec.key_dim


class Footprint(NamedTuple):
    """Bytes held at one moment: in tensors, by their owner; on the host; and on the device."""

    tensors: collections.Counter[str]
    host: int
    allocated: int


class MemoryAudit:
    def __init__(self, harness: Harness, plugins: Sequence[SpiedPlugin]) -> None:
        self._harness, self._plugins, self._plan = harness, plugins, harness.plan
        self._footprints: list[Footprint] = []

    def undeclared(self, *, at_build: bool) -> Failure | None:
        """What the backends hold beyond `metadata_bytes`: now, or when they had just been built."""
        for plugin in self._plugins:
            held = (spy.built if at_build else spy.holdings() for spy in plugin.spies)
            sizes = self._tensor_bytes(each for found in held for each in found)
            offers = (offer for group in self._plan.groups for offer in group.served_by.offers)
            declared = sum(o.support.metadata_bytes for o in offers if o.backend == plugin.name)
            if (total := sum(sizes.values())) > declared + self._allowance():
                largest = max(sizes, key=sizes.__getitem__)
                detail = (
                    f"{plugin.name} keeps {explain_bytes(total)} outside its workspace, mostly "
                    f"in {largest}, and declares {explain_bytes(declared)}"
                )
                return failure("declared_memory", detail)
        return None

    def _allowance(self) -> int:
        """Room for a copy of the largest step's tensors in float32, and of its page table."""
        config, inputs = self._plan.config, self._harness.inputs.values()
        rows = config.step_tokens * sum(math.prod(each.shape) for each in inputs)
        table = (config.max_seqs + 1) * config.max_seq_len * len(self._plan.groups)
        return _UNDECLARED_BYTES + 8 * (rows + table)

    def growth(self, steps: int) -> Failure | None:
        """Call it after each cycle of so many steps. The first may fill caches, the rest not."""
        spies = [spy for plugin in self._plugins for spy in plugin.spies]
        found = [each for spy in spies for each in spy.holdings(with_globals=True)]
        by_owner = collections.Counter[str]()
        for path, size in self._tensor_bytes(found).items():
            by_owner[path.partition("[")[0]] += size
        footprints = self._footprints
        footprints.append(
            Footprint(by_owner, host_bytes(found), allocated_bytes(self._harness.device))
        )
        if len(footprints) < 3:
            return None
        first, middle, last = footprints[-3:]
        if first.tensors.total() < middle.tensors.total() < last.tensors.total():
            ((owner, size),) = (last.tensors - middle.tensors).most_common(1)
        elif first.allocated < middle.allocated < last.allocated:
            owner, size = "the device's allocated memory", last.allocated - middle.allocated
        elif min(middle.host - first.host, last.host - middle.host) > _HOST_BYTES_A_STEP * steps:
            owner, size = "what it keeps on the host", last.host - middle.host
        else:
            return None
        return failure("growth", f"{owner} keeps growing, by {size:,} bytes in {steps} steps")

    def _tensor_bytes(self, found: Iterable[tuple[str, object]]) -> dict[str, int]:
        given: list[torch.Tensor] = [each.live for each in self._harness.all_tracked]
        given += [live for live, _ in self._harness.weights.values()]
        lent = {address for p in self._plugins for spy in p.spies for address in spy.lent}
        return tensor_bytes(found, self._harness.device, lent | set(map(storage_address, given)))
