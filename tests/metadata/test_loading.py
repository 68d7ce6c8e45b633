"""What travels with a step's metadata, on plain torch and through the fused kernels."""

import dataclasses
from unittest import mock

import pytest
import torch

import attnreg
from attnreg import Batch, GraphSupport, StepError, Support
from attnreg._metadata.pinned import TURNS
from attnreg_backends.reference import ReferenceBackend
from tests.runtime.test_shared_memory import check_a_pool, pooled
from tests.support.inputs import check_every_kind_of_input
from tests.support.plugins import IF_INTERPRETED, make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine, plan_for


def test_inputs(derivation):
    check_every_kind_of_input(Engine)


@pytest.mark.parametrize("second", [SLIDING, STATE], ids=["window", "state"])
def test_a_pool(derivation, second):
    def start(layers, **options):
        return Engine(layers, decode_sizes=[1], mixed_sizes=[8], **options)

    check_a_pool(pooled(second, start), list)


def test_a_full_graph_that_loads_its_step_stays_in_turn_with_the_ring(derivation):
    support = Support(GraphSupport.ALWAYS)
    registry = registry_of(make_plugin("plain", support, build=ReferenceBackend, contract=2))
    engine = Engine([FULL], registry=registry, max_seqs=1, mixed_sizes=[16])
    graphs = engine.runner._model.graphs
    assert [each.loads for each in graphs.values()] == [False, derivation == "fused"]
    engine.step({"a": 3})
    for _ in range(TURNS + 1):
        engine.step({"a": 1}, table="rows")

    key, captured = list(graphs.items())[-1]
    graphs[key] = dataclasses.replace(captured, program=[mock.Mock(side_effect=KeyboardInterrupt)])
    with pytest.raises(KeyboardInterrupt):
        engine.runner.run(Batch([1], [1], [[0]]), x=torch.ones(1, WIDTH))
    graphs[key] = captured
    engine.step({"a": 1})


def test_pages_whose_hashes_collide_are_no_conflict(derivation):
    engine = Engine([FULL], mode="NONE", max_seqs=3, max_tokens=4)
    buckets = engine.runner._model.runtime._builder.buffers.write_counts.shape[-1]
    rivals = [page for page in range(1, 2**18) if _hashes(page, buckets) == (0, 0)][:1]
    engine.runner.recapture(attnreg.Cache.allocate(engine.plan, rivals[0] + 1))
    x = torch.randn(2, WIDTH)
    engine.runner.run(Batch([1, 1], [0, 0], torch.tensor([[0], rivals])), x=x)
    with pytest.raises(StepError, match="in one slot"):
        engine.runner.run(Batch([1, 1], [0, 0], torch.tensor([rivals, rivals])), x=x)


def _hashes(page, buckets):
    return page % buckets, (page * 0x61C88647 % 2**32 >> 15) % buckets


@IF_INTERPRETED
def test_the_fused_kernels_compile_for_a_gpu(monkeypatch):
    from attnreg._metadata import builder, fused
    from tests.support.cross_compile import targeting

    built = set()

    def compile_only(kernel, grid, arguments):
        built.add(kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False).hash)

    monkeypatch.setattr(fused.FusedDerivation, "launch", staticmethod(compile_only))
    monkeypatch.setattr(builder, "_derivation", lambda *_: fused.FusedDerivation)
    with targeting("h100"):
        plan = plan_for([FULL, SLIDING])
        attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 4))
    assert len(built) == 3
