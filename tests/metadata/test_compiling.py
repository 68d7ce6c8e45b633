"""The fused derivation compiles for a GPU, and start-up builds all of it. Nothing is run."""

import pytest
import torch

from attnreg import Batch, Loop
from attnreg._metadata import builder
from tests.support.speculation import drafter
from tests.support.toy import FULL, SLIDING, WIDTH

pytest.importorskip("triton")
from attnreg._metadata.fused import FusedDerivation
from tests.support.cross_compile import targeting


@pytest.mark.parametrize("tree", [0, 16, 40])
def test_no_step_builds_a_kernel(tree, monkeypatch):
    built = {}

    def compile_only(kernel, grid, arguments):
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False)
        built[compiled.hash] = compiled.name

    monkeypatch.setattr(FusedDerivation, "launch", staticmethod(compile_only))
    monkeypatch.setattr(builder, "_derivation", lambda *_: FusedDerivation)
    options = {"tree_drafts": True, "speculative_tokens": tree - 1} if tree else {}
    with targeting("h100"):
        limits = {"mode": "FULL_DECODE_ONLY", "decode_sizes": [1], "max_tokens": 40}
        runner = drafter([FULL, SLIDING], Loop(2, ["x"]), **limits, **options).runner
        at_start = dict(built)
        step = runner.prepare(Batch([1, 1], [1, 1], [[0], [1]]))
        for nodes in ([0, 0], torch.zeros(3, dtype=torch.int64)[1:])[:tree]:
            runner.run(step, x=torch.ones(2, WIDTH))
            runner.accept(step, nodes)
    assert built == at_start
    names = ["advance", "gather_pages", *["move_paths"] * bool(tree), "place_tokens", "receive"]
    assert sorted(built.values()) == names
