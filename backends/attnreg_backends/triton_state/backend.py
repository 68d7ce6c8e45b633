"""The launches behind each call."""

import math
from typing import Any

import torch

from attnreg import (
    Backend,
    BackendContext,
    ConvCall,
    GatedDeltaCall,
    MambaCall,
    RecurrenceCall,
    StateSpec,
    Step,
)
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.tiling import ceil_power_of_2
from attnreg_backends.triton_state import tiling
from attnreg_backends.triton_state.conv import conv_chunks, conv_update
from attnreg_backends.triton_state.delta import delta_prepare, delta_scan, delta_update
from attnreg_backends.triton_state.hold import hold
from attnreg_backends.triton_state.mamba import mamba1_scan, mamba2_scan, mamba_update
from attnreg_backends.triton_state.requests import CATCH_UP, DECODE, MIXED, build_schedule

_SCHEDULED_AT_ONCE = 256
_LARGEST_STEP = torch.finfo(torch.float32).max


class TritonStateBackend(Backend[None, RecurrenceCall]):
    """It has no hooks on the host: the device reads all that changes from step to step."""

    clears_padding = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config, spec, device = context.config, context.spec, context.driver.device
        assert isinstance(spec, StateSpec)
        self._layer = layer = tiling.layer_of(config, spec)
        self._tiles = {name: tiling.tile_of(name, config, layer) for name in tiling.TILES}
        self._schedule = tuple(
            torch.zeros(entries, dtype=torch.int32, device=device)
            for entries in tiling.schedule_entries(config, layer)
        )
        rows, decays = tiling.prepared_bytes(config, spec)
        self._prepared = context.workspace[:rows].view(getattr(torch, config.dtype))
        self._chunk_decays = context.workspace[rows : rows + decays].view(torch.float32)
        self._sms = max(1, config.device.sm_count)

    def derive(self, metadata: None, step: Step) -> None:
        if not step.shape.decode:
            arguments = _batch(step), self._schedule, step.shape.requests, self._layer
            launch(build_schedule, 1, step.device.counts, *arguments, _SCHEDULED_AT_ONCE)

    def forward(self, metadata: None, step: Step, call: RecurrenceCall) -> None:
        shared = call.out, _batch(step), self._schedule, _memory(call)
        held: tuple[torch.Tensor, ...]
        if isinstance(call, ConvCall):
            self._convolve(step, shared, call)
            held = (call.x,)
        elif isinstance(call, MambaCall):
            self._mamba(step, shared, call)
            held = call.x, call.dt, call.B
        else:
            assert isinstance(call, GatedDeltaCall)
            self._gated_delta(step, shared, call)
            held = call.key, call.value, call.decay, call.beta
        if call.drafts is not None:
            self._hold(step, shared, held, call.drafts.shape[2])

    def _convolve(self, step: Step, shared: tuple[Any, ...], call: ConvCall) -> None:
        layer, tile = self._layer, self._tiles["conv_update"]
        arguments = _rows(call.x), call.weight, call.bias, call.silu, layer
        programs = self._for_requests(step, -(-layer.channels // tile.block))
        launch(conv_update, programs, *shared, *arguments, tile.block, _phase(step), **tile.options)
        if self._has_long(step):
            tile = self._tiles["conv_chunks"]
            programs = self._usual_chunks(step) * -(-layer.channels // tile.block)
            chunked = call.out, self._schedule, *arguments, tile.block, tiling.CONV_ROWS
            launch(conv_chunks, programs, *chunked, **tile.options)

    def _mamba(self, step: Step, shared: tuple[Any, ...], call: MambaCall) -> None:
        layer, (least, most) = self._layer, call.dt_limit
        inputs = tuple(map(_rows, (call.x, call.dt, call.B, call.C)))
        limit = max(least, 0.0), min(most, _LARGEST_STEP)
        arguments = *shared, inputs, call.A, call.D, call.dt_bias, limit, layer
        tile = self._tiles["mamba_update"]
        blocks = layer.groups * -(-layer.heads // layer.groups * layer.value_dim // tile.block)
        if self._has_long(step):
            self._update(step, mamba_update, arguments, tile, blocks, catch_up=True)
            self._mamba_chunks(step, arguments)
        self._update(step, mamba_update, arguments, tile, blocks)

    def _mamba_chunks(self, step: Step, arguments: tuple[Any, ...]) -> None:
        layer = self._layer
        if layer.channel_decay:
            kernel, tile = mamba1_scan, self._tiles["mamba1_scan"]
            blocks = -(-layer.heads // tile.block)
        else:
            kernel, tile = mamba2_scan, self._tiles["mamba2_scan"]
            blocks = layer.heads * -(-layer.value_dim // tile.block)
        programs = self._for_long_requests(step, blocks)
        launch(kernel, programs, *arguments, tile.block, **tile.options)

    def _gated_delta(self, step: Step, shared: tuple[Any, ...], call: GatedDeltaCall) -> None:
        layer, tile = self._layer, self._tiles["delta_update"]
        inputs = tuple(map(_rows, (call.query, call.key, call.value, call.decay, call.beta)))
        rule = inputs, call.scale, call.normalize, layer
        blocks = layer.heads * -(-layer.value_dim // tile.block)
        if self._has_long(step):
            self._update(step, delta_update, (*shared, *rule), tile, blocks, catch_up=True)
            self._delta_chunks(step, shared, rule)
        self._update(step, delta_update, (*shared, *rule), tile, blocks)

    def _delta_chunks(self, step: Step, shared: tuple[Any, ...], rule: tuple[Any, ...]) -> None:
        layer, handed_over = self._layer, (self._prepared, self._chunk_decays)
        tile = self._tiles["delta_prepare"]
        arguments: tuple[Any, ...] = shared[0], self._schedule, *handed_over, *rule, tile.block
        programs, levels = self._usual_chunks(step) * layer.heads, layer.chunk.bit_length() - 1
        launch(delta_prepare, programs, *arguments, levels, **tile.options)

        tile = self._tiles["delta_scan"]
        programs = self._for_long_requests(step, layer.heads * -(-layer.value_dim // tile.block))
        arguments = *shared, *handed_over, layer, tile.block, tile.stages
        launch(delta_scan, programs, *arguments, **tile.options)

    def _update(
        self,
        step: Step,
        kernel: Any,
        arguments: tuple[Any, ...],
        tile: tiling.Tile,
        blocks: int,
        *,
        catch_up: bool = False,
    ) -> None:
        are_all_long = step.num_requests and not step.shape.captured and step.min_query_len > 1
        if self._layer.drafts or not (catch_up or are_all_long):
            programs = (self._for_long_requests if catch_up else self._for_requests)(step, blocks)
            phase = CATCH_UP.value if catch_up else _phase(step)
            launch(kernel, programs, *arguments, tile.block, phase, **tile.options)

    def _hold(
        self, step: Step, shared: tuple[Any, ...], held: tuple[torch.Tensor, ...], width: int
    ) -> None:
        layer, tile = self._layer, self._tiles["hold"]
        inputs = tuple((*_rows(each), math.prod(each.shape[1:])) for each in held)
        sizes = width, tile.block, min(4, ceil_power_of_2(layer.drafts))
        programs = self._for_requests(step, -(-width // tile.block))
        launch(hold, programs, *shared, inputs, layer, *sizes, _phase(step), **tile.options)

    def _has_long(self, step: Step) -> bool:
        """Warm-up, a step of nothing but padding, launches every kernel so that all get built."""
        shape = step.shape
        is_warm_up = not step.num_requests and not shape.captured
        may_have = shape.max_query_len > self._layer.drafts + 1 or is_warm_up
        return may_have and not (shape.decode or step.ragged_decode)

    def _for_requests(self, step: Step, blocks: int) -> int:
        shape = step.shape
        items = shape.requests * blocks
        is_bound = shape.captured and not shape.decode  # most of its requests may be padding
        return min(items, tiling.UPDATE_PROGRAMS * self._sms) if is_bound else items

    def _for_long_requests(self, step: Step, blocks: int) -> int:
        requests = tiling.most_long_requests(step.shape.tokens, step.shape.requests, self._layer)
        return blocks * min(requests, max(1, tiling.SCAN_PROGRAMS * self._sms // blocks))

    def _usual_chunks(self, step: Step) -> int:
        """Enough for a few requests that end on part of a chunk. Programs share any others."""
        return step.shape.tokens // self._layer.chunk + min(step.shape.requests, 8)


def _phase(step: Step) -> int:
    phase: int = (DECODE if step.shape.decode else MIXED).value
    return phase


def _batch(step: Step) -> tuple[torch.Tensor, ...]:
    return step.device.query_starts, step.device.seq_lens, step.device.state_slots


def _rows(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor, tensor.stride(0)


def _memory(call: RecurrenceCall) -> tuple[Any, ...]:
    if call.drafts is None or call.lengths is None:
        return _rows(call.state)
    return *_rows(call.state), *_rows(call.drafts), *_rows(call.lengths)
