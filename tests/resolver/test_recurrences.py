"""Plans for state layers that name their recurrence."""

import json
from dataclasses import replace

import pytest

from attnreg import (
    CausalConv,
    ConfigError,
    GatedDelta,
    Mamba1,
    Mamba2,
    Plan,
    StateSpec,
    StateTensor,
    Support,
)
from tests.support.plugins import make_plugin, registry_of
from tests.support.recurrent import PUBLISHED
from tests.support.toy import STATE, plan_for

NANO = PUBLISHED["nemotron-nano"]
H100 = {"device": "h100", "dtype": "bfloat16"}


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("recurrence", PUBLISHED.values(), ids=PUBLISHED)
def test_published_shapes_keep_full_graphs_and_are_saved_whole(recurrence, drafts):
    plan = plan_for([StateSpec.of(recurrence)], mode="FULL", speculative_tokens=drafts, **H100)
    assert (plan.mode, plan.groups[0].backend, plan.warnings) == ("FULL", "triton_state", ())
    assert Plan.from_json(plan.to_json()) == plan


def test_the_plan_states_the_memory_for_drafts():
    plain, plan = (plan_for([StateSpec.of(NANO)], speculative_tokens=k, **H100) for k in (0, 3))
    assert plain.bytes_per_slot == 12_288 * 4 * 2 + 128 * 80 * 128 * 4
    extra = 3 * (12_288 * 2 + (10_240 + 128 + 1024) * 4) + 2 * 8
    assert (plain.draft_bytes_per_slot, plan.draft_bytes_per_slot) == (0, extra)
    assert plan.bytes_per_slot == plain.bytes_per_slot + extra
    assert "206 KiB of it to take back drafts" in str(plan)


@pytest.mark.parametrize(
    ("whole", "tp", "changes"),
    [
        (NANO, 4, {"num_heads": 32, "groups": 2}),
        (NANO, 16, {"num_heads": 8, "groups": 1}),
        (PUBLISHED["qwen3-next"], 32, {"num_heads": 1, "num_key_heads": 1}),
        (PUBLISHED["jamba"], 2, {"channels": 4096}),
        (PUBLISHED["lfm2"], 8, {"channels": 256}),
    ],
)
def test_each_recurrence_divides_between_ranks(whole, tp, changes):
    spec = StateSpec.of(whole)
    assert plan_for([spec], tp=tp).groups[0].spec == StateSpec.of(replace(whole, **changes))
    assert spec.shard(tp).tensors == spec.unnamed().shard(tp).tensors


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: replace(NANO, groups=3), "multiple of groups"),
        (lambda: replace(NANO, state_dtype="fp8"), "state_dtype"),
        (lambda: replace(NANO, num_heads=24, groups=6).shard(4), "neither divide nor repeat"),
        (lambda: Mamba2(num_heads=2, head_dim=64, state_size=8).shard(4), "does not divide"),
        (lambda: Mamba1(channels=8, state_size=0), "state_size must be a whole number"),
        (lambda: CausalConv(channels=8, conv_width=2.5), "conv_width must be a whole number"),
        (lambda: GatedDelta(num_heads=3, num_key_heads=2, key_dim=8, value_dim=8), "multiple of"),
        (lambda: StateSpec.of("mamba2"), "recurrence must be"),
        (lambda: StateSpec([StateTensor((4,))], recurrence=NANO), "use StateSpec.of"),
        (lambda: replace(STATE, drafts=2), "names its recurrence"),
    ],
)
def test_a_bad_recurrence_is_named(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_a_saved_plan_with_an_unknown_recurrence_or_other_drafts_is_refused():
    text = plan_for([StateSpec.of(NANO)], speculative_tokens=1, mode="NONE").to_json()
    with pytest.raises(ConfigError, match="unknown recurrence 'mamba3'"):
        Plan.from_json(text.replace('"mamba2"', '"mamba3"'))
    record = json.loads(text)
    record["config"]["speculative_tokens"] = 0
    with pytest.raises(ConfigError, match="holds 1 drafts"):
        Plan.from_json(json.dumps(record))


def older_plugin(priority):
    def report(config, spec):
        assert (spec.recurrence, spec.features) == (None, ())
        return Support("UNIFORM_BATCH", "made for a test", priority=priority)

    return registry_of(make_plugin("older", report, kinds=["state"]))


@pytest.mark.parametrize(("priority", "options"), [(50, {}), (0, {"backend": "older"})])
def test_a_backend_that_knows_no_recurrence_is_given_a_mixer(priority, options):
    plan = plan_for([StateSpec.of(NANO)], older_plugin(priority), **options)
    assert (plan.groups[0].backend, plan.groups[0].spec) == ("older", StateSpec.of(NANO).unnamed())
    assert "older is given the model's own mixer" in plan.warnings[0]


def test_speculation_passes_such_a_backend_over():
    (group,) = plan_for([StateSpec.of(NANO)], older_plugin(50), speculative_tokens=2).groups
    assert (group.backend, group.spec.drafts) == ("state", 2)
    assert "keeps rejected drafts" in group.rejected[0].reasons[0]


def test_plain_torch_on_a_gpu_and_an_opaque_mixer_are_said_to_be_slow():
    wide = plan_for([StateSpec.of(replace(NANO, state_size=512))], **H100)
    assert wide.warnings[0].startswith("group 0 (state) will be slow: state")
    assert "slow: it names no recurrence" in plan_for([STATE], **H100).warnings[0]
    assert "slow: it names no recurrence" in str(plan_for([STATE]))
