"""The fused derivation of metadata, and all that rests on it, under CUDA graphs."""

import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Device, GraphMode, StepError
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg_plugins._flashinfer import why_unavailable
from tests.gpu.test_runtime import on_gpu
from tests.metadata.test_device_tables import shared_decode
from tests.runtime.test_request_rows import INPUTS, check_steps, with_head
from tests.support.derivation import check_random_steps
from tests.support.padded import PaddedEngine
from tests.support.toy import FULL, SLIDING, WIDTH, Engine

GQA = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128)


@pytest.mark.parametrize("seed", range(4))
def test_random_steps(seed):
    for plan in range(25):
        check_random_steps(25 * seed + plan, "cuda", steps=10)


@pytest.mark.parametrize("page_size", [1, 16])
def test_many_requests_and_long_contexts_through_rows(page_size):
    limits = {"max_seqs": 600, "max_tokens": 4096, "max_seq_len": 4608, "page_size": page_size}
    engine = on_gpu([FULL, SLIDING], mode="FULL", decode_sizes=[2], mixed_sizes=[1024], **limits)
    others = dict.fromkeys(range(1, 550), 1)
    for work in ({0: 4000}, {0: 300, **others}, {**others, 0: 1}, {0: 1}):
        engine.step(work, table="rows")
    engine.runner.close()


@pytest.mark.parametrize("bad", [-1, 65, 2**40], ids=["negative", "scratch", "past 32 bits"])
def test_a_bad_id_is_contained_and_a_later_call_names_its_step(bad):
    engine = on_gpu([FULL])
    engine.step({"a": 5})
    before, x = engine.snapshot(), torch.ones(2, WIDTH, device="cuda")
    batch = Batch([2], [0], torch.tensor([[bad]], device="cuda"), rows=[0])
    torch.cuda._sleep(200_000_000)
    with forbid_host_reads(x.device):
        engine.runner.run(batch, x=x)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(StepError, match=r"step 2 has no valid result: .* out of range"):
        engine.runner.run(Batch([2], [0], [engine.free_pages[:1]]), x=x)
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    engine.step({"a": 1})


@pytest.mark.parametrize("last_call", ["synchronize", "close", "release", "verify"])
def test_a_fault_in_the_last_step_is_not_lost(last_call):
    runner = on_gpu([FULL]).runner
    batch = Batch([1, 1], [5, 5], torch.tensor([[0, 1], [2, 1]], device="cuda"), rows=[0, 1])
    x = torch.ones(2, WIDTH, device="cuda")
    torch.cuda._sleep(200_000_000)
    runner.run(batch, x=x)
    with pytest.raises(StepError, match="two new tokens in one slot"):
        getattr(runner, last_call)()
    runner.close()


def test_a_decode_that_reads_what_another_request_writes_keeps_its_full_graph():
    table = [[0, 1], [0, 2]]
    expected = shared_decode(Engine([FULL]), table)
    engine = on_gpu([FULL])
    for _ in range(20):
        out = shared_decode(engine, torch.tensor(table, device="cuda"))
        torch.testing.assert_close(out.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert engine.runner.stats.steps["FULL"] == 20


def test_a_resident_table_is_read_in_stream_order_with_the_host_far_ahead():
    engine, results = on_gpu(), []
    for index in range(12):
        torch.cuda._sleep(5_000_000)
        batch, x, histories = engine.schedule({"a": 1 + index % 3, index: 5}, "rows")
        results.append((engine.runner.run(batch, x=x).clone(), histories))
        engine.finish(index)
    for out, histories in results:
        engine.expect(out, histories)


@pytest.mark.parametrize("backend", ["triton", "flashinfer", "trtllm", "reference"])
def test_an_engines_own_tensors_in_its_own_graphs(backend):
    if backend in ("flashinfer", "trtllm") and (reason := why_unavailable(needs_cubins=False)):
        pytest.skip(reason)
    options = {"device": Device.detect(), "dtype": "bfloat16", "page_size": 16}
    engine = PaddedEngine(GQA, backend=backend, **options)
    if backend == "reference":
        engine.step({"a": 11, "b": 2}, 16)
    else:
        engine.serve()


@pytest.mark.parametrize(
    ("mode", "compile"), [*((mode, False) for mode in GraphMode), ("FULL_AND_PIECEWISE", True)]
)
def test_rows_for_each_request(mode, compile):
    options = {"mode": mode, "compile": compile, "strict": True}
    check_steps(on_gpu([FULL], wrap=with_head, runner={"inputs": INPUTS}, **options))


def test_release_returns_the_measured_memory_and_recapture_takes_it_again():
    def reserved():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    spec = AttentionSpec(num_heads=64, num_kv_heads=1, head_dim=128)
    limits = {"max_seqs": 256, "max_tokens": 2048, "max_seq_len": 16_384, "page_size": 16}
    engine = on_gpu([spec], dtype="float16", decode_sizes=[4], mixed_sizes=[2048], **limits)
    engine.step({"a": 5})
    runner, plan, held = engine.runner, engine.plan, reserved()
    pool = runner.stats.graph_pool_bytes
    planned = pool + runner.stats.buffer_bytes + plan.workspace_bytes + plan.metadata_bytes
    runner.release()
    assert pool > 2048 * 64 * 128 * 2
    assert pool <= held - reserved() <= planned + 24 * 2**20  # the allocator's rounding
    runner.recapture(attnreg.Cache.allocate(plan, 1))
    assert runner.stats.graph_pool_bytes == pool
    runner.recapture(engine.cache)
    assert engine.step({"a": 1}).mode == "FULL"


def test_piecewise_capture_under_another_default_device():
    with torch.device("cpu"):
        assert on_gpu().step({"a": 7}).mode == "PIECEWISE"
