"""Named recurrences through a runner: drafts, copies of a slot, mixers, and bad calls."""

import random

import pytest
import torch

import attnreg
from attnreg import (
    AttnregWarning,
    Batch,
    Cache,
    ConfigError,
    GraphMode,
    RecordedDriver,
    Runner,
    StateSpec,
    StepError,
    TokenInput,
)
from tests.support.plugins import IF_INTERPRETED
from tests.support.recurrent import SMALL, Engine
from tests.support.toy import plan_for

BACKENDS = ["state", pytest.param("triton_state", marks=IF_INTERPRETED)]
SIZES = {"decode_sizes": [12], "mixed_sizes": [16], "max_seqs": 3}


def random_traffic(engine, steps):
    draw, drafts = random.Random(0), engine.plan.config.speculative_tokens
    for _ in range(steps):
        slots = draw.sample(range(3), draw.randint(1, 3))
        is_decode = draw.random() < 0.5
        work = {slot: drafts + 1 if is_decode else draw.randint(1, drafts + 3) for slot in slots}
        engine.step(work)
        for slot, count in work.items():
            if draw.random() < 0.1:
                del engine.history[slot]
            else:
                engine.reject(slot, draw.randint(0, min(drafts, count - 1)))


@pytest.mark.parametrize("mode", ["NONE", "FULL_AND_PIECEWISE", "FULL"])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("name", SMALL)
def test_random_traffic_with_rejected_drafts(name, drafts, mode):
    engine = Engine(SMALL[name], mode=mode, speculative_tokens=drafts, strict=True, **SIZES)
    random_traffic(engine, 12)
    assert engine.runner.stats.steps[GraphMode(mode).mixed_mode]
    engine.runner.verify()


@IF_INTERPRETED
@pytest.mark.parametrize("name", ["mamba2", "gated_delta"])
def test_one_backend_takes_over_the_drafts_that_another_holds(name):
    backends = {"backend": "triton_state", "prefill_backend": "state"}
    random_traffic(Engine(SMALL[name], speculative_tokens=2, **backends, **SIZES), 8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_of_several_steps_are_taken_back_together(backend):
    engine = Engine(SMALL["mamba2"], backend=backend, speculative_tokens=3)
    for count in (6, 1, 1, 1):  # as a draft model runs
        engine.step({0: count})
    engine.reject(0, 3)
    engine.step({0: 2})


@pytest.mark.parametrize(("drafts", "cause"), [(0, "cannot take back"), (2, "at most spec")])
def test_taking_back_more_than_is_held_is_refused(drafts, cause):
    engine = Engine(SMALL["mamba2"], speculative_tokens=drafts)
    engine.step({0: 8})
    with pytest.raises(StepError, match=f"has taken in 8 tokens. It .*{cause}"):
        engine.runner.run(Batch([1], [7 - drafts], state_slots=[0]), x=engine.layer.draw(1))
    engine.step({0: 1})


@pytest.mark.parametrize("form", [list, torch.tensor])
@pytest.mark.parametrize("drafts", [0, 2])
def test_requests_go_on_from_copies_of_a_slot(form, drafts):
    engine = Engine(SMALL["gated_delta"], mode="FULL", speculative_tokens=drafts, **SIZES)
    engine.step({0: 5, 1: 9})  # the copy ends inside what its target had taken in
    engine.runner.copy_state(form([0, 0]), form([1, 2]))
    engine.history[1] = engine.history[2] = engine.history[0]
    engine.reject(2, drafts)
    engine.step({0: 2})
    engine.step({1: 3, 2: 1})


def test_a_graph_can_hold_the_copy_and_pad_it():
    engine, driver = Engine(SMALL["mamba2"], **SIZES), RecordedDriver()
    sources, targets = torch.full((2, 3), -1, dtype=torch.int32)
    driver.begin()
    engine.runner.copy_state(sources, targets)
    graph = driver.end()
    engine.step({0: 5, 1: 9, 2: 2})
    sources.copy_(torch.tensor([0, -1, 99]))
    targets.copy_(torch.tensor([1, 2, 0]))
    graph.replay()
    engine.history[1] = engine.history[0]
    engine.step({0: 1, 1: 1, 2: 1})


@pytest.mark.parametrize(
    ("sources", "targets", "cause"),
    [
        ([0], [3], r"targets\[0\] is 3, outside 0 to 2"),
        ([-1], [1], r"sources\[0\] is -1"),
        ([0, 1], [2], "targets has 1 entries"),
        ([0, 1], [2, 2], "must differ"),
        ([0, 1], [1, 2], "must differ"),
        (torch.tensor([0.0]), torch.tensor([1]), "sources must be int32 or int64"),
        (torch.tensor([0]), torch.tensor([1, 2]), r"targets must be .* of shape \(1,\)"),
    ],
)
def test_a_bad_copy_changes_nothing(sources, targets, cause):
    engine = Engine(SMALL["mamba1"], **SIZES)
    engine.step({0: 2, 1: 3, 2: 4})
    with pytest.raises(StepError, match=cause):
        engine.runner.copy_state(sources, targets)
    engine.step({0: 1, 1: 1, 2: 1})


def start(recurrence, forward, width, mixers=None, cache=None, **options):
    plan = plan_for([StateSpec.of(recurrence)], **options)
    inputs = {"x": TokenInput(torch.float32, (width,))}
    return Runner(plan, forward, cache or Cache.allocate(plan, 1), inputs=inputs, mixers=mixers)


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_model_may_bring_its_own_mixer_for_a_named_layer(drafts):
    def total(rows, state):
        (window,) = state
        sums = window[:, None, :, 0] + rows.cumsum(1)
        window[..., 0] = sums[:, -1]
        return sums

    def forward(positions, x):
        return attnreg.recurrent(x, layer=0)

    options = {"mode": "FULL", "speculative_tokens": drafts}
    with pytest.warns(AttnregWarning, match="names causal_conv, and mixers were given.*slow"):
        runner = start(SMALL["causal_conv"], forward, 10, {0: total}, **options)
    assert runner.plan.mode == ("PIECEWISE" if drafts else "FULL_AND_PIECEWISE")
    runner.run(Batch([3], [0], state_slots=[1]), x=torch.ones(3, 10))
    assert runner.run(Batch([1], [3], state_slots=[1]), x=torch.ones(1, 10)).tolist() == [[4] * 10]


WEIGHT, A = torch.ones(10, 4), -torch.ones(10, 4)


def conv(x, weight=WEIGHT):
    return attnreg.causal_conv(x, weight, layer=0)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (conv, "did not run 1 of the plan's layers .* mamba1 layer 0"),
        (lambda x: conv(conv(x)), "causal_conv layer 0 ran twice"),
        (lambda x: conv(x, WEIGHT[:, :3]), r"weight must be .* of shape \(10, 4\)"),
        (lambda x: conv(x, None), "weight must be a tensor"),
        (lambda x: conv(x.half()), "x must be torch.float32"),
        (lambda x: attnreg.mamba1(conv(x), x, A, x, x, layer=0), r"B must be .* \(1, 4\)"),
        (lambda x: attnreg.mamba2(x, x, A, x, x, layer=0), "no mamba2 layer 0"),
        (lambda x: attnreg.mamba2(x, x, A, x, x, layer=0, dt_limit=(1, 0)), "dt_limit must be"),
        (lambda x: attnreg.recurrent(x, layer=0), "no state layer 0"),
    ],
)
def test_a_call_that_does_not_fit_its_spec_is_named(model, cause):
    with pytest.raises(StepError, match=cause):
        start(SMALL["mamba1"], lambda positions, x: model(x), 10)


def test_a_state_whose_slots_are_not_contiguous_is_refused():
    cache = Cache(state={0: [torch.zeros(8, 3, 10).mT]})
    with pytest.raises(ConfigError, match="each slot must be contiguous"):
        start(SMALL["causal_conv"], lambda positions, x: x, 10, cache=cache)


def test_autocast_does_not_reach_the_scan():
    with torch.autocast("cpu", torch.bfloat16):
        engine = Engine(SMALL["mamba2"])
        engine.step({0: 9})


def test_a_compiled_model_keeps_its_recurrences_out_of_the_pieces():
    runner = {"compiler": lambda module, inputs: module.forward}
    options = {"mode": "FULL_AND_PIECEWISE", "compile": True, "speculative_tokens": 3, **SIZES}
    engine = Engine(SMALL["channel_decay"], runner=runner, **options)
    random_traffic(engine, 6)
    assert engine.runner.stats.compiled_steps == 6
