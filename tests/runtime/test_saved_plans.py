"""A saved plan runs for as long as its backends can serve it, with what they need today."""

import json

import pytest
import torch

import attnreg
from attnreg import GraphSupport, Need, Plan, PlanError, Refusal, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, WIDTH, Engine, Toy, plan_for

THEN = Support(GraphSupport.UNIFORM_BATCH, workspace_bytes=8, padding="EMPTY")


def start(now, build=ReferenceBackend):
    saved = plan_for([FULL], registry_of(make_plugin("kernel", THEN))).to_json()
    plan, registry = Plan.from_json(saved), registry_of(make_plugin("kernel", now, build=build))
    engine = Engine([FULL])
    inputs = {"x": attnreg.TokenInput(engine.dtype, (WIDTH,))}
    engine.runner = attnreg.Runner(
        plan, engine.model, engine.cache, inputs=inputs, registry=registry
    )
    return engine


def test_it_runs_with_a_higher_level_and_another_workspace_padding_and_page_size():
    contexts = []

    def build(context):
        contexts.append(context)
        return ReferenceBackend(context)

    now = Support(GraphSupport.ALWAYS, workspace_bytes=64, padding="QUERY", page_sizes=(2,))
    engine = start(now, build)
    assert [engine.step(work).mode for work in ({"a": 7}, {"a": 1})] == ["PIECEWISE", "FULL"]
    assert [(len(each.workspace), each.page_size) for each in contexts] == [(64, 2)]
    assert engine.runner.plan.workspace_bytes == 8


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (Refusal("head size 16 was dropped"), "can no longer serve group 0 .*was dropped"),
        (Support(GraphSupport.NEVER), "does not fit its backends: group 0 .* NEVER from kernel"),
        (Support(GraphSupport.ALWAYS, page_sizes=(3,)), "cannot take pages of 4"),
        (Support(GraphSupport.ALWAYS, prefill_with="other"), "only decodes"),
    ],
)
def test_it_is_refused_once_its_backend_cannot_serve_it(now, message):
    with pytest.raises(PlanError, match=message):
        start(now)


def test_fields_that_were_added_since_take_their_defaults():
    record = json.loads(plan_for([FULL]).to_json())
    (group,) = record["groups"]
    del record["metadata_bytes"], group["temperature_len"], record["config"]["variants"]
    del group["reports"]["reference"]["needs"], group["reports"]["reference"]["metadata_bytes"]
    (read,) = Plan.from_json(json.dumps(record)).groups
    assert (read.spec, read.served_by.decode.support.needs) == (FULL, tuple(Need))


def places_in(record):
    """Every container in a JSON record, with each of its keys."""
    if isinstance(record, dict | list):
        for key in list(record) if isinstance(record, dict) else range(len(record)):
            yield record, key
            yield from places_in(record[key])


@pytest.mark.parametrize("new", [None, "x", 1.5, []], ids=repr)
def test_with_a_field_of_another_type_it_is_refused_or_it_prints_saves_and_starts(new):
    registry, model = attnreg.Registry.discover(), Toy([FULL])
    inputs = {"x": attnreg.TokenInput(torch.float32, (WIDTH,))}
    record, crashes = json.loads(plan_for([FULL], mode="NONE").to_json()), []
    for holder, key in places_in(record):
        old, holder[key] = holder[key], new
        try:
            plan = Plan.from_json(json.dumps(record))
            str(plan), plan.to_json()
            cache = attnreg.Cache.allocate(plan, 4)
            attnreg.Runner(plan, model, cache, inputs=inputs, registry=registry).close()
        except attnreg.AttnregError:
            pass
        except Exception as error:
            crashes.append(f"{key}: {error!r}")
        holder[key] = old
    assert not crashes
