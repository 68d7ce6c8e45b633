"""The three backends on FlashInfer's real kernels. A first run compiles each kernel variant."""

import contextlib
import gc
from dataclasses import replace

import pytest
import torch

from attnreg import Device, kit
from attnreg._graphs.drivers.cuda import CudaDriver
from attnreg_plugins._flashinfer import why_unavailable
from tests.backends.test_flashinfer_faults import GQA, MLA, OPTIONS, ShippedFaults
from tests.support.toy import Engine

BACKENDS = ("flashinfer", "trtllm", "flashinfer_mla")
LLAMA = replace(GQA, num_heads=32, num_kv_heads=8)
# Thorough cases that need few kernels beyond the quick ones.
LAYOUTS = ("interleaved", "heads_first", "device_table", "far_limit")
FURTHER = {
    "flashinfer": (
        *(*LAYOUTS, "page_1", "page_5", "ratio_1", "ratio_7", "ratio_24"),
        *("sliding_speculative", "fp8_kv_speculative"),
    ),
    "trtllm": (*LAYOUTS, "split_page", "sliding_speculative", "fp8_kv_speculative"),
    "flashinfer_mla": (*LAYOUTS, "speculative_1"),
}


@pytest.fixture(scope="module", autouse=True)
def needs_flashinfer(needs_gpu):
    if reason := why_unavailable(needs_cubins=False):
        pytest.skip(reason)


@pytest.fixture
def on_hopper():
    if Device.detect().capability != 90:
        pytest.skip("needs SM90")


@pytest.fixture
def start():
    with contextlib.ExitStack() as runners:

        def start(layers, **options):
            engine = Engine(layers, **{**OPTIONS, "device": Device.detect(), **options})
            runners.enter_context(engine.runner)
            return engine

        yield start


def passes(backend, **options):
    report = kit.check(backend, **options)
    if report.status is kit.Status.NOT_RUN:
        pytest.skip(str(report))
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("backend", "case"), [(backend, case) for backend in BACKENDS for case in FURTHER[backend]]
)
def test_the_kit_passes_with_other_layouts_and_shapes(backend, case):
    passes(backend, thorough=True, only=[case])


# The kit's batches are too small for the backends to choose these routes themselves.
def test_the_kit_passes_on_fa3(on_hopper, monkeypatch):
    backend = "attnreg_backends.flashinfer.planned.FlashInferBackend"
    for choice in ("_eager_family", "_graph_family"):
        monkeypatch.setattr(f"{backend}.{choice}", lambda self, step: "fa3")
    passes("flashinfer", thorough=True, only=["decode", "head_64", "soft_cap", *LAYOUTS, "page_5"])


def test_the_kit_passes_on_mixed_graphs_that_never_split(monkeypatch):
    monkeypatch.setattr("attnreg_backends.flashinfer.sizes.splits_kv", lambda *_: False)
    passes("flashinfer", only=["decode", "head_64", "sliding", "soft_cap", "fp8_kv"])


def test_the_kit_passes_on_fa2_mla(on_hopper, monkeypatch):
    import flashinfer

    module = flashinfer.mla.get_batch_mla_module
    monkeypatch.setattr(flashinfer.mla, "get_batch_mla_module", lambda _, *a: module("fa2", *a))
    passes("flashinfer_mla", only=["decode", "speculative"])


class TestShippedFaults(ShippedFaults):
    @pytest.fixture(params=BACKENDS)
    def backend(self, request):
        return request.param

    @pytest.fixture
    def stall(self):
        return lambda: torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("max_seqs", [2, 256])
@pytest.mark.parametrize("mode", ["NONE", "FULL"])
def test_the_workspace_holds_steps_of_a_served_size(start, mode, max_seqs):
    limits = {"max_seqs": max_seqs, "max_tokens": 2048, "max_seq_len": 2304}
    engine = start([LLAMA], backend="flashinfer", mode=mode, **limits)
    others = dict.fromkeys(range(1, max_seqs), 1)
    for work in ({0: 2048}, {0: 200, **others}, {0: 1, **others}):
        engine.step(work)


@pytest.mark.parametrize("heads", [8, 128])
def test_mla_serves_few_and_many_heads(start, heads):
    spec = replace(MLA, num_heads=heads, num_kv_heads=heads)
    engine = start([spec], backend="flashinfer_mla", speculative_tokens=1)
    for work in ({"a": 200, "b": 1, "c": 9}, {"a": 2, "b": 2, "c": 2}):
        engine.step(work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_graphs_are_small_and_steps_leave_no_memory_behind(start, backend, monkeypatch):
    # cuBLAS keeps a workspace for each stream that it has met, so let all runners capture on one.
    stream, new_driver = torch.cuda.Stream(), CudaDriver.__init__

    def on_one_stream(driver, device):
        new_driver(driver, device)
        driver._capture_stream = stream

    monkeypatch.setattr(CudaDriver, "__init__", on_one_stream)

    def used():
        gc.collect()
        torch.cuda.synchronize()
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return torch.tensor([torch.cuda.memory_allocated(), pinned])

    def footprint(sizes):
        before = used()
        spec = MLA if backend == "flashinfer_mla" else GQA
        engine = start([spec], backend=backend, mode="FULL", max_seqs=64, decode_sizes=sizes)
        return engine, used() - before

    footprint([64])  # pays for what libraries allocate once
    (_, few), (engine, many) = footprint([64]), footprint(range(1, 65))
    assert ((many - few) / 63).max() < 2**18

    def steps():
        for _ in range(20):
            engine.step({"a": 9, "b": 1})
            engine.step({"a": 1, "b": 1})
            engine.finish("a")
            engine.finish("b")
        return used()

    assert (steps() >= steps()).all()
