"""Holding a backend's memory against what its report declares."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from attnreg._resolver.explain import explain_bytes
from attnreg._specs.layers import Spec, StateSpec
from attnreg.kit._causes import failure
from attnreg.kit._footprint import allocated_bytes, host_bytes, storage_address, tensor_bytes
from attnreg.kit._harness import Harness
from attnreg.kit._report import Failure
from attnreg.kit._spy import SpiedPlugin, Spy

Found: TypeAlias = Iterable[tuple[str, object]]

_UNDECLARED_BYTES = 2**20
_TEMPORARY_BYTES = 2**24
_HOST_BYTES_A_STEP = 24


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
        self._footprint = Footprint(collections.Counter(), -(2**62), 0)

    def undeclared(self, held: Callable[[Spy], Found], *, masks: bool = False) -> Failure | None:
        """Whether what each backend has `held` is beyond its `metadata_bytes`.

        Args:
            masks: Whether to allow for something of each query and key of the largest step.
        """
        config, inputs = self._plan.config, self._harness.inputs.values()
        rows = config.step_tokens * sum(math.prod(each.shape) for each in inputs)
        table_rows = config.max_seqs + 1 + 2 * config.step_tokens * masks
        # Room for a copy of the largest step's tensors in float32, and of its page table.
        allowed = _UNDECLARED_BYTES + 8 * (rows + table_rows * config.max_seq_len * len(inputs))
        offers = [offer for group in self._plan.groups for offer in group.served_by.offers]
        for plugin in self._plugins:
            sizes = self._tensor_bytes(each for spy in plugin.spies for each in held(spy))
            declared = sum(o.support.metadata_bytes for o in offers if o.backend == plugin.name)
            if (total := sum(sizes.values())) > declared + allowed:
                largest = max(sizes, key=sizes.__getitem__)
                detail = (
                    f"{plugin.name} keeps {explain_bytes(total)} outside its workspace, mostly "
                    f"in {largest}, and declares {explain_bytes(declared)}"
                )
                return failure("declared_memory", detail)
        return None

    def growth(self, steps: int) -> Failure | None:
        """What has grown since the last call, so many steps ago. At the first, all has."""
        spies = [spy for plugin in self._plugins for spy in plugin.spies]
        found = [each for spy in spies for each in spy.holdings(graphs=True, modules=True)]
        by_owner = collections.Counter[str]()
        for path, size in self._tensor_bytes(found).items():
            by_owner[path.partition("[")[0]] += size
        before = self._footprint
        self._footprint = now = Footprint(
            by_owner, host_bytes(found), allocated_bytes(self._harness.device)
        )
        if now.tensors.total() > before.tensors.total():
            ((owner, size),) = (now.tensors - before.tensors).most_common(1)
        elif now.allocated > before.allocated:
            owner, size = "the device's allocated memory", now.allocated - before.allocated
        elif now.host - before.host > _HOST_BYTES_A_STEP * steps:
            owner, size = "what it keeps on the host", now.host - before.host
        else:
            return None
        return failure("growth", f"{owner} keeps growing, by {size:,} bytes in {steps} steps")

    def _tensor_bytes(self, found: Found) -> dict[str, int]:
        given: list[torch.Tensor] = [each.live for each in self._harness.all_tracked]
        given += [live for live, _ in self._harness.weights.values()]
        lent = {address for p in self._plugins for spy in p.spies for address in spy.lent}
        return tensor_bytes(found, self._harness.device, lent | set(map(storage_address, given)))
