"""What the metadata builder knows of each group: its cache, and its backends' demands."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from attnreg._errors import ConfigError
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import AttentionSpec
from attnreg._specs.report import Need, Padding

Ints = TypeVar("Ints", np.ndarray, torch.Tensor)

ABSENT = -1


class GroupMemory(NamedTuple):
    """The ids of one group's pages, or of its state slots.

    Attributes:
        capacity: The engine's ids run from 0 up to this.
        size: The cache's, with its scratch memory, run up to this.
        scratch: The one that padding uses.
        next_in_pool: Groups that share memory, and so must not share ids, form a ring by this.
    """

    capacity: int
    size: int
    scratch: int
    next_in_pool: int


class GroupLayout(NamedTuple):
    """One group under one of its backends. All are integers, so that a kernel can read them.

    Attributes:
        split: Kernel pages in each of the engine's.
        window: Zero for none.
        pads_queries: Whether padding requests are as long as their queries, and not empty.
        width: Columns of its page table. Zero marks a state group.
        table_at: Where that table lies in `MetadataBuffers.pages`. If `ABSENT`, the backend reads
            the engine's own.
        list_at: Likewise for the flat page list, which is `ABSENT` unless it is needed.
    """

    capacity: int
    size: int
    scratch: int
    next_in_pool: int
    split: int
    window: int
    chunked: bool
    pads_queries: bool
    needs_host_lengths: bool
    needs_unshared_decodes: bool
    width: int
    table_at: int
    list_at: int

    def first_seen(self, computed_lens: Ints) -> Ints:
        """The first position that each request's new tokens see."""
        lens: Any = computed_lens
        if self.chunked:
            return cast(Ints, lens - lens % self.window)
        return cast(Ints, (lens - self.window + 1).clip(0) if self.window else lens * 0)


def lay_out(
    plan: Plan, memories: Sequence[GroupMemory], sizes: MetadataSizes
) -> list[list[GroupLayout]]:
    """Each group's layout for steps other than decodes, and then for decodes."""
    layouts: list[list[GroupLayout]] = [[], []]
    offset = 0
    for index, (group, memory) in enumerate(zip(plan.groups, memories, strict=True)):
        spec, choice = group.spec, group.served_by
        table, page_list = sizes.tables[index], sizes.page_lists[index]
        is_paged = isinstance(spec, AttentionSpec)
        for found, offer in zip(layouts, (choice.prefill, choice.decode), strict=True):
            needs = set(offer.support.needs)
            if Need.PREFILL_LENGTHS in needs and found is layouts[0]:
                needs.add(Need.HOST_LENGTHS)
            if needs & {Need.PAGE_LIST, Need.HOST_LENGTHS}:
                _check_page_starts(plan, sizes.widths[index], f"{offer.backend} on {group}")
            layout = GroupLayout(
                *memory,
                split=plan.page_size // plan.kernel_page(offer),
                window=(spec.window or 0) if isinstance(spec, AttentionSpec) else 0,
                chunked=spec.kind == "chunked",
                pads_queries=offer.support.padding is Padding.QUERY,
                needs_host_lengths=Need.HOST_LENGTHS in needs,
                needs_unshared_decodes=Need.UNSHARED_DECODES in needs,
                width=sizes.widths[index],
                table_at=offset if table else ABSENT,
                list_at=offset + table if is_paged and Need.PAGE_LIST in needs else ABSENT,
            )
            found.append(layout)
        offset += table + page_list
    return layouts


def _check_page_starts(plan: Plan, width: int, backend: str) -> None:
    """Requests may share pages, so the cache's size is no bound on how many they list."""
    if (most := (plan.config.max_seqs + 1) * width) >= 2**31:
        raise ConfigError(
            f"a step could list {most:,} pages for {backend}, and its int32 page_starts count up "
            f"to {2**31 - 1:,}; lower max_seqs or max_seq_len, or raise page_size"
        )


def pool_mates(layouts: Sequence[GroupLayout], group: int) -> list[int]:
    """The other groups whose memory this one shares."""
    mates = [layouts[group].next_in_pool]
    while mates[-1] != group:
        mates.append(layouts[mates[-1]].next_in_pool)
    return mates[:-1]
