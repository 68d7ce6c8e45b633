"""Trees of drafts in plain torch. `tree_kernels` does the same in Triton."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from attnreg._contract.cache import Cache, reading_layers
from attnreg._metadata.batch import CheckedBatch
from attnreg._metadata.buffers import MetadataBuffers
from attnreg._metadata.faults import KIND_SHIFT, REQUEST_SHIFT, Fault, FaultLog
from attnreg._metadata.layout import GroupLayout
from attnreg._resolver.plan import Plan

Pages: TypeAlias = Sequence[tuple[int, torch.Tensor]]
"""Each tensor of the cache as `[pages, page_size, heads, dim]`, with its group's index."""


def paged_tensors(plan: Plan, cache: Cache) -> Pages:
    """All that the cache keeps for a token. A latent's values are part of its keys."""
    found: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}
    for group in plan.groups:
        for layer in sorted({*group.layers} - {*reading_layers(cache, group)}):
            for pages in (cache.kv[layer].keys, cache.kv[layer].values):
                found.setdefault((group.index, pages.data_ptr()), (group.index, pages))
    return list(found.values())


def ancestors(parents: torch.Tensor, nodes: torch.Tensor, size: int) -> torch.Tensor:
    """`[tokens, size]`: which of its request's tokens each one descends from, or is.

    `nodes` is each token's index in its request. The row of one past `size` means nothing.
    """
    token = torch.arange(len(nodes), device=nodes.device)
    above = token.where((parents < 0) | (nodes >= size), token - nodes + parents)
    found = nodes[:, None] == torch.arange(size, device=nodes.device)
    for _ in range((size - 1).bit_length()):  # each round doubles how far up it has looked
        found, above = found | found[above], above[above]
    return found


def pack_bits(flags: torch.Tensor) -> torch.Tensor:
    """Each row of flags as int32 words, lowest bit first."""
    words = torch.nn.functional.pad(flags.long(), (0, -flags.shape[1] % 32)).unflatten(1, (-1, 32))
    return torch.sum(words << torch.arange(32, device=flags.device), 2).int()


class TorchPathMover:
    """Moves the keys and values of each request's accepted path to its first new slots."""

    def __init__(
        self,
        buffers: MetadataBuffers,
        layouts: Sequence[GroupLayout],
        pages: Pages,
        faults: FaultLog,
    ) -> None:
        self._buffers, self._layouts, self._faults = buffers, layouts, faults
        # Not every device can index fp8.
        self._pages = [(at, t.view(torch.uint8) if t.itemsize == 1 else t) for at, t in pages]

    def __call__(self, batch: CheckedBatch, nodes: torch.Tensor, fault_at: int) -> None:
        out, size = self._buffers, self._buffers.sizes.tree
        starts = out.query_starts[: batch.requests + 1].long()
        last, counts = nodes.to(starts.device, non_blocking=True).long(), starts.diff()
        is_bad = (last < -1) | (last >= counts)
        request = torch.arange(batch.requests, device=starts.device)
        words = ((Fault.BAD_NODE << KIND_SHIFT) + (request << REQUEST_SHIFT)) * is_bad
        self._faults.words[fault_at].copy_(words.max(), non_blocking=True)

        token = torch.arange(batch.tokens, device=starts.device)
        first = starts[torch.searchsorted(starts[1:], token, right=True)]
        found = ancestors(out.parents[: batch.tokens], token - first, size)
        has_path = ~is_bad & (last >= 0) & (counts <= size)
        on_path = found[starts[:-1] + last * has_path] & has_path[:, None]
        sources = starts[:-1, None] + torch.arange(size, device=starts.device) * on_path
        targets = starts[:-1, None] + (on_path.cumsum(1) - 1) * on_path

        page_size, moves = self._pages[0][1].shape[1], []
        for layout, written in zip(self._layouts, out.written, strict=True):
            slots = written[torch.stack([sources, targets])].long()
            slots = slots.where(on_path & (slots >= 0).all(0), layout.scratch * page_size)
            moves.append((slots // page_size, slots % page_size))
        for group, pages in self._pages:
            page, offset = moves[group]
            pages[page[1], offset[1]] = pages[page[0], offset[0]]
