"""The Triton backends for latent layers: with expanded prompts, with an indexer, or with both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from attnreg import (
    AttentionCall,
    AttentionExtras,
    BackendContext,
    HostLengths,
    IndexerCall,
    KVCache,
    Step,
    StepShape,
    StepTensors,
    UpProjection,
)
from attnreg_backends.expansion import Expanding, Ints, Ragged, run_absorbed, upload
from attnreg_backends.triton import sparse_sizes as sizes
from attnreg_backends.triton.backend import TritonBackend
from attnreg_backends.triton.indexer import select_tokens
from attnreg_backends.triton.latent_sizes import expanded, prompt_tiling
from attnreg_backends.triton.run import Attention, Operands
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.sparse import attend_sparse
from attnreg_backends.triton.tiling import key_pieces
from attnreg_backends.triton.write import Packed


class ExpandingBackend(Expanding[Sequence[Attention]], TritonBackend):
    """Expanded heads go to the paged kernels, as a cache with pages of one token."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._config, self._heads_spec = expanded(context.config, self.spec)
        self._prompt_tiling = prompt_tiling(context.config, self.spec)
        self._rope_dim = self.spec.key_dim - self.spec.value_dim
        self._reads_rope_in_place = key_pieces(self._heads_spec)[1] == self._rope_dim
        self._calls: dict[tuple[int, bool], Attention] = {}

    def absorbed_backend(self) -> TritonBackend:
        return TritonBackend(self.context)

    def expand(self, up: UpProjection, latent: torch.Tensor, room: torch.Tensor) -> Sequence[Any]:
        """Where a key is multiplied in two pieces anyway, all heads read one rotary part."""
        if not self._reads_rope_in_place:
            return [*(each[:, None] for each in super().expand(up, latent, room)), None]
        tokens, (heads, width, rank) = len(latent), up.weight.shape
        both = room[: tokens * heads * width].view(tokens, -1)
        torch.mm(latent[:, 0, :rank], up.weight.flatten(0, 1).T, out=both)
        keys, values = both.view(tokens, 1, heads, width).tensor_split([up.plain_dim], 3)
        shape, strides = (tokens, 1, heads, self._rope_dim), (latent.stride(0), 0, 0, 1)
        return keys, values, latent[..., rank:].as_strided(shape, strides)

    def plan_ragged(self, index: int, query_starts: Ints, key_starts: Ints, causal: bool) -> Ragged:
        if (index, causal) not in self._calls:
            self._calls[index, causal] = self._new_call(causal)
        attention, step = self._calls[index, causal], self._packed(query_starts, key_starts, causal)
        attention.work.build(step, 1)
        is_warm_up = self.is_warming_up

        def attend(
            query: torch.Tensor, heads: Sequence[Any], out: torch.Tensor, lse: torch.Tensor | None
        ) -> None:
            keys, values, rests = heads
            operands = Operands(query, KVCache(keys, values), out, lse=lse, rests=rests)
            packed = Packed(keys[:, 0], values[:, 0], None if rests is None else rests[:, 0])
            if attention.takes_packed(operands, packed):
                operands = operands._replace(packed=packed)
            attention.run(step, operands, always_merge=is_warm_up)

        return attend

    def _new_call(self, causal: bool) -> Attention:
        config, spec, device = self._config, self._heads_spec, self.context.driver.device
        work = WorkList(self._prompt_tiling, spec, config, device, context_only=not causal)
        return Attention(work, spec, self.own_workspace, config.device.sm_count)

    def _packed(self, query_starts: Ints, key_starts: Ints, causal: bool) -> Step:
        """Packed sequences as a step. Keys that all queries see are their requests' contexts."""
        new, keys = np.diff(query_starts), np.diff(key_starts)
        lengths, tokens = keys if causal else keys + new, int(query_starts[-1])
        starts, lens, firsts = upload(self.context, query_starts, lengths, key_starts[:-1])
        columns = torch.arange(int(keys.max()), dtype=torch.int32, device=firsts.device)
        absent = StepTensors(*[firsts[:0]] * len(StepTensors._fields))
        return Step(
            StepShape(tokens, len(new), False, int(new.max()), int(lengths.max()), False),
            len(new),
            tokens,
            HostLengths(query_starts, lengths, key_starts, new[:0]),
            absent._replace(query_starts=starts, seq_lens=lens),
            page_table=firsts[:, None] + columns,
        )


class SparseBackend(TritonBackend):
    """A step in which no request is longer than `top_k` takes the dense kernels."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config, spec, device = context.config, self.spec, context.driver.device
        self._scoring, self._gathering = sizes.scoring(config, spec), sizes.gathering(config, spec)
        self._scratch_bytes = context.workspace[: sizes.sparse_workspace_bytes(config, spec)]
        rows = sizes.partial_rows(config, spec)
        floats = self._scratch_bytes[: 4 * rows * (spec.value_dim + 1)].view(torch.float32)
        self._parts = floats[:-rows], floats[-rows:]
        self._tokens = torch.arange(config.step_tokens, dtype=torch.int32, device=device)
        self._requests = torch.zeros_like(self._tokens)

    def derive(self, metadata: Any, step: Step) -> None:
        if self._is_dense(step):
            super().derive(metadata, step)
        ends, count = step.device.query_starts[1:], step.shape.tokens
        requests = self._requests[:count]
        torch.searchsorted(ends, self._tokens[:count], right=True, out_int32=True, out=requests)

    def select_tokens(self, metadata: Any, step: Step, call: IndexerCall) -> None:
        programs = 2 * sizes.programs_wanted(self.context.config)
        select_tokens(step, call, self._requests, self._scratch_bytes, self._scoring, programs)

    def forward_extended(
        self, metadata: Any, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        is_warm_up = not (step.num_requests or step.shape.captured)
        if self._is_dense(step):
            super().forward_extended(metadata, step, call, replace(extras, indices=None))
        if is_warm_up or not self._is_dense(step):
            run_absorbed(self._forward_sparse, metadata, step, call, extras)

    def _forward_sparse(
        self, metadata: Any, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        attend_sparse(step, call, extras, self._requests, self._parts, self._gathering, self.spec)

    def _is_dense(self, step: Step) -> bool:
        return step.shape.max_seq_len <= self._gathering.top_k


class ExpandingSparseBackend(ExpandingBackend, SparseBackend):
    """Its dense steps may be expanded."""
