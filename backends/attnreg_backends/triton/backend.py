"""The Triton backend's hooks and launches."""

from collections.abc import Sequence

import numpy as np
import torch

from attnreg import AttentionBackend, AttentionCall, BackendContext, Step, StepShape
from attnreg_backends.triton.attend import attend
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.layer import Layer, layer_of
from attnreg_backends.triton.merge import merge
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.tiling import Tiling, ceil_power_of_2, tilings
from attnreg_backends.triton.write import kv_arguments, write_kv

_MERGE_ELEMENTS = 8192


class TritonBackend(AttentionBackend[Sequence[WorkList]]):
    """Its metadata is which work lists a step needs. The device fills them at each replay."""

    clears_padding = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config, spec, device = context.config, self.spec, context.driver.device
        narrow, wide = tilings(config, spec)
        tokens = config.step_tokens
        largest = StepShape(tokens, config.max_seqs + 1, False, tokens, 2**30, captured=True)
        group = spec.num_heads // spec.cache_heads
        boundary = max(config.query_len, narrow.rows // group) + 1
        self._narrow = WorkList(narrow, range(1, boundary), spec, largest, device)
        self._wide = WorkList(wide, range(boundary, 2**30), spec, largest, device)
        self._partials = {each: self._scratch(each.tiling) for each in (self._narrow, self._wide)}

    def allocate(self, step: Step) -> Sequence[WorkList]:
        return (self._narrow,) if step.shape.decode else (self._wide, self._narrow)

    def eager(self, step: Step) -> Sequence[WorkList]:
        if step.shape.decode or _is_warm_up(step):
            return self.allocate(step)
        is_wide = np.diff(step.host.query_starts) >= self._wide.lengths[0]
        return (self._wide,) * bool(is_wide.any()) + (self._narrow,) * (not is_wide.all())

    def derive(self, metadata: Sequence[WorkList], step: Step) -> None:
        for work in metadata:
            work.build(step)

    def forward(self, metadata: Sequence[WorkList], step: Step, call: AttentionCall) -> None:
        # A decode writes as it attends. In other steps one request may read what another writes.
        if not step.shape.decode:
            write_kv(step, call, self.spec)
        self.attend(metadata, step, call)

    def attend(self, metadata: Sequence[WorkList], step: Step, call: AttentionCall) -> None:
        layer = layer_of(self.spec, call.cache)
        for work in metadata:
            self._run_items(work, step, call, layer)
            if work.may_split(step.shape) or _is_warm_up(step):
                self._merge(work, step.shape, call.out, layer)

    def _run_items(self, work: WorkList, step: Step, call: AttentionCall, layer: Layer) -> None:
        tiling, query_len = work.tiling, self.context.config.query_len
        launch(
            attend,
            max(1, work.max_items(step.shape)) * layer.kv_heads,
            work.table,
            work.items,
            step.device.pages,
            step.device.slots,
            (call.query, *call.query.stride()[:2]),
            *kv_arguments(call),
            call.sinks,
            call.out,
            self._partials[work],
            float(self.spec.softmax_scale),
            int(step.shape.decode),
            layer,
            tiling,
            ceil_power_of_2(query_len) if work is self._narrow else 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.registers,
        )

    def _merge(self, work: WorkList, shape: StepShape, out: torch.Tensor, layer: Layer) -> None:
        # Narrow tiles split into many parts and wide ones into few, and the strips suit that.
        tiling, sm_count = work.tiling, self.context.config.device.sm_count
        rows = 1 if work is self._narrow and sm_count else 16
        parts = max(1, _MERGE_ELEMENTS // (rows * layer.dim_block))
        strips = -(-min(tiling.rows, shape.max_query_len * layer.group) // rows)
        units = min(work.max_tiles(shape), tiling.max_parts // 2) * layer.kv_heads * strips
        programs = max(1, min(units, 4 * sm_count))
        partials = self._partials[work]
        launch(merge, programs, work.table, partials, out, strips, layer, tiling, rows, parts)

    def _scratch(self, tiling: Tiling) -> tuple[torch.Tensor, torch.Tensor]:
        """Each part's normalised result, and the logarithm of its softmax's total."""
        floats = self.context.workspace[: 4 * tiling.partial_floats(self.spec)].view(torch.float32)
        rows = len(floats) // (self.spec.value_dim + 1)
        return floats[:-rows], floats[-rows:]


def _is_warm_up(step: Step) -> bool:
    """A step of nothing but padding launches every kernel, so that none is compiled later."""
    return not step.num_requests and not step.shape.captured
