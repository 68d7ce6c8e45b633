"""A drafter's passes replay as one graph, and each one's output feeds the next."""

from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import Batch, ConfigError, GraphSupport, Loop, Need, StepError, Support, TokenInput
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin, registry_of
from tests.support.speculation import check_loop, drafter, prefill
from tests.support.toy import FULL, SLIDING, WIDTH, Engine

LOOP = Loop(passes=3, feeds=["x"])


def check_loops(engine):
    """Returns how many steps the three loops took."""
    prefill(engine, {"a": 7, "b": 2, "c": 4})
    engine.runner.stats.reset_steps()
    check_loop(engine, "abc", 3)
    check_loop(engine, "c", 3, rejected=2, table="lists")
    check_loop(engine, "ba", 3, rejected=5, table="tensor")
    assert engine.runner.stats.tokens == 18
    return sum(engine.runner.stats.steps.values())


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_loop_is_one_replay(derivation, drafts):
    options = {"mode": "FULL_DECODE_ONLY", "decode_sizes": [4], "speculative_tokens": drafts}
    engine = drafter([FULL, SLIDING], LOOP, **options)
    calls = engine.model.calls
    assert check_loops(engine) == engine.runner.stats.steps["FULL"] == 3
    assert (engine.model.calls, engine.runner.stats.reasons) == (calls + 1, {})  # the prefill's


def test_a_compiled_loop():
    runner = {"compiler": lambda module, inputs: module}
    engine = drafter([FULL], LOOP, runner, compile=True, strict=True, mode="FULL_DECODE_ONLY")
    assert check_loops(engine) == engine.runner.stats.compiled_steps == 3


class Planner(ReferenceBackend):
    def fill(self, metadata, step):
        assert step.host.seq_lens.tolist() == step.device.seq_lens.tolist()


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL_AND_PIECEWISE"])
def test_without_such_a_graph_the_passes_are_steps_and_a_reason_is_counted(mode):
    support = Support(GraphSupport.ALWAYS, needs=[Need.HOST_LENGTHS])
    registry = registry_of(make_plugin("planner", support, build=Planner, contract=2))
    engine = drafter([FULL, SLIDING], LOOP, mode=mode, registry=registry)
    assert check_loops(engine) == 9
    reasons = engine.runner.stats.reasons
    assert [count for why, count in reasons.items() if "pass by pass" in why] == [3]


@pytest.mark.parametrize("mode", ["NONE", "FULL_DECODE_ONLY"])
def test_it_reads_nothing_back_and_takes_an_empty_batch(mode):
    runner = drafter([FULL], LOOP, mode=mode).runner
    batch = Batch([1], [6], torch.tensor([[0, 1, 2]]), rejected=torch.tensor([1]))
    with forbid_host_reads(torch.device("cpu")):
        runner.run_loop(batch, x=torch.ones(1, WIDTH))
    assert runner.run_loop(Batch([], []), x=torch.ones(0, WIDTH))["x"].shape == (0, 3, WIDTH)


def check_a_later_pass_is_checked(engine):
    prefill(engine, {"a": 3})
    table = torch.tensor([[*engine.pages["a"], 999]], device=engine.device)
    x, before = torch.ones(1, WIDTH, device=engine.device), engine.snapshot()
    with pytest.raises(StepError, match=r"step 2 .* column 1 .* out of range"):
        (engine.runner.run_loop(Batch([1], [3], table), x=x), engine.runner.synchronize())
    changed = (engine.snapshot()[0] != before[0]).flatten(2).any(2).nonzero()
    assert changed.tolist() == [[*engine.pages["a"], 3]]


def test_a_bad_page_in_a_later_pass_is_contained_and_reported(derivation):
    check_a_later_pass_is_checked(drafter([FULL], LOOP, mode="FULL_DECODE_ONLY", decode_sizes=[4]))


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (Batch([2], [1], [[0, 1]]), "query_lens must all be 1"),
        (Batch([1], [2], [[0]]), "has 1 pages; the request needs 2"),
        (Batch([1], [62], [list(range(17))]), "after 3 passes, request 0 would have 65 tokens"),
    ],
)
def test_a_batch_that_cannot_hold_the_loop_is_refused(batch, cause):
    with pytest.raises(StepError, match=cause):
        drafter([FULL], LOOP, mode="NONE").runner.run_loop(batch, x=torch.ones(1, WIDTH))


@pytest.mark.parametrize(
    ("feeds", "result", "cause"),
    [
        (["y"], lambda out, x: {"y": out}, r"feeds \['y'\]; the inputs are"),
        (["x"], lambda out, x: out, "must return a dict"),
        (["x"], lambda out, x: {"x": out[:, :3]}, r"the result's are torch.float32 of \(3,\)"),
        ([], lambda out, x: x.copy_(out), r"writes to one of \['x'\]"),
    ],
)
def test_a_model_that_does_not_fit_its_loop_is_refused(feeds, result, cause):
    def wrap(model):
        return lambda positions, x: result(model(positions, x), x)

    with pytest.raises(ConfigError, match=cause):
        Engine([FULL], wrap=wrap, runner={"loop": Loop(2, feeds)}, mode="NONE")


def test_padding_rows_keep_their_padding_and_results_may_be_by_request():
    def wrap(model):
        def forward(positions, x):
            out = model(positions, x) + 3
            lowest = attnreg.last_tokens(out)[:, 0] * 0 + x.min()
            return {"x": out, "lowest": attnreg.per_request(lowest)}

        return forward

    runner = {"loop": LOOP, "inputs": {"x": TokenInput(torch.float32, (WIDTH,), padding=-7)}}
    engine = Engine([FULL], wrap=wrap, runner=runner, decode_sizes=[4])
    out = engine.runner.run_loop(Batch([1], [1], [[0]]), x=torch.ones(1, WIDTH))
    assert out["lowest"].tolist() == [[-7] * 3]


@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL_DECODE_ONLY"])
def test_an_input_that_is_not_fed_may_be_the_runners_last_result(mode):
    def wrap(model):
        return lambda positions, x, bias: {"x": model(positions, x + bias)}

    inputs = dict.fromkeys(["x", "bias"], TokenInput(torch.float32, (WIDTH,)))
    options = {"mode": mode, "max_seqs": 1, "max_tokens": 1}
    runner = Engine([FULL], wrap=wrap, runner={"loop": LOOP, "inputs": inputs}, **options).runner
    batch, x = Batch([1], [1], [[0]]), torch.ones(1, WIDTH)
    last = runner.run(Batch([1], [0], [[0]]), x=x, bias=x)["x"]
    kept = last.clone()
    out = runner.run_loop(batch, x=x, bias=last)["x"].clone()
    assert torch.equal(out, runner.run_loop(batch, x=x, bias=kept)["x"])


def test_rejected_may_be_the_last_loops_result():
    def wrap(model):
        return lambda positions, x: {"x": model(positions, x), "at": positions}

    options = {"mode": "FULL_DECODE_ONLY", "max_seqs": 1}
    runner = Engine([FULL], wrap=wrap, runner={"loop": LOOP}, **options).runner
    table, x = [[0, 1, 2]], torch.ones(1, WIDTH)
    one = runner.run_loop(Batch([1], [1], table), x=x)["at"][:, 0]
    out = runner.run_loop(Batch([1], [4], table, rejected=one), x=x)
    assert out["at"].tolist() == [[3, 4, 5]]


def test_a_later_pass_may_not_end_inside_a_span():
    runner, x = drafter([replace(FULL, spans=True)], LOOP, mode="NONE").runner, torch.ones(1, WIDTH)
    runner.run_loop(Batch([1], [3], [[0, 1]], spans=[[(0, 4), (6, 9)]]), x=x)
    with pytest.raises(StepError, match=r"ends this step at 6 tokens, inside its span \(5, 7\)"):
        runner.run_loop(Batch([1], [3], [[0, 1]], spans=[[(5, 7)]]), x=x)
