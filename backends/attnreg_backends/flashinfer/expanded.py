"""Prompts on expanded heads, on FlashInfer's kernels for packed sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from attnreg import BackendContext
from attnreg_backends.expansion import Expanding, Ints, Ragged, upload
from attnreg_backends.flashinfer.base import aligned, to_natural_log
from attnreg_backends.flashinfer.mla import Launch, MlaBackend
from attnreg_backends.flashinfer.sizes import GEN_RAGGED_REQUESTS, TILE, ragged_schedule_bytes
from attnreg_backends.flashinfer.trtllm import TrtllmMlaBackend


class ExpandingMlaBackend(Expanding[Launch], MlaBackend):
    """FA2 or FA3, behind `BatchPrefillWithRaggedKVCacheWrapper`."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.busy_rows = _busy_rows(context, self.spec.num_heads)
        self._wrappers: dict[int, Any] = {}

    def absorbed_backend(self) -> MlaBackend:
        return MlaBackend(self.context)

    def plan_ragged(self, index: int, query_starts: Ints, key_starts: Ints, causal: bool) -> Ragged:
        spec = self.spec
        if index not in self._wrappers:
            self._wrappers[index] = self._new_wrapper()
        wrapper = self._wrappers[index]
        wrapper.plan(
            torch.from_numpy(query_starts),
            torch.from_numpy(key_starts),
            spec.num_heads,
            spec.num_heads,
            spec.head_dim,
            head_dim_vo=spec.head_value_dim,
            causal=causal,
            sm_scale=spec.softmax_scale,
            q_data_type=self.dtype,
            disable_split_kv=True,
        )

        def attend(
            query: torch.Tensor, heads: Sequence[Any], out: torch.Tensor, lse: torch.Tensor | None
        ) -> None:
            wrapper.run(aligned(query), *heads, out=out, lse=lse, return_lse=lse is not None)
            to_natural_log(lse)

        return attend

    def _new_wrapper(self) -> Any:
        """Each of a step's calls keeps a schedule, which all layers then use."""
        workspace, size = (
            self.context.workspace,
            ragged_schedule_bytes(self.context.config, self.spec),
        )
        wrapper = self.library.BatchPrefillWithRaggedKVCacheWrapper(
            workspace, kv_layout="NHD", backend=self.family
        )
        schedule = torch.empty(size, dtype=torch.uint8, device=self.device)
        wrapper.reset_workspace_buffer(workspace, schedule)
        return wrapper


class ExpandingTrtllmBackend(Expanding[None], TrtllmMlaBackend):
    """TRTLLM-gen's ragged context kernels, on SM10x."""

    most_requests = GEN_RAGGED_REQUESTS

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.busy_rows = _busy_rows(context, self.spec.num_heads)

    def absorbed_backend(self) -> TrtllmMlaBackend:
        return TrtllmMlaBackend(self.context)

    def plan_ragged(self, index: int, query_starts: Ints, key_starts: Ints, causal: bool) -> Ragged:
        lengths = np.diff(key_starts)
        names = ("cum_seq_lens_q", "cum_seq_lens_kv", "seq_lens")
        options = {
            **dict(
                zip(names, upload(self.context, query_starts, key_starts, lengths), strict=True)
            ),
            "workspace_buffer": self.own_workspace,
            "max_q_len": int(np.diff(query_starts).max()),
            "max_kv_len": int(lengths.max()),
            "batch_size": len(lengths),
            "bmm1_scale": float(self.spec.softmax_scale),
            "bmm2_scale": 1.0,
            "o_sf_scale": 1.0,
            "window_left": -1,
            "enable_pdl": None,
            "is_causal": causal,
        }

        def attend(
            query: torch.Tensor, heads: Sequence[Any], out: torch.Tensor, lse: torch.Tensor | None
        ) -> None:
            # It is told nothing of the query's strides.
            self.library.prefill.trtllm_ragged_attention_deepseek(
                aligned(query.contiguous()),
                *heads,
                **options,
                out=out,
                lse=lse,
                return_lse=lse is not None,
            )
            to_natural_log(lse)

        return attend


def _busy_rows(context: BackendContext, heads: int) -> int:
    """These kernels give each head's tile of queries to one multiprocessor."""
    return TILE * context.config.device.sm_count // heads
