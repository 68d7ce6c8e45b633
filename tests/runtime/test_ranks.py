"""Several gloo processes on loopback."""

import datetime
import functools
import multiprocessing
import os
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import attnreg
from attnreg import AttentionSpec, Batch, GraphMode, TokenInput
from tests.support.toy import FULL, WIDTH, Engine, dense_attention, plan_for


def data_parallel(runner=None, **options):
    runner = {"data_parallel": dist.group.WORLD, **(runner or {})}
    return Engine([FULL], runner=runner, max_tokens=32, **options)


def ranks_agree_on_mode_and_size(rank):
    engine = data_parallel(mixed_sizes=[4, 8, 16])
    engine.step(dict.fromkeys("abc", 2))
    for prefill, expected in ((10, ("PIECEWISE", 16)), (20, ("NONE", 20))):
        step = engine.step({"d": prefill} if rank == 1 else dict.fromkeys("abc", 1))
        assert (step.mode, step.padded_tokens) == expected
    assert engine.step({"a": 1}, no_full_graph="cascade" if rank else None).mode == "PIECEWISE"


def a_decoding_rank_joins_a_full_mixed_graph(rank):
    engine = data_parallel(mode="FULL")
    engine.step({"a": 2})
    assert engine.step({"a": 5 if rank else 1}).key == ("FULL", 8, False, None)


def a_ragged_decode_on_one_rank_keeps_all_in_full_graphs(rank):
    engine = Engine(speculative_tokens=2, runner={"data_parallel": dist.group.WORLD})
    engine.step({"a": 2, "b": 2})
    step = engine.step({"a": 1} if rank == 1 else {"a": 3, "b": 3})
    assert (step.key.ragged, step.padded_tokens) == (True, 8)


def an_idle_rank_never_lowers_the_mode(rank):
    engine = data_parallel(speculative_tokens=3)
    work = {} if rank else {"a": 4, "b": 4}
    engine.step(work)
    step = engine.step(work, no_full_graph="idle" if rank else None)
    assert (step.mode, step.padded_tokens) == ("FULL", 8)


def a_bad_batch_stops_every_rank_and_hangs_none(rank):
    engine = data_parallel()
    with pytest.raises(attnreg.StepError, match="page_table" if rank == 1 else "rank 1 refused"):
        engine.runner.prepare(Batch([1], [0], [[-1 if rank == 1 else 0]]))
    with pytest.raises(attnreg.StepError, match="x must be" if rank == 1 else "rank 1 refused"):
        engine.runner.run(Batch([3], [0], [[0]]), x=torch.ones(2 if rank == 1 else 3, WIDTH))
    engine.runner.cache = replace(engine.cache) if rank == 1 else engine.cache
    with pytest.raises(attnreg.StepError, match="replaced" if rank == 1 else "rank 1 refused"):
        engine.runner.prepare(Batch([1], [0], [[0]]))
    engine.runner.cache = engine.cache
    engine.step({"a": 3})


def a_rank_that_cannot_start_stops_the_others(rank):
    broken = {"cache": attnreg.Cache()} if rank == 1 else {}
    with pytest.raises(attnreg.AttnregError, match=r"cache.kv\[0\] is missing"):
        Engine(runner={"process_group": dist.group.WORLD, **broken})


def a_rank_that_cannot_capture_stops_the_others(rank):
    class RunsOut(attnreg.RecordedDriver):
        def end(self, **options):
            graph = super().end(**options)
            if rank == 1:
                raise torch.OutOfMemoryError("no room for a graph")
            return graph

    with pytest.raises(attnreg.AttnregError, match="no room for a graph") as caught:
        Engine(runner={"process_group": dist.group.WORLD, "driver": RunsOut()})
    assert ("rank 1 could not start" in str(caught.value)) == (rank != 1)


def a_rank_that_leaves_the_others_in_a_collective_is_named(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))

    def wrap(model):
        def forward(**inputs):
            if rank == 1:
                raise torch.OutOfMemoryError("no room to warm up")
            dist.all_reduce(out := model(**inputs), group=group)
            return out

        return forward

    with pytest.raises(torch.OutOfMemoryError if rank == 1 else attnreg.PlanError, match="no room"):
        Engine(wrap=wrap, runner={"process_group": group})


def a_rank_with_bad_arguments_stops_the_others(rank):
    with pytest.raises(attnreg.AttnregError, match=r"loop must be an attnreg\.Loop"):
        data_parallel(runner={"loop": 3 if rank == 1 else None})


def a_rank_that_cannot_recapture_stops_the_others(rank):
    engine = data_parallel(mode="NONE")
    if rank == 1:
        del engine.runner.cache
    with pytest.raises(attnreg.AttnregError, match="has no cache"):
        engine.runner.recapture()
    engine.runner.recapture(engine.cache)
    table = torch.tensor([[999 if rank == 1 else 0]])
    engine.runner.run(Batch([1], [0], table), x=torch.ones(1, WIDTH))
    with pytest.raises(attnreg.AttnregError, match="page id out of range"):
        engine.runner.recapture()
    engine.runner.recapture()
    engine.step({"a": 2})


def a_rank_that_fails_verify_stops_the_others(rank):
    factor = [1]

    def wrap(model):
        def forward(**inputs):
            dist.all_reduce(out := model(**inputs))
            return out * factor[0]

        return forward

    engine = data_parallel(wrap=wrap, mode="FULL_DECODE_ONLY", decode_sizes=[2])
    factor[0] += rank == 1
    with pytest.raises(attnreg.VerificationError, match="differs from eager"):
        engine.runner.verify()
    factor[0], entry = 1, engine.cache.kv[0]
    engine.cache.kv[0] = replace(entry, keys=entry.keys.clone()) if rank == 1 else entry
    with pytest.raises(attnreg.VerificationError, match="has other tensors"):
        engine.runner.verify()
    engine.cache.kv[0] = entry
    engine.runner.verify()


def ranks_agree_on_the_rows_for_requests_without_graphs(rank):
    engine = data_parallel(mode="NONE")
    step = engine.step(dict.fromkeys("abc", 1) if rank == 1 else {"a": 2})
    assert (step.padded_tokens, step.padded_requests) == (3, 3)


def differing_plans_are_named(rank):
    with pytest.raises(attnreg.PlanError, match="page_size is 4 on rank 0 and 8 on rank 1"):
        Engine(page_size=8 if rank == 1 else 4, runner={"process_group": dist.group.WORLD})


def ranks_on_different_gpus_have_equal_plans(rank):
    runner = {"process_group": dist.group.WORLD, "driver": attnreg.RecordedDriver()}
    device = replace(attnreg.Device.named("h100"), index=rank)
    Engine(device=device, backend="reference", mode="NONE", runner=runner).step({"a": 2})


def a_tensor_parallel_model_equals_the_whole(rank):
    world, spec = dist.get_world_size(), AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=WIDTH)
    torch.manual_seed(0)
    wq, wk, wv, wo = (torch.randn(heads, WIDTH, WIDTH) / 4 for heads in (8, 2, 2, 8))
    x = torch.randn(6, WIDTH)
    own, own_kv = slice(rank * 8 // world, (rank + 1) * 8 // world), [rank * 2 // world]

    def block(x, attend, wq, wk, wv, wo):
        heads = attend(*(torch.einsum("td,hde->the", x, w) for w in (wq, wk, wv)))
        return torch.einsum("the,hed->td", heads, wo)

    def forward(positions, x):
        for layer in range(2):
            attend = functools.partial(attnreg.attention, layer=layer)
            partial = block(x, attend, wq[own], wk[own_kv], wv[own_kv], wo[own])
            dist.all_reduce(partial)
            x = x + partial
        return x

    expected = x
    for _ in range(2):
        whole = functools.partial(dense_attention, spec)
        expected = expected + block(expected, whole, wq, wk, wv, wo)
    for mode in GraphMode:
        plan = plan_for([spec] * 2, tp=world, mode=mode)
        inputs = {"x": TokenInput(torch.float32, (WIDTH,))}
        cache = attnreg.Cache.allocate(plan, 2)
        runner = attnreg.Runner(plan, forward, cache, inputs=inputs, process_group=dist.group.WORLD)
        for start, end in ((0, 3), (3, 5), (5, 6)):
            out = runner.run(Batch([end - start], [start], [[1, 0]]), x=x[start:end])
            torch.testing.assert_close(out, expected[start:end], atol=1e-4, rtol=1e-4)
        runner.verify()


# Starting a process takes longer than all of these together, so they share one start.
SCENARIOS = (
    ranks_agree_on_mode_and_size,
    a_decoding_rank_joins_a_full_mixed_graph,
    a_ragged_decode_on_one_rank_keeps_all_in_full_graphs,
    an_idle_rank_never_lowers_the_mode,
    a_bad_batch_stops_every_rank_and_hangs_none,
    a_rank_that_cannot_start_stops_the_others,
    a_rank_that_cannot_capture_stops_the_others,
    a_rank_that_leaves_the_others_in_a_collective_is_named,
    a_rank_with_bad_arguments_stops_the_others,
    a_rank_that_cannot_recapture_stops_the_others,
    a_rank_that_fails_verify_stops_the_others,
    ranks_agree_on_the_rows_for_requests_without_graphs,
    differing_plans_are_named,
    ranks_on_different_gpus_have_equal_plans,
    a_tensor_parallel_model_equals_the_whole,
)


def run_rank(rank, world, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # idle threads spin, on cores that the other ranks need
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world, rank)
    for scenario in SCENARIOS:
        scenario(rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("world", [2, 4])
def test_every_scenario(world, tmp_path):
    # Importing is most of a rank's work, so the ranks are forked from a process that has done it.
    multiprocessing.set_forkserver_preload(["torch._dynamo", __name__])
    arguments = (world, tmp_path / "store")
    torch.multiprocessing.start_processes(run_rank, arguments, world, start_method="forkserver")
