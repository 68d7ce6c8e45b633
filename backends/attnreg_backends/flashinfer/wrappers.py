"""FlashInfer's planned wrappers, each kept with what a safe replan of it needs."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from attnreg import Step
from attnreg_backends.flashinfer import sizes
from attnreg_backends.flashinfer.base import LibraryBackend


class Wrapper:
    """One wrapper, for one graph or for all eager steps of its kind.

    Attributes:
        run: The wrapper's own `run`.
    """

    def __init__(
        self, backend: LibraryBackend[Any], wrapper: Any, family: str, step: Step | None
    ) -> None:
        context, spec = backend.context, backend.spec
        config = context.config
        limits = (config.step_tokens, config.max_seqs)
        tokens, requests = (step.shape.tokens, step.shape.requests) if step else limits
        # A wrapper comes with 8 MiB for its schedule, and pins as much once or twice over.
        size = sizes.schedule_bytes(config, spec, family, tokens, requests)
        schedule = torch.empty(size, dtype=torch.uint8, device=backend.device)
        wrapper.reset_workspace_buffer(context.workspace, schedule)
        self._wrapper = wrapper
        self._page_size = context.page_size
        self._geometry = (spec.num_heads, spec.num_kv_heads, spec.head_dim, context.page_size)
        self._options: dict[str, Any] = {
            "sm_scale": spec.softmax_scale,
            "window_left": backend.window_left,
            "logits_soft_cap": spec.soft_cap,
            "q_data_type": backend.dtype,
            "kv_data_type": backend.kv_dtype,
        }
        self.run = wrapper.run

    def _last_page_lens(self, step: Step) -> npt.NDArray[np.int32]:
        """A full page counts as `page_size`, and a request with no page as 0."""
        lengths = step.host.seq_lens
        last: npt.NDArray[np.int32] = np.minimum(lengths, (lengths - 1) % self._page_size + 1)
        return last


class PrefillWrapper(Wrapper):
    """Any batch, on FA2 or FA3. Given a step, it is bound to that step's graph."""

    def __init__(
        self, backend: LibraryBackend[Any], family: str, step: Step | None = None, **buffers: Any
    ) -> None:
        context = backend.context
        graph = step and {
            **buffers,
            "use_cuda_graph": True,
            "qo_indptr_buf": step.device.query_starts,
            "paged_kv_indptr_buf": step.device.page_starts,
            "paged_kv_indices_buf": step.device.pages,
            "paged_kv_last_page_len_buf": torch.empty_like(step.device.seq_lens),
        }
        wrapper = backend.library.BatchPrefillWithPagedKVCacheWrapper(
            context.workspace, kv_layout="NHD", backend=family, **(graph or {})
        )
        super().__init__(backend, wrapper, family, step)
        self._options["causal"] = True
        if step and not sizes.splits_kv(context.config, backend.spec, step.shape.tokens):
            # Else the graph would merge partial outputs that it never has, and need room for them.
            self._options["disable_split_kv"] = True

    def plan(self, step: Step) -> None:
        # With host lengths and device pages, the planner neither reads back nor blocks.
        self._wrapper.plan(
            torch.from_numpy(step.host.query_starts),
            torch.from_numpy(step.host.page_starts),
            step.device.pages,
            torch.from_numpy(self._last_page_lens(step)),
            *self._geometry,
            seq_lens=torch.from_numpy(step.host.seq_lens),
            **self._options,
        )


class DecodeWrapper(Wrapper):
    """Decodes, on FA2's tensor cores. Given a step, it is bound to that step's graph."""

    def __init__(self, backend: LibraryBackend[Any], step: Step | None = None) -> None:
        context = backend.context
        requests = step.shape.requests if step else context.config.max_seqs
        self._device_lens = torch.empty(requests, dtype=torch.int32, device=backend.device)
        graph = step and {
            "use_cuda_graph": True,
            "paged_kv_indptr_buffer": step.device.page_starts,
            "paged_kv_indices_buffer": step.device.pages,
            "paged_kv_last_page_len_buffer": self._device_lens,
        }
        wrapper = backend.library.BatchDecodeWithPagedKVCacheWrapper(
            context.workspace,
            kv_layout="NHD",
            use_tensor_cores=True,
            backend="fa2",
            **(graph or {}),
        )
        super().__init__(backend, wrapper, "fa2", step)
        self._options["q_len_per_req"] = context.config.query_len
        self._fast_plan = backend.library.fast_decode_plan
        self._replans = False
        self._driver = context.driver
        self._pinned_lens = self._driver.host_buffer(4 * requests).view(torch.int32)
        self._pinned_array = self._pinned_lens.numpy()
        self._copied = self._driver.event()

    def plan(self, step: Step) -> None:
        # The planner has one pinned buffer and no guard: it would overwrite a schedule that the
        # device has yet to copy, and the earlier step would run with this one's.
        self._copied.synchronize()
        requests = step.shape.requests
        self._pinned_array[:requests] = self._last_page_lens(step)
        lens = self._pinned_lens[:requests]
        batch = (torch.from_numpy(step.host.page_starts), step.device.pages, lens, *self._geometry)
        try:
            if self._replans:
                self._fast_plan(self._wrapper, *batch, **self._options)
            else:
                self._wrapper.plan(*batch, **self._options)
                self._replans = step.shape.captured
        finally:
            # The fast planner leaves this copy to us. Its event is behind the planner's copy too.
            self._driver.upload(self._device_lens[:requests], lens, self._copied)
