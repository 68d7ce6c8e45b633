"""The backends on FlashInfer's TRTLLM functions, which need no plan and read device tensors."""

from typing import Any

import numpy as np
import torch

from attnreg import AttentionCall, BackendContext, Step
from attnreg_backends.flashinfer.base import LibraryBackend, aligned
from attnreg_backends.flashinfer.sizes import dense_table_entries, dense_table_width


class _TableBackend(LibraryBackend[None]):
    """Gives the kernels a dense page table.

    Their host arguments all come from `step.shape`, and so are a graph's upper bounds. A smaller
    `max_seq_len` at capture would pick a kernel that cuts contexts short or drops the window.
    """

    takes_tensor_scale = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        entries = dense_table_entries(context.config, context.page_size)
        # One for all graphs, which each fill it before they read it.
        self._tables = torch.empty(entries, dtype=torch.int32, device=self.device)

    def derive(self, metadata: None, step: Step) -> None:
        # The kernels load whole tiles, and weigh by zero the pages that a request does not see.
        table = step.dense_page_table(
            dense_table_width(step.shape.max_seq_len, self.context.page_size)
        )
        self._table = self._tables[: table.numel()].view_as(table).copy_(table)

    def _arguments(self, step: Step, call: AttentionCall) -> dict[str, Any]:
        scale = self.spec.softmax_scale * call.cache.key_scale
        return {
            "workspace_buffer": self.context.workspace,
            "block_tables": self._table,
            "seq_lens": step.device.seq_lens,
            "bmm1_scale": scale.view(1) if isinstance(scale, torch.Tensor) else float(scale),
            "bmm2_scale": float(call.cache.value_scale),
        }

    def _paged_arguments(self, step: Step, call: AttentionCall) -> dict[str, Any]:
        return {
            **self._arguments(step, call),
            "query": aligned(call.query.contiguous()),
            "kv_cache": (call.cache.keys, call.cache.values),
            "kv_layout": "NHD",
            "window_left": self.window_left,
            "out": call.out,
        }


class XqaBackend(_TableBackend):
    """Decodes on SM90 and SM12x. The start of the workspace holds semaphores, which start at 0."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config = context.config
        # XQA counts the cache's strides in whole heads.
        self.stride_unit = self.spec.head_dim * self.kv_dtype.itemsize
        self._mask = _causal_bits(config.max_seqs, config.query_len).to(self.device)

    def attend(
        self, metadata: None, step: Step, call: AttentionCall, lse: torch.Tensor | None = None
    ) -> None:
        shape, mask = step.shape, self._mask[: step.shape.requests]
        if self.context.config.tree_drafts:  # its bits are laid out as XQA's are
            mask = step.tree_mask.view(torch.uint16).view_as(mask)
        self.library.decode.trtllm_batch_decode_with_kv_cache(
            **self._paged_arguments(step, call),
            backend="xqa",
            max_seq_len=shape.max_seq_len,
            q_len_per_req=shape.max_query_len,
            mask=mask if shape.max_query_len > 1 else None,
        )


class _GenBackend(_TableBackend):
    """TRTLLM-gen, on SM10x."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config = context.config
        # Not in the workspace: these must stay zero, and other groups use that as scratch.
        counters = max(config.max_seqs * self.spec.num_heads, config.device.max_sm_count) + 8
        self._counters = torch.zeros(4 * counters, dtype=torch.uint8, device=self.device)

    def _arguments(self, step: Step, call: AttentionCall) -> dict[str, Any]:
        return {
            **super()._arguments(step, call),
            "backend": "trtllm-gen",
            "multi_ctas_kv_counter_buffer": self._counters,
        }


class TrtllmGenBackend(_GenBackend):
    """The generation kernels for decodes, and the context kernels for other steps."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        requests = context.config.max_seqs
        self._token_starts = torch.zeros(requests + 1, dtype=torch.int32, device=self.device)

    def derive(self, metadata: None, step: Step) -> None:
        super().derive(metadata, step)
        if not step.shape.decode:
            ends = self._token_starts[1 : step.shape.requests + 1]
            torch.cumsum(step.device.seq_lens, 0, dtype=torch.int32, out=ends)

    def attend(
        self, metadata: None, step: Step, call: AttentionCall, lse: torch.Tensor | None = None
    ) -> None:
        shape, arguments = step.shape, self._paged_arguments(step, call)
        if shape.decode:
            self.library.decode.trtllm_batch_decode_with_kv_cache(
                **arguments,
                sinks=call.sinks,
                lse=lse,
                max_seq_len=shape.max_seq_len,
                q_len_per_req=shape.max_query_len,
            )
        else:
            self.library.prefill.trtllm_batch_context_with_kv_cache(
                **arguments,
                sinks=call.sinks,
                lse=lse,
                batch_size=shape.requests,
                max_q_len=shape.max_query_len,
                max_kv_len=shape.max_seq_len,
                cum_seq_lens_q=step.device.query_starts,
                cum_seq_lens_kv=self._token_starts[: shape.requests + 1],
            )


class TrtllmMlaBackend(_GenBackend):
    """Latent attention. One kernel serves every step, with ragged queries outside decodes."""

    def attend(
        self, metadata: None, step: Step, call: AttentionCall, lse: torch.Tensor | None = None
    ) -> None:
        shape, spec = step.shape, self.spec
        query, out, ragged = aligned(call.query.contiguous()), call.out, {}
        if shape.decode:
            query, out = (each.unflatten(0, (shape.requests, -1)) for each in (query, out))
        else:
            ragged = {"cum_seq_lens_q": step.device.query_starts, "max_q_len": shape.max_query_len}
        rope_dim = spec.key_dim - spec.value_dim
        self.library.mla.trtllm_batch_decode_with_kv_cache_mla(
            **self._arguments(step, call),
            **ragged,
            query=query,
            kv_cache=call.cache.keys.squeeze(2),
            out=out,
            lse=lse,
            return_lse=lse is not None,
            qk_nope_head_dim=spec.head_dim - rope_dim,
            kv_lora_rank=spec.value_dim,
            qk_rope_head_dim=rope_dim,
            max_seq_len=shape.max_seq_len,
        )


def _causal_bits(requests: int, query_len: int) -> torch.Tensor:
    """XQA's mask: bit j of a token's row is set if it sees draft j. Rows are whole 32-bit words."""
    visible = np.tri(query_len, -(-query_len // 32) * 32, dtype=bool)
    rows = np.packbits(visible, axis=1, bitorder="little").view(np.uint16)
    return torch.from_numpy(np.tile(rows, (requests, 1, 1)))
