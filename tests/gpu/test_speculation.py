"""Ragged drafts, rejection, trees and a drafter's loop, under CUDA graphs."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Device, GraphMode
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg._metadata import builder
from attnreg._metadata.derive import TorchDerivation
from attnreg.hf import generate
from attnreg_plugins._flashinfer import why_unavailable
from tests.gpu.test_runtime import on_gpu
from tests.hf.test_draft_models import sibling
from tests.metadata import test_loop, test_rejected, test_trees
from tests.runtime.test_ragged_decodes import check_ragged_steps
from tests.support import recurrent, speculation
from tests.support.models import greedy, random_prompts, tiny_model
from tests.support.padded import PaddedEngine
from tests.support.toy import FULL, SLIDING, WIDTH, plan_for

CUDA = torch.device("cuda")
GQA = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128)
TREES = test_trees.FEW_GRAPHS


@pytest.mark.parametrize("trees", [False, True])
def test_200_steps_are_queued_with_no_synchronisation(trees):
    limits = {"max_seq_len": 1024, "page_size": 16, "max_tokens": 20}
    engine = on_gpu([FULL, SLIDING], speculative_tokens=4, tree_drafts=trees, **limits)
    engine.step({"a": 7, "b": 1, "c": 4})
    steps = speculation.scheduled(engine, list("abc"), 200, lag=200)
    engine.runner.stats.reset_steps()
    with forbid_host_reads(CUDA):
        results = speculation.queue(engine, steps[:194])
        torch.cuda._sleep(1_000_000_000)
        results += speculation.queue(engine, steps[194:])
    assert not torch.cuda.current_stream().query()
    assert (engine.runner.stats.steps["FULL"], engine.runner.stats.reasons) == (200, {})
    speculation.judge(engine, steps[::10], results[::10])


@pytest.mark.parametrize("tree", [0, 16, 70])
def test_the_fused_derivation_equals_the_torch_one(tree, monkeypatch):
    rng, requests, most = random.Random(tree), 300, tree or 4
    options = {"device": Device.detect(), "backend": "reference", "mode": "NONE", "page_size": 4}
    limits = {"max_seqs": requests, "max_tokens": 32_768, "max_seq_len": 1024}
    drafts = {"speculative_tokens": most - 1, "tree_drafts": bool(tree)}
    plan = plan_for([FULL, replace(SLIDING, chunked=True)], **options, **limits, **drafts)
    table = torch.randperm(requests * 256, device=CUDA).view(requests, -1)
    caches = [attnreg.Cache.allocate(plan, table.numel()) for _ in range(2)]
    pages = [[t for kv in each.kv.values() for t in (kv.keys, kv.values)] for each in caches]
    for ours, theirs in zip(*pages, strict=True):
        theirs.copy_(ours.normal_())
    runtimes = [attnreg.Runtime(plan, caches[0])]
    monkeypatch.setattr(builder, "_derivation", lambda *_: TorchDerivation)
    runtimes.append(attnreg.Runtime(plan, caches[1]))

    for count in (1, 7, requests):
        queries = [rng.choice([1, most, rng.randint(1, most)]) for _ in range(count - 1)] + [400]
        computed = [rng.randint(1, 600) for _ in queries]
        rejected = torch.tensor([rng.randrange(each) for each in computed], device=CUDA)
        batch = Batch(queries, computed, table, rows=list(range(count)), rejected=rejected)
        if tree:
            trees = [speculation.random_tree(rng, size) for size in queries[:-1]]
            parents = [parent for each in (*trees, range(-1, 399)) for parent in each]
            batch.parents = parents if count == 7 else torch.tensor(parents, device=CUDA)
        nodes, found = torch.tensor([rng.randint(-1, q - 1) for q in queries], device=CUDA), []
        for runtime in runtimes:
            runtime.load(step := runtime.prepare(batch))
            out, tokens = runtime._builder.buffers, sum(queries)
            by_request = (out.seq_lens[:, :count], out.page_ranges[:, :count])
            by_token = (out.positions[:tokens], out.slot_mapping[:, :tokens])
            found.append([*by_request, *by_token, out.tree_mask[:, : tokens - 400]])
            if tree:
                runtime.accept(step, nodes)
            runtime.synchronize()
        torch.testing.assert_close(*found, rtol=0, atol=0)
    own = [[tensor[: table.numel()] for tensor in each] for each in pages]
    torch.testing.assert_close(*own, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [mode for mode in GraphMode if mode.has_decode_graphs])
def test_ragged_decodes(mode):
    engine = on_gpu([FULL, SLIDING], mode=mode, speculative_tokens=3)
    check_ragged_steps(engine)
    engine.runner.verify()


def test_ragged_decodes_in_an_engines_own_graphs():
    options = {"device": Device.detect(), "mode": "FULL_DECODE_ONLY", "speculative_tokens": 2}
    PaddedEngine(FULL, backend="triton", **options).serve_ragged()


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL"])
def test_trees_in_bfloat16_beside_a_prompt(mode):
    layers = [GQA, replace(GQA, window=3, chunked=True)]
    options = {"dtype": "bfloat16", "page_size": 16, "max_tokens": 64, "max_seq_len": 512}
    engine = on_gpu(layers, mode=mode, tree_drafts=True, speculative_tokens=15, **options)
    test_trees.check_a_tree_beside_a_prompt(engine)
    steps = speculation.scheduled(engine, list("ab"), 12, lag=3)
    speculation.judge(engine, steps, speculation.queue(engine, steps))


@pytest.mark.parametrize(
    ("backend", "trees", "mode"),
    [
        ("flashinfer", False, "FULL_AND_PIECEWISE"),
        ("flashinfer", True, "FULL_AND_PIECEWISE"),
        ("flashinfer", True, "NONE"),
        ("trtllm", True, "FULL_AND_PIECEWISE"),
    ],
)
def test_the_vendors_kernels(backend, trees, mode):
    if reason := why_unavailable(needs_cubins=False):
        pytest.skip(reason)
    options = {"dtype": "bfloat16", "page_size": 16, "max_seq_len": 256, "speculative_tokens": 3}
    engine = on_gpu([GQA], backend=backend, tree_drafts=trees, mode=mode, **options)
    speculation.speculate(engine, rounds=20)


@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_a_bad_count_is_contained(bad):
    test_rejected.check_a_bad_count_is_contained(on_gpu([FULL], **test_rejected.FEW_GRAPHS), bad)


def test_a_bad_tree_or_node_is_contained():
    test_trees.check_faults_are_contained(on_gpu([FULL], **TREES))


@pytest.mark.parametrize(("size", "kv_dtype", "head_dim"), [(36, "fp8", 3), (4, "auto", 300)])
def test_a_path_moves_in_any_layout(size, kv_dtype, head_dim):
    test_trees.check_a_path_moves_in_any_layout("cuda", size, kv_dtype, head_dim)


@pytest.mark.parametrize("name", ["mamba2", "gated_delta"])
def test_state_layers_take_back_what_the_device_rejects(name):
    options = {"device": Device.detect(), **test_rejected.FEW_GRAPHS}
    test_rejected.check_state_layers(recurrent.Engine(recurrent.SMALL[name], **options))


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_loop_is_one_replay(drafts):
    options = {"device": Device.detect(), "backend": "triton", "speculative_tokens": drafts}
    engine = speculation.drafter([FULL, SLIDING], test_loop.LOOP, **options)
    assert test_loop.check_loops(engine) == engine.runner.stats.steps["FULL"] == 3
    table, x = torch.arange(8, device=CUDA)[None], torch.ones(1, WIDTH, device=CUDA)
    with forbid_host_reads(CUDA):
        engine.runner.run_loop(Batch(np.ones(1, int), [9], table, rows=[0]), x=x)
    test_loop.check_a_later_pass_is_checked(speculation.drafter([FULL], test_loop.LOOP, **options))


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_draft_model_changes_no_token(family):
    model, prompts = tiny_model(family), random_prompts(5, 1, 11)
    expected, drafter = greedy(model, prompts, 40), sibling(model)
    result = generate(model.cuda(), prompts, max_new_tokens=40, draft_model=drafter.cuda())
    assert result.token_ids == expected
    assert 0 < result.accepted < result.drafted
