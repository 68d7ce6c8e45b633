"""A token of a tree sees its ancestors alone, and the accepted path is moved into place."""

from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import Batch, GraphMode, KVCache, Latent, NoBackendError, StateSpec, StepError
from attnreg._graphs.drivers.reads import forbid_host_reads
from tests.support import recurrent, speculation
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine, plan_for

TREES = {"tree_drafts": True, "speculative_tokens": 4}
FEW_GRAPHS = {**TREES, "mode": "FULL_DECODE_ONLY", "decode_sizes": [15]}
LAYERS = {
    "narrow window": replace(SLIDING, window=2),
    "chunked": replace(SLIDING, window=3, chunked=True),
    "features": replace(FULL, sinks=True, soft_cap=5.0, temperature_len=4),
    "latent": replace(FULL, num_kv_heads=4, head_dim=24, latent=Latent(16, 8)),
}


def check_a_tree_beside_a_prompt(engine):
    engine.step({"a": 6})
    batch, x, (prompt, (history, _)) = engine.schedule({"b": 9, "a": 4})
    tree = [-1, 0, 0, 1]
    batch.parents = [*range(-1, 8), *tree]
    paths = [torch.cat([history[:6], history[6:][speculation.path_to(tree, i)]]) for i in range(4)]
    out = engine.runner.run(step := engine.runner.prepare(batch), x=x)
    engine.expect(out, [prompt, *((path, 1) for path in paths)])
    engine.runner.accept(step, [8, 3])
    engine.history["a"] = paths[3]
    engine.step({"a": 2, "b": 1})


@pytest.mark.parametrize("mode", GraphMode)
def test_trees_are_verified_and_accepted_without_a_read(mode):
    engine = Engine([FULL, SLIDING], mode=mode, **TREES)
    check_a_tree_beside_a_prompt(engine)
    steps = speculation.scheduled(engine, list("ab"), 8, lag=3)
    with forbid_host_reads(torch.device("cpu")):
        results = speculation.queue(engine, steps)
    speculation.judge(engine, steps, results)
    engine.runner.verify()


def test_every_kind_of_layer(derivation):
    layers = list(LAYERS.values()) if derivation == "torch" else [LAYERS["latent"], SLIDING]
    speculation.speculate(Engine(layers, **FEW_GRAPHS), rounds=8 if derivation == "torch" else 3)


def check_a_path_moves_in_any_layout(device, size, kv_dtype, head_dim):
    options = {"device": attnreg.Device.detect(device), "mode": "NONE", "backend": "reference"}
    limits = {"max_tokens": 2 * size, "max_seq_len": 300, "speculative_tokens": size - 1}
    spec = replace(FULL, head_dim=head_dim)
    plan = plan_for([spec], **options, **limits, tree_drafts=True, kv_dtype=kv_dtype)
    memory = torch.randn(80 + plan.scratch_pages, 2, 4, 2 * head_dim, device=device)
    memory = memory.to(getattr(torch, plan.config.kv_dtype)).transpose(1, 2)
    runtime = attnreg.Runtime(plan, attnreg.Cache({0: KVCache(*memory.chunk(2, -1))}))
    parents = [-1, -1, *range(size - 2)]  # two chains, interleaved
    runtime.load(step := runtime.prepare(Batch([size], [3], [list(range(80))], parents=parents)))
    expected, path = memory[:80].float().flatten(0, 1), speculation.path_to(parents, size - 1)
    expected = expected.clone()
    expected[3 : 3 + len(path)] = expected[[3 + node for node in path]]
    runtime.accept(step, [size - 1])
    runtime.close()
    assert torch.equal(memory[:80].float().flatten(0, 1), expected)


@pytest.mark.parametrize(("size", "kv_dtype", "head_dim"), [(36, "fp8", 3), (4, "auto", 300)])
def test_a_path_moves_in_any_layout(derivation, size, kv_dtype, head_dim):
    check_a_path_moves_in_any_layout("cpu", size, kv_dtype, head_dim)


MALFORMED = {
    "its own parent": ([3], [-1, 1, 0], r"parents\[1\] is 1, for token 1 of request 0"),
    "a later parent": ([1, 2], [-1, 1, -1], r"parents\[1\] is 1, for token 0 of request 1"),
    "below -1": ([2], [-1, -2], r"parents\[1\] is -2"),
    "too large": ([6], [-1, 0, 0, 0, 0, 0], "request 0 a tree of 6 tokens"),
    "too few": ([3], [-1, 0], "2 entries for 3 new tokens"),
    "nested": ([2], [[-1, 0]], "flat list of integers"),
    "floats": ([2], torch.tensor([-1.0, 0.0]), "tensor of integers"),
}


@pytest.mark.parametrize(("query_lens", "parents", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_tree_is_refused(query_lens, parents, cause):
    runner, table = Engine([FULL], mode="NONE", **TREES).runner, [[0, 1], [2, 3]]
    with pytest.raises(StepError, match=cause):
        runner.prepare(
            Batch(query_lens, [1] * len(query_lens), table[: len(query_lens)], parents=parents)
        )


def check_faults_are_contained(engine):
    runner, device = engine.runner, engine.device
    engine.step({"a": 4})
    x, table = torch.ones(6, WIDTH, device=device), [[*engine.pages["a"], *engine.free_pages[:2]]]
    before = engine.snapshot()
    for parents in ([-1, 0, 2], [-1, 0, -(2**40)], [-1, 0, 0, 2, 3, 4]):
        batch = Batch([len(parents)], [4], table, parents=torch.tensor(parents, device=device))
        with pytest.raises(StepError, match="request 0, parents is out of range at its token 2"):
            (runner.run(batch, x=x[: len(parents)]), runner.synchronize())
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    for node in (3, -2):
        runner.run(step := runner.prepare(Batch([3], [4], table, parents=[-1, 0, 0])), x=x[:3])
        before = engine.snapshot()
        with pytest.raises(StepError, match="request 0, the node given to accept is out of range"):
            (runner.accept(step, torch.tensor([node], device=device)), runner.synchronize())
        torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    engine.step({"a": 2})


def test_values_out_of_range_on_the_device_are_contained_and_reported(derivation):
    check_faults_are_contained(Engine([FULL], **FEW_GRAPHS))


def test_accept_follows_its_step_once():
    engine = Engine([FULL], mode="NONE", **TREES)
    first, second = engine.step({"a": 2}), engine.step({"a": 2})
    for step, nodes, cause in ((first, [0], "must follow"), (second, [2], "outside -1 to 1")):
        with pytest.raises(StepError, match=cause):
            engine.runner.accept(step, nodes)
    engine.runner.accept(second, [1])
    with pytest.raises(StepError, match="once"):
        engine.runner.accept(second, [1])


def test_a_plan_without_trees_refuses_them():
    engine = Engine([FULL], mode="NONE", speculative_tokens=2)
    with pytest.raises(StepError, match="parents needs a plan with"):
        engine.runner.prepare(Batch([2], [0], [[0]], parents=[-1, 0]))
    with pytest.raises(StepError, match="accept needs a plan with"):
        engine.runner.accept(engine.step({"a": 2}), [0])


@pytest.mark.parametrize("state", [STATE, StateSpec.of(recurrent.SMALL["mamba2"])])
def test_state_layers_are_refused_in_the_plan(state):
    with pytest.raises(NoBackendError, match="cannot run tree_drafts"):
        plan_for([FULL, state], **TREES)


def test_a_backend_that_does_not_list_them_is_refused():
    with pytest.raises(NoBackendError, match="does not support tree_drafts"):
        plan_for([FULL], registry_of(make_plugin("chains")), **TREES)
