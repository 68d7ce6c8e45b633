"""A decode keeps a full graph however many drafts each request brings."""

import itertools
from dataclasses import replace

import pytest

import attnreg
from attnreg import Batch, GraphKey, GraphMode, GraphSupport, Plan, PlanError, StepError, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support import recurrent
from tests.support.padded import PaddedEngine
from tests.support.plugins import CPU_BACKENDS, make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, Engine, plan_for

WITH_DECODE_GRAPHS = [mode for mode in GraphMode if mode.has_decode_graphs]
UNIFORM = make_plugin("uniform", Support(GraphSupport.UNIFORM_BATCH))
MISSED = "not every request of a decode brings 4 tokens"


def check_ragged_steps(engine):
    engine.step({"a": 3, "b": 1, "c": 6, "d": 2})
    for lengths in ([4, 1, 2], [1], [1, 1, 1, 1], [4, 4, 4, 3], [2, 3]):
        step = engine.step(dict(zip("abcd", lengths, strict=False)), table="rows")
        assert (step.mode, step.key.ragged, step.reason) == ("FULL", True, None)
        assert step.padded_tokens == min(s for s in engine.plan.ragged_sizes if s >= sum(lengths))
    assert engine.step({"a": 4, "b": 4}).key.decode
    assert not getattr(engine.step({"a": 5, "b": 1}).key, "ragged", False)


@pytest.mark.parametrize("mode", WITH_DECODE_GRAPHS)
def test_any_lengths_replay_a_full_graph(mode):
    engine = Engine([FULL, SLIDING], mode=mode, speculative_tokens=3)
    check_ragged_steps(engine)
    engine.runner.verify()


@pytest.mark.parametrize("backend", CPU_BACKENDS[1:])
def test_the_kernels_take_them(backend):
    sizes = {"decode_sizes": [16], "ragged_sizes": [8], "mode": "FULL_DECODE_ONLY"}
    check_ragged_steps(Engine([SLIDING], backend=backend, speculative_tokens=3, **sizes))


def test_state_layers_take_them():
    options = {"speculative_tokens": 3, "mode": "FULL_DECODE_ONLY"}
    engine = recurrent.Engine(recurrent.SMALL["mamba2"], **options)
    engine.step({0: 5, 1: 2})
    for work in ({0: 4, 1: 1}, {1: 3, 0: 2}):
        assert engine.step(work).key.ragged
        engine.reject(0, 1)


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "NONE"])
def test_they_go_to_the_decode_backend_which_is_told(mode):
    seen = []

    class Decoder(ReferenceBackend):
        def fill(self, metadata, step):
            seen.append((step.num_tokens, step.ragged_decode, step.shape.decode))

    never = make_plugin("never", Support(GraphSupport.NEVER))
    registry = registry_of(make_plugin("decoder", build=Decoder), never)
    names = {"backend": "decoder", "prefill_backend": "never"}
    engine = Engine([FULL], registry=registry, mode=mode, speculative_tokens=3, **names)
    assert (0, True, False) in seen  # it was warmed up
    seen.clear()
    for work in ({"a": 2, "b": 2}, {"a": 1, "b": 2}, {"a": 4}, {"a": 5}):
        engine.step(work)
    assert seen == [(3, True, False), (4, False, True)]


@pytest.mark.parametrize("options", [{"registry": registry_of(UNIFORM)}, {"ragged_sizes": []}])
def test_without_such_graphs_a_step_counts_a_reason(options):
    engine = Engine([FULL], speculative_tokens=3, decode_sizes=[8], mixed_sizes=[8], **options)
    engine.step({"a": 2, "b": 2})
    assert engine.step({"a": 4, "b": 4}).mode == "FULL"
    assert engine.step({"a": 3, "b": 3}).mode == "PIECEWISE"
    assert engine.runner.stats.reasons == {MISSED: 1}
    assert ("uniform takes only uniform decodes" in str(engine.plan)) == ("registry" in options)


def test_a_veto_and_a_shared_page_are_named():
    runner = Engine([FULL], speculative_tokens=3).runner
    step = runner.prepare(Batch([1, 2], [4, 2], [[7, 2], [7]]))
    assert (step.mode, step.reason) == ("PIECEWISE", "one request reads a page that another writes")
    step = runner.prepare(Batch([1], [2], [[7]], no_full_graph="cascade"))
    assert (step.mode, step.reason) == ("PIECEWISE", "kept out of full graphs: cascade")


def test_their_keys_differ_from_the_mixed_graphs_and_still_have_four_fields():
    plan = plan_for([FULL], mode="FULL", speculative_tokens=3)
    keys = attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 1)).keys
    ragged, mixed = next(key for key in keys if key.ragged), GraphKey("FULL", 16, False, None)
    assert len(set(keys)) == len(keys)
    assert (tuple(ragged), ragged != mixed, mixed != ragged) == (tuple(mixed), True, True)
    assert str(ragged._replace(tokens=3)) == "the FULL ragged decode graph of 3 tokens"


@pytest.mark.parametrize("mode", WITH_DECODE_GRAPHS)
def test_the_graphs_at_most_double_and_cover_every_step(mode):
    for drafts, seqs, tokens in itertools.product([1, 3, 15], [1, 7, 256], [None, 17, 100]):
        limits = {"speculative_tokens": drafts, "max_seqs": seqs, "max_tokens": tokens}
        plan = plan_for([FULL], device="h100", mode=mode, **limits)
        assert len(plan.ragged_sizes) <= len(plan.decode_sizes + plan.mixed_sizes)
        assert plan.ragged_sizes[-1] == min(seqs * (1 + drafts), plan.config.step_tokens)
        assert Plan.from_json(plan.to_json()) == plan
    assert not plan_for([FULL], device="h100", mode=mode).ragged_sizes


def test_a_plan_whose_backend_has_lost_them_is_refused():
    plan = plan_for([FULL], registry_of(make_plugin("uniform")), speculative_tokens=1)
    with pytest.raises(PlanError, match="ragged_sizes"):
        attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 1), registry=registry_of(UNIFORM))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_in_an_engines_own_graphs(backend):
    engine = PaddedEngine(FULL, backend=backend, mode="FULL_DECODE_ONLY", speculative_tokens=2)
    engine.serve_ragged()


def test_a_padded_batch_that_is_no_ragged_decode_is_refused():
    for registry, work, cause in ((None, 4, "exceed 3"), (registry_of(UNIFORM), 1, "ALWAYS")):
        engine = PaddedEngine(FULL, registry, speculative_tokens=2)
        with pytest.raises(StepError, match=cause):
            engine.group.load(replace(engine.schedule({"a": work}, 4), ragged_decode=True))
