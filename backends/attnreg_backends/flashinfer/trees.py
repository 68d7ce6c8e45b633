"""Decodes with trees of drafts on FA2, which takes a bit for each query and each key."""

from typing import Any

import torch

from attnreg import BackendContext, Step
from attnreg_backends.flashinfer.base import LibraryBackend
from attnreg_backends.flashinfer.sizes import tree_mask_words
from attnreg_backends.flashinfer.wrappers import PrefillWrapper


class TreeMask:
    """Each request's `[query_len, seq_len]` bits, with room for the longest. Graphs share it."""

    def __init__(self, context: BackendContext) -> None:
        config, device = context.config, context.workspace.device
        words = tree_mask_words(config)
        self._words = torch.empty(config.max_seqs, words, dtype=torch.int32, device=device)
        self._nodes = torch.arange(config.query_len, dtype=torch.int32, device=device)
        self._firsts = torch.arange(config.max_seqs + 1, dtype=torch.int32, device=device) * words
        self.bytes, self.byte_starts = self._words.view(-1).view(torch.uint8), 4 * self._firsts

    def fill(self, step: Step) -> None:
        """Set all bits, and then take away those of the new tokens that a token does not see."""
        requests, node = step.shape.requests, self._nodes
        hidden = ~step.tree_mask[:, node // 32] >> node % 32 & 1
        ends = step.device.seq_lens[:, None, None] * (node[:, None] + 1)
        bit = ends - len(node) + node
        word = self._firsts[:requests, None, None] + bit // 32
        words = self._words[:requests].fill_(-1).view(-1)
        words.index_add_(0, word.flatten(), -(hidden.flatten() << bit.flatten() % 32))


class TreeWrapper(PrefillWrapper):
    """Given a step, it is bound to that step's graph."""

    def __init__(
        self, backend: LibraryBackend[Any], mask: TreeMask, step: Step | None = None
    ) -> None:
        starts = mask.byte_starts[: step.shape.requests + 1 if step else None]
        super().__init__(backend, "fa2", step, custom_mask_buf=mask.bytes, mask_indptr_buf=starts)
        self._options["causal"], self._mask = False, mask
        if not step:
            self._options["packed_custom_mask"] = mask.bytes

    def plan(self, step: Step) -> None:
        super().plan(step)
        if not step.shape.captured:  # the planner has put offsets of its own in their place
            self._wrapper._mask_indptr_buf = self._mask.byte_starts
