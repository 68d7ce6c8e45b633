"""The Triton kernels on ragged decodes and trees, in the interpreter and compiled for a GPU."""

from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import Batch
from tests.backends.triton_cases import heads
from tests.metadata.test_trees import LAYERS, check_a_tree_beside_a_prompt
from tests.support import speculation
from tests.support.plugins import IF_INTERPRETED
from tests.support.toy import FULL, Engine, plan_for

pytest.importorskip("triton")
from tests.support.cross_compile import compile_kernels

TREES = {"backend": "triton", "tree_drafts": True, "mode": "NONE"}


@IF_INTERPRETED
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_trees_in_decodes_and_beside_a_prompt(layer):
    engine = Engine([layer], **TREES, speculative_tokens=4)
    check_a_tree_beside_a_prompt(engine)
    steps = speculation.scheduled(engine, list("ab"), 2, lag=3)
    speculation.judge(engine, steps, speculation.queue(engine, steps))


@IF_INTERPRETED
@pytest.mark.parametrize("veto", [{}, {"b": 1}], ids=["decode", "mixed"])
def test_a_tree_of_several_tiles_and_words_under_a_window(veto):
    limits = {"max_tokens": 64, "max_seq_len": 128, "speculative_tokens": 39}
    engine = Engine([replace(FULL, window=9)], **TREES, **limits)
    engine.step({"a": 40})
    batch, x, ((history, _), *others) = engine.schedule({"a": 40, **veto})
    tree = [-1, *(max(0, node - 3) if node < 36 else 0 for node in range(1, 40))]
    batch.parents = tree + [-1] * len(others)
    paths = [history[40:][speculation.path_to(tree, node)] for node in range(40)]
    rows = [(torch.cat([history[:40], path]), 1) for path in paths]
    engine.expect(engine.runner.run(batch, x=x), rows + others)


@IF_INTERPRETED
def test_a_ragged_decode_clears_more_padding_than_a_request_s_tiles_hold():
    sizes = {"max_seqs": 16, "max_tokens": 32, "decode_sizes": [32], "mode": "FULL_DECODE_ONLY"}
    plan = plan_for([FULL], backend="triton", speculative_tokens=1, lse=True, **sizes)
    runtime = attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 1))
    runtime.load(step := runtime.prepare(Batch([1], [2], [[0]])))
    qkv = torch.ones(32, 8, 16).split([4, 2, 2], 1)
    torch.use_deterministic_algorithms(True)  # so that new tensors start as NaN
    try:
        with runtime.forward(step):
            out, lse = attnreg.attention(*qkv, layer=0, return_lse=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (step.key.ragged, bool(out[1:].any()), bool(lse.isfinite().all())) == (True, False, True)


def test_trees_compile_for_hopper_and_fit_it_with_multiply_and_add_fused(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    kernels = compile_kernels(heads(8, 2, 128), "h100", tree_drafts=True, speculative_tokens=15)
    assert max(kernel.metadata.shared for kernel in kernels) <= 227 * 1024
    assert {kernel.metadata.enable_fp_fusion for kernel in kernels} == {True}
