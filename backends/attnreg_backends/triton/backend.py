"""The Triton backend's hooks and launches."""

from collections.abc import Sequence

import torch

from attnreg import AttentionBackend, AttentionCall, BackendContext, Step, StepShape
from attnreg_backends.triton.attend import attend
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.layer import Layer, layer_of
from attnreg_backends.triton.merge import merge
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.tiling import (
    STAGES,
    Tiling,
    ceil_power_of_2,
    query_lengths,
    tilings,
    work_list_rows,
)
from attnreg_backends.triton.write import kv_arguments, write_kv


class TritonBackend(AttentionBackend[Sequence[WorkList]]):
    """Its metadata is which work lists a step needs. The device fills them at each replay."""

    clears_padding = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config, spec, device = context.config, self.spec, context.driver.device
        tiles = tilings(config, spec)
        self._decode, self._crowded, self._short, self._long, self._longest = lists = [
            WorkList(tiling, lengths, spec, work_list_rows(tiling, config, spec), device)
            for tiling, lengths in zip(tiles, query_lengths(config, spec), strict=True)
        ]
        self._partials = {work: self._scratch(work.tiling) for work in lists}
        # With fewer than three waves of the tallest tiles, the last one leaves too much idle.
        self._large_step = 3 * config.device.sm_count * tiles.longest.rows // spec.num_heads

    def allocate(self, step: Step) -> Sequence[WorkList]:
        if step.shape.decode:
            return (self._decode_for(step.shape),)
        return (self._long_for(step.shape.tokens), self._short)

    def eager(self, step: Step) -> Sequence[WorkList]:
        if _is_warm_up(step) and step.shape.decode:
            return (self._decode, self._crowded)
        if _is_warm_up(step):
            return (self._long, self._long_for(self.context.config.step_tokens), self._short)
        if step.shape.decode:
            return self.allocate(step)
        long, short = self.allocate(step)
        has_long, has_short = (
            step.shape.max_query_len in long.lengths,
            step.min_query_len in short.lengths,
        )
        return (long,) * has_long + (short,) * has_short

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

    def _decode_for(self, shape: StepShape) -> WorkList:
        wave, crowd = self._decode.tiling.target, self._crowded.tiling.target
        is_crowded = wave < crowd and wave < self._decode.max_tiles(shape) <= crowd * 3 // 2
        return self._crowded if is_crowded else self._decode

    def _long_for(self, tokens: int) -> WorkList:
        return self._longest if tokens >= self._large_step else self._long

    def _run_items(self, work: WorkList, step: Step, call: AttentionCall, layer: Layer) -> None:
        tiling, query_len = work.tiling, self.context.config.query_len
        launch(
            attend,
            max(1, work.max_items(step.shape)) * layer.kv_heads,
            work.table,
            work.items,
            step.page_table,
            step.page_table.stride(0),
            (step.slot_mapping, step.shares_pages, step.device.counts),
            (call.query, *call.query.stride()[:2]),
            *kv_arguments(call),
            call.sinks,
            call.out,
            self._partials[work],
            float(self.spec.softmax_scale),
            layer,
            tiling,
            ceil_power_of_2(query_len) if step.shape.decode else 0,
            num_warps=tiling.warps,
            num_stages=STAGES,
        )

    def _merge(self, work: WorkList, shape: StepShape, out: torch.Tensor, layer: Layer) -> None:
        tiling = work.tiling
        rows = min(tiling.rows, shape.max_query_len * layer.group)
        units = min(work.max_tiles(shape), tiling.target // 2) * layer.kv_heads * rows
        programs = max(1, min(units, 4 * self.context.config.device.sm_count))
        launch(merge, programs, work.table, self._partials[work], out, rows, layer, tiling)

    def _scratch(self, tiling: Tiling) -> tuple[torch.Tensor, torch.Tensor]:
        """Each part's normalised result, and the logarithm of its softmax's total."""
        floats = self.context.workspace[: 4 * tiling.partial_floats(self.spec)].view(torch.float32)
        rows = len(floats) // (self.spec.value_dim + 1)
        return floats[:-rows], floats[-rows:]


def _is_warm_up(step: Step) -> bool:
    """A step of nothing but padding launches every kernel, so that none is compiled later."""
    return not step.num_requests and not step.shape.captured
