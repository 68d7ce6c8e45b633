"""Checking a whole batch against a plan and its cache, before anything is changed."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import Batch, IntArray, Lengths, check_state_slots
from attnreg._metadata.pages import PageReader, Pages
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import StateSpec


@dataclass(slots=True)
class CheckedBatch:
    """A valid batch, and the one verdict on it that dispatcher and backends share.

    Attributes:
        places: For each group, its pages or its state slots.
    """

    lengths: Lengths
    places: list[Pages | IntArray]
    decode: bool


class BatchChecker:
    """Admits batches that stay within `capacity`: each group's own pages or slots.

    With `on_scratch`, the scratch memory behind those is admitted too.
    """

    def __init__(
        self, plan: Plan, capacity: list[int], device: torch.device, *, on_scratch: bool = False
    ) -> None:
        self._plan = plan
        self._variants = (None, *plan.config.variants)
        self._readers = [
            own + on_scratch * plan.scratch_slots
            if isinstance(group.spec, StateSpec)
            else PageReader(
                group.spec, plan.page_size, own + on_scratch * plan.scratch_pages, own, device
            )
            for group, own in zip(plan.groups, capacity, strict=True)
        ]

    def check(self, batch: Batch) -> CheckedBatch:
        if not isinstance(batch, Batch):
            raise StepError(f"a step needs an attnreg.Batch, not {type(batch).__name__}")
        if batch.variant not in self._variants:
            raise StepError(f"variant is {batch.variant!r}; the config has {list(self._variants)}")
        lengths = Lengths.of(batch, self._plan.config)
        tables, requests, decode = batch.page_table, lengths.requests, lengths.is_decode
        places: list[Pages | IntArray] = []
        for index, reader in enumerate(self._readers):
            if isinstance(reader, int):
                places.append(check_state_slots(batch.state_slots, requests, reader))
                continue
            table = tables.get(index) if isinstance(tables, Mapping) else tables
            if table is None and requests:
                raise StepError(f"page_table is missing for {self._plan.groups[index]}")
            pages = reader.read(table, lengths)
            places.append(pages)
            # Decode kernels may write and read in one pass, which a shared page would race with.
            decode = decode and not pages.shared
        return CheckedBatch(lengths, places, decode)
