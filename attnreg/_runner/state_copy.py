"""Copying requests' state from slot to slot, as an engine that caches prefixes must."""

from collections.abc import Sequence

import torch

from attnreg._contract.cache import Cache
from attnreg._errors import StepError
from attnreg._metadata.batch import HostInts
from attnreg._metadata.layout import GroupMemory
from attnreg._metadata.lengths import check_bounds, host_ints
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import StateSpec


class StateCopier:
    """Copies whole slots in every state layer, drafts included. It reads nothing back.

    Args:
        memories: Each group's. Where a state shares memory with pages, it has fewer slots.

    Attributes:
        tensors: All of the state.
        may_be_in_a_graph: Whether it has been given tensors, and so may run again unseen.
    """

    def __init__(self, plan: Plan, cache: Cache, memories: Sequence[GroupMemory]) -> None:
        groups = [group for group in plan.groups if isinstance(group.spec, StateSpec)]
        layers = [layer for group in groups for layer in group.layers]
        self.tensors = [tensor for layer in layers for tensor in cache.state[layer]]
        self.may_be_in_a_graph = False
        self._scratch_slots = plan.scratch_slots
        self._slots = min((memories[group.index].capacity for group in groups), default=0)

    @property
    def writes(self) -> int:
        """A count that rises when torch writes to the state. Whoever restores one restores all."""
        first = self.tensors[0]
        return 0 if first.is_inference() else first._version

    @torch.inference_mode()
    def __call__(self, sources: HostInts | torch.Tensor, targets: HostInts | torch.Tensor) -> None:
        if not self.tensors:
            raise StepError("the plan has no state layer, so there is no state to copy")
        if isinstance(sources, torch.Tensor) and isinstance(targets, torch.Tensor):
            self._copy_by_tensors(sources, targets)
        else:
            self._copy_by_numbers(*self._checked(sources, targets))

    def _checked(self, sources: object, targets: object) -> tuple[list[int], list[int]]:
        read = host_ints("sources", sources)
        written = host_ints("targets", targets, len(read))
        if len(read):
            check_bounds("sources", read, 0, self._slots - 1)
            check_bounds("targets", written, 0, self._slots - 1)
        if len({*written.tolist()} - {*read.tolist()}) < len(written):
            raise StepError("each of targets must differ from the others and from all sources")
        return read.tolist(), written.tolist()

    def _copy_by_numbers(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        # One launch takes many tensors, provided that they have one dtype.
        for dtype in {tensor.dtype for tensor in self.tensors} if sources else ():
            alike = [tensor for tensor in self.tensors if tensor.dtype == dtype]
            torch._foreach_copy_(
                [tensor[slot] for tensor in alike for slot in targets],
                [tensor[slot] for tensor in alike for slot in sources],
            )

    def _copy_by_tensors(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        device = self.tensors[0].device
        for name, slots in (("sources", sources), ("targets", targets)):
            is_index = slots.dtype in (torch.int32, torch.int64) and slots.device == device
            if not is_index or slots.shape != (sources.numel(),):
                raise StepError(
                    f"{name} must be int32 or int64 of shape {(sources.numel(),)} on {device}, "
                    f"not {slots.dtype} of shape {tuple(slots.shape)} on {slots.device}"
                )
        self.may_be_in_a_graph = True
        pairs = torch.stack([sources.long(), targets.long()])
        is_real = ((pairs >= 0) & (pairs < self._slots)).all(0)
        # Counted from the end, the scratch slot has one index in all layers.
        read, written = pairs.where(is_real, -self._scratch_slots)
        for tensor in self.tensors:
            tensor[written] = tensor[read]
