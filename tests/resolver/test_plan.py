import dataclasses
import json

import pytest

import attnreg
from attnreg import AttentionSpec, Latent, Plan
from tests.support.toy import FULL, SLIDING, STATE, plan_for

MLA = AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64))


@pytest.fixture
def plan():
    options = {"backend": {"sliding": "triton"}, "prefill_backend": {0: "triton"}}
    layers = [FULL, None, (SLIDING, STATE), MLA, FULL]
    return plan_for(layers, mode="FULL", variants=["lora"], mixed_sizes=[4, 99], **options)


def test_layers_keep_their_places(plan):
    groups = [(group.spec.kind, group.layers) for group in plan.groups]
    assert groups == [("full", (0, 4)), ("sliding", (2,)), ("state", (2,)), ("mla", (3,))]
    assert plan.num_layers == 5


def test_a_plan_is_immutable_and_round_trips(plan):
    assert plan.downgrades
    assert plan.warnings
    assert Plan.from_json(plan.to_json()) in {plan}
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.mode = "NONE"


def test_a_plan_knows_its_memory_before_any_is_allocated(plan):
    cache = attnreg.Cache.allocate(plan, 10)
    storages = {
        t.data_ptr(): t.untyped_storage() for c in cache.kv.values() for t in (c.keys, c.values)
    }
    allocated = sum(storage.nbytes() for storage in storages.values())
    assert allocated == (10 + plan.scratch_pages) * plan.bytes_per_page
    assert cache.state[2][0].nbytes == (4 + plan.scratch_slots) * plan.bytes_per_slot


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: {**record, "schema": 99}, "schema 99"),
        (lambda record: {**record, "groups": [{}]}, "lacks the key 'backend'"),
        (lambda record: {**record, "mixed_sizes": [-1]}, "mixed_sizes"),
        (lambda record: [record], "TypeError"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(plan, damage, message):
    with pytest.raises(attnreg.ConfigError, match=message):
        Plan.from_json(json.dumps(damage(json.loads(plan.to_json()))))
