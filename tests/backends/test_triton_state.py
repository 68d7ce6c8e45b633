"""The state kernels, beyond the kit: in Triton's interpreter, and compiled for absent GPUs."""

from dataclasses import replace

import pytest

from attnreg import Batch, CausalConv, Device, Mamba2
from attnreg_backends.triton.tiling import shared_bytes
from tests.support.plugins import IF_INTERPRETED
from tests.support.recurrent import PUBLISHED, SMALL, Engine

pytest.importorskip("triton")
from tests.support.cross_compile import compile_kernels

SHAPES = {
    "rows-of-one-head": Mamba2(num_heads=1, head_dim=80, state_size=20, conv_width=2),
    "values-in-parts": replace(SMALL["gated_delta"], num_heads=1, key_dim=20, value_dim=40),
    "channel-decay": replace(SMALL["channel_decay"], num_heads=1),
    "width-1": CausalConv(channels=3, conv_width=1),
    "width-9": CausalConv(channels=130, conv_width=9),
}


@IF_INTERPRETED
@pytest.mark.parametrize("recurrence", SHAPES.values(), ids=SHAPES)
def test_float16_across_chunks(recurrence):
    engine = Engine(recurrence, backend="triton_state", dtype="float16")
    engine.step({0: 130})
    engine.step({0: 3, 1: 1})


@IF_INTERPRETED
def test_more_requests_than_are_scheduled_at_once(monkeypatch):
    monkeypatch.setattr("attnreg_backends.triton_state.backend._SCHEDULED_AT_ONCE", 2)
    engine = Engine(replace(SMALL["gated_delta"], num_heads=1), backend="triton_state", max_seqs=5)
    engine.step({0: 2, 1: 1, 2: 33, 3: 1, 4: 2})


@pytest.mark.parametrize(
    ("device", "model", "drafts"), [("h100", "nemotron-nano", 3), ("rtx4090", "qwen3-next", 0)]
)
def test_start_up_builds_every_kernel_and_they_fit(device, model, drafts):
    options = {"speculative_tokens": drafts, "max_seqs": 16}
    at_start = compile_kernels(PUBLISHED[model], device, **options)
    assert max(kernel.metadata.shared for kernel in at_start) <= shared_bytes(Device.named(device))
    lengths = ([1], [16], [drafts + 1] * 16, [1, 70, 2])
    steps = [Batch(lens, [0] * len(lens), state_slots=range(len(lens))) for lens in lengths]
    steps.append(Batch([drafts + 1] * 3, [70] * 3, state_slots=range(3)))
    assert len(compile_kernels(PUBLISHED[model], device, steps, **options)) == len(at_start)
