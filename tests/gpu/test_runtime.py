"""The runtime on the CUDA driver."""

import gc
import warnings

import pytest
import torch

import attnreg
from attnreg import Device, GraphMode
from attnreg._graphs.drivers.reads import forbid_host_reads
from tests.support.toy import FULL, SLIDING, STATE, Engine

WORK = ({"a": 7, "b": 1, "c": 3}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "d": 9}, {"d": 1}, {})


def on_gpu(layers=(FULL, None, SLIDING), **options):
    return Engine(layers, **{"device": Device.detect(), "backend": "triton", **options})


@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize("layers", [(FULL, None, SLIDING), (STATE, (FULL, STATE))])
def test_steps_are_right_and_never_wait_for_the_device(mode, layers):
    with warnings.catch_warnings(action="error"):  # an empty graph is a warning
        engine = on_gpu(layers, mode=mode)
    for table in ("lists", "tensor", "rows"):
        for work in WORK:
            batch, x, histories = engine.schedule(work, table)
            x = x.tolist() if table == "lists" else x
            with forbid_host_reads(torch.device("cuda")):
                out = engine.runner.run(batch, x=x)
            engine.expect(out, histories)
    engine.runner.verify()


def test_reference_serves_a_gpu_between_piecewise_graphs():
    engine = on_gpu(backend="reference")
    assert {engine.step(work).mode for work in WORK} == {"PIECEWISE"}


def test_the_host_may_run_far_ahead_and_change_streams():
    engine, streams = on_gpu(), [torch.cuda.Stream(), torch.cuda.Stream()]
    steps = [engine.schedule({"a": 1, "b": 1 + index % 2}) for index in range(12)]
    torch.cuda.synchronize()
    outputs = []
    for index, (batch, x, _) in enumerate(steps):
        with torch.cuda.stream(streams[index // 3 % 2]):
            torch.cuda._sleep(5_000_000)
            outputs.append(engine.runner.run(batch, x=x).clone())
    torch.cuda.synchronize()
    for out, (_, _, histories) in zip(outputs, steps, strict=True):
        engine.expect(out, histories)


def test_a_device_table_prepared_on_one_stream_is_awaited_on_another():
    engine, scheduler = on_gpu(), torch.cuda.Stream()
    batch, x, histories = engine.schedule({"a": 9}, "tensor")
    torch.cuda.synchronize()
    with torch.cuda.stream(scheduler):
        torch.cuda._sleep(50_000_000)
        step = engine.runner.prepare(batch)
    engine.expect(engine.runner.run(step, x=x), histories)
    engine.step({"a": 1})


def test_code_that_reads_back_runs_between_graphs():
    def wrap(model):
        def forward(positions, x):
            x = attnreg.eagerly(lambda t: t + 0 * t.sum().item(), x * 2)
            return model(positions, x / 2)

        return forward

    engine = on_gpu(wrap=wrap, uncapturable=["a read"])
    assert {engine.step(work).mode for work in WORK} == {"PIECEWISE"}


def test_a_failed_capture_names_the_graph_and_leaves_the_gpu_usable():
    def wrap(model):
        return lambda positions, x: model(positions, x + 0 * x.sum().item())

    with pytest.raises(attnreg.CaptureError, match="graph of 16 tokens"):
        on_gpu(wrap=wrap)
    gc.collect()
    assert torch.randn(4, device="cuda").isfinite().all()
    assert on_gpu().step(WORK[0]).mode == "PIECEWISE"


def memory_held(layers, **options):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    spec = attnreg.AttentionSpec(num_heads=64, num_kv_heads=1, head_dim=128)
    engine = on_gpu([spec] * layers, dtype="float16", max_tokens=2048, max_seq_len=512, **options)
    held = torch.cuda.memory_reserved() - before
    engine.runner.close()
    return held, torch.cuda.memory_reserved() - before


def test_piecewise_memory_does_not_grow_with_layers_times_sizes_and_close_returns_it():
    few, _ = memory_held(2, mode="PIECEWISE", mixed_sizes=[2048])
    many, left = memory_held(16, mode="PIECEWISE", mixed_sizes=[1024, 1536, 2048])
    assert many < 2 * few
    assert left < 96 * 2**20  # the model, its cache and cuBLAS's workspace
