"""Choosing by measurement. The times here are made up."""

import json
import warnings
from dataclasses import replace

import pytest

import attnreg
from attnreg import Config, ConfigError, Device, GraphSupport, Measurements, Plan, Support
from attnreg._resolver.measurements import Timing, Untimed
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING

CONFIG = Config(device="h100")
ALWAYS = Support(GraphSupport.ALWAYS)
SUPPORTS = {
    "favourite": replace(ALWAYS, priority=9),
    "other": ALWAYS,
    "eager": Support(GraphSupport.NEVER, "it loops on the host"),
    "fallback": replace(ALWAYS, last_resort=True),
}
REGISTRY = registry_of(*(make_plugin(name, support) for name, support in SUPPORTS.items()))


def times(untimed=(), **by_backend):
    """Each backend's time in a decode and in a prefill."""
    results = tuple(
        Timing(group=0, backend=name, case=case, decode=case == "decode", us=us)
        for name, both in by_backend.items()
        for case, us in zip(("decode", "prefill"), both, strict=True)
    )
    return Measurements(config=CONFIG, specs=(FULL,), results=results, untimed=untimed)


def plan_by(measured, layers=(FULL,), **options):
    config = replace(CONFIG, **options)
    with warnings.catch_warnings(action="ignore"):
        return attnreg.resolve(layers, config, registry=REGISTRY, measurements=measured)


def chosen(measured, **options):
    return [offer.backend for offer in plan_by(measured, **options).groups[0].choice.offers]


def test_the_fastest_wins_and_the_plan_says_so():
    plan = plan_by(times(favourite=(15, 120), other=(10, 100)))
    assert "backend  other, chosen by measurement" in str(plan)
    assert "not favourite: took 1.50 times the fastest's time in decodes, and 1.20 in" in str(plan)
    assert "not eager: would allow only PIECEWISE" in str(plan)
    assert Plan.from_json(plan.to_json()) == plan
    assert json.loads(plan.to_json())["groups"][0]["measured"] is True
    assert not plan_by(None).groups[0].measured


def test_two_backends_share_a_group_only_for_more_than_noise():
    assert chosen(times(favourite=(20, 100), other=(10, 110))) == ["other", "favourite"]
    assert chosen(times(favourite=(20, 100), other=(10, 102))) == ["other"]


def test_speed_never_costs_the_mode():
    measured = times(favourite=(10, 100), eager=(1, 1))
    assert chosen(measured, mode="FULL") == ["favourite"]
    assert chosen(measured) == ["favourite", "eager"]  # prefills run between graphs anyway
    assert chosen(measured, mode="PIECEWISE") == ["eager"]


def test_a_last_resort_that_was_the_fastest_is_chosen_without_a_warning():
    plan = plan_by(times(favourite=(10, 100), fallback=(5, 50)))
    assert (plan.groups[0].backend, plan.warnings) == ("fallback", ())


def test_a_backend_that_failed_is_passed_over():
    failure = Untimed(group=0, backend="favourite", reason="mixed: it is wrong", failed=True)
    plan = plan_by(times([failure]))
    assert plan.groups[0].backend == "other"
    assert "not favourite: when measured, favourite failed on mixed: it is wrong" in str(plan)


def test_a_backend_that_was_not_measured_loses():
    assert "not favourite: was not measured" in str(plan_by(times(other=(10, 100))))


def test_a_name_outranks_a_measurement():
    measured = times(favourite=(20, 100), other=(10, 200))
    assert chosen(measured, backend="favourite") == ["favourite"]
    assert chosen(measured, prefill_backend="other") == ["other"]


def test_a_group_that_was_not_measured_is_named():
    plan = plan_by(times(other=(10, 100)), [FULL, SLIDING])
    assert [group.backend for group in plan.groups] == ["other", "favourite"]
    assert plan.warnings == (
        "group 1 (sliding) is not in the measurements, so its backend was chosen by priority",
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "a100"}, "from h100, not from a100"),
        ({"device": replace(Device.named("h200"), detected=True)}, "not from h200"),
        ({"kv_dtype": "fp8"}, "kv_dtype bfloat16, not float8"),
        ({"speculative_tokens": 2}, "speculative_tokens 0, not 2"),
        ({"tp": 2}, "other layers, or of another tp"),
    ],
)
def test_measurements_of_something_else_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_by(times(other=(10, 100)), **options)


@pytest.mark.parametrize(
    "change",
    [{"us": 0}, {"us": "fast"}, {"us": float("nan")}, {"group": 1}, {"decode": 1}],
    ids=str,
)
def test_a_bad_file_is_refused(change):
    record = json.loads(times(other=(10, 100)).to_json())
    record["results"][0] |= change
    with pytest.raises(ConfigError, match=f"cannot read the measurements.*{next(iter(change))}"):
        Measurements.from_json(json.dumps(record))
