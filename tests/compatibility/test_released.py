"""What was made with release 0.1.0 still runs. `contract_1` is its tutorial's plugin, as it was."""

from pathlib import Path

import pytest

import attnreg
from attnreg import Need, Plan, kit
from attnreg._runner.plan_check import runnable_plan
from tests.compatibility import contract_1
from tests.support.distributions import hide_the_tutorial_s_plugin
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine

PLANS = Path(__file__).with_name("plans")


@pytest.fixture
def registry(monkeypatch, tmp_path):
    hide_the_tutorial_s_plugin(monkeypatch, tmp_path)
    registry = attnreg.Registry.discover()
    registry.register(contract_1)
    return registry


def test_its_tutorial_s_plugin_passes_the_kit(registry):
    cases = ["decode", "speculative", "sliding", "groups", "resident_table"]
    report = kit.check("example", registry=registry, device="cpu", only=cases)
    assert [(each.case, each.status) for each in report.results] == [(c, "passed") for c in cases]


@pytest.mark.parametrize("table", ["lists", "tensor", "rows"])
def test_a_plan_that_it_saved_runs(registry, table):
    plan = Plan.from_json((PLANS / "schema-1-cpu.json").read_bytes())
    assert list(plan.workspaces) == ["example", "state", "reference"]
    engine = Engine([FULL, STATE, SLIDING], mode="NONE")
    engine.runner = attnreg.Runner(
        plan,
        engine.model,
        engine.cache,
        inputs={"x": attnreg.TokenInput(engine.dtype, (WIDTH,))},
        mixers=engine.model.mixers,
        registry=registry,
    )
    steps = [engine.step(work, table=table) for work in ({"a": 11, "b": 2}, {"b": 1, "a": 1})]
    assert [step.mode for step in steps] == ["PIECEWISE", "FULL"]


def test_a_plan_that_it_saved_for_a_gpu_is_accepted_with_today_s_reports(registry):
    saved = Plan.from_json((PLANS / "schema-1.json").read_bytes())
    plan = runnable_plan(saved, registry, attnreg.RecordedDriver())
    then, now = (each.groups[1].served_by.decode.support for each in (saved, plan))
    assert (Need.PAGE_LIST in then.needs, Need.PAGE_LIST in now.needs) == (True, False)
