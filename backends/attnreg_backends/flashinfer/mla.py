"""Latent attention on FlashInfer's FA2 and FA3 kernels."""

from dataclasses import dataclass
from typing import Any

import torch

from attnreg import AttentionCall, BackendContext, Step, warn_if_untested
from attnreg_backends.flashinfer.base import LibraryBackend, aligned
from attnreg_backends.flashinfer.sizes import MLA_SCHEDULE_BYTES, kernel_family

CAUSAL_MASK = 1


@dataclass
class Launch:
    """The planner's grid and offsets. A graph freezes them, and its query length fixes them."""

    plan: Any = None


class MlaBackend(LibraryBackend[Launch]):
    """Calls the planner and the kernel that `BatchMLAPagedAttentionWrapper` wraps.

    The wrapper itself reads the page ids back from the device in every plan, and keeps and copies
    8 MiB for each graph. The plugin's report makes the checks that it would make.
    """

    clears_padding = True  # padding requests have no keys, and the kernels give such rows zeros

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.family = kernel_family(context.config)
        warn_if_untested("flashinfer-python", self.library.__version__, "flashinfer_mla")
        rank = self.spec.value_dim
        self._widths = [rank, self.spec.key_dim - rank]
        self._module = self.library.mla.get_batch_mla_module(
            self.family, self.dtype, self.kv_dtype, self.dtype, torch.int32, *self._widths, False
        )
        # Each step is planned just before it runs, so all graphs can share one schedule.
        self._schedule = torch.empty(MLA_SCHEDULE_BYTES, dtype=torch.uint8, device=self.device)
        # The planner copies this to fresh pinned memory before it returns, so there is no race.
        self._host_schedule = context.driver.host_buffer(MLA_SCHEDULE_BYTES)

    def allocate(self, step: Step) -> Launch:
        return Launch()

    def fill(self, metadata: Launch, step: Step) -> None:
        host = step.host
        metadata.plan = self._module.plan(
            self.context.workspace,
            self._schedule,
            self._host_schedule,
            *map(torch.from_numpy, (host.query_starts, host.page_starts, host.seq_lens)),
            self.spec.num_heads,
            self.spec.value_dim,
            True,  # causal
        )

    def attend(
        self, metadata: Launch, step: Step, call: AttentionCall, lse: torch.Tensor | None = None
    ) -> None:
        scale = float(call.cache.key_scale)
        self._module.run(
            self.context.workspace,
            self._schedule,
            metadata.plan,
            *aligned(call.query).split(self._widths, dim=-1),
            *call.cache.keys.squeeze(2).split(self._widths, dim=-1),
            step.device.pages,
            call.out,
            lse,
            CAUSAL_MASK,
            self.spec.num_heads,
            self.context.page_size,
            float(self.spec.softmax_scale),
            False,  # its base is 2
            scale,  # of the latent part
            scale,  # of the rotary part
            None,  # no scales by token
        )
