import pickle
from dataclasses import replace

import pytest

import attnreg
from attnreg import AttentionSpec, Device, GraphSupport, NoBackendError, Refusal, Support
from attnreg._specs.entry_points import LoadFailure
from tests.support.distributions import hide_the_tutorial_s_plugin
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, plan_for

NEVER, SINGLE, UNIFORM, ALWAYS = GraphSupport


def backend(name, level=ALWAYS, priority=0, **support):
    return make_plugin(name, Support(level, f"{name}'s reason", priority, **support))


def names(plan):
    return [group.backend for group in plan.groups]


def test_keeping_the_mode_beats_priority():
    registry = registry_of(backend("fast", SINGLE, 9), backend("slow", UNIFORM, 1))
    assert names(plan_for([FULL], registry)) == ["fast"]
    plan = plan_for([FULL], registry, speculative_tokens=3)
    assert (names(plan), plan.mode) == (["slow"], "FULL_AND_PIECEWISE")
    assert "would allow only PIECEWISE: fast's reason" in str(plan)


def test_no_group_gives_up_speed_for_a_mode_that_another_has_lost():
    registry = registry_of(backend("fast", SINGLE, 9), backend("slow", ALWAYS, 1))
    assert names(plan_for([FULL], registry, mode="FULL")) == ["slow"]
    assert names(plan_for([FULL, STATE], registry, mode="FULL")) == ["fast", "state"]


def test_a_downgrade_names_group_backend_reason_and_remedy():
    config = attnreg.Config(device="cpu", speculative_tokens=2)
    with pytest.warns(attnreg.AttnregWarning, match="downgraded to PIECEWISE: group 1"):
        (downgrade,) = attnreg.resolve([FULL, STATE], config).downgrades
    assert (downgrade.group, downgrade.backend) == (1, "state")
    assert "rejected draft" in downgrade.reason
    assert "speculative_tokens to 0" in downgrade.remedy
    assert "none that can serve it here does" in downgrade.remedy


def test_each_group_is_judged_on_its_own_heads():
    def report(config, spec):
        return Support(UNIFORM if spec.num_heads % 4 == 0 else SINGLE, f"{spec.num_heads} heads")

    target = AttentionSpec(num_heads=22, num_kv_heads=2, head_dim=64)
    drafter = AttentionSpec(num_heads=12, num_kv_heads=3, head_dim=64)
    registry = registry_of(make_plugin("picky", report))
    plan = plan_for([target, drafter], registry, speculative_tokens=7)
    assert [group.served_by.level for group in plan.groups] == [SINGLE, UNIFORM]
    assert [downgrade.group for downgrade in plan.downgrades] == [0]


def test_piecewise_with_nothing_to_split_on_is_none_with_a_reason():
    plan = plan_for([None, None], mode="PIECEWISE")
    assert (plan.mode, plan.mixed_sizes) == ("NONE", ())
    assert "no attention or state layer" in plan.downgrades[0].reason


def test_uncapturable_code_costs_only_full_graphs():
    plan = plan_for([FULL], uncapturable=["model.router"])
    assert plan.mode == "PIECEWISE"
    assert "model.router" in plan.downgrades[0].reason


@pytest.mark.parametrize("mode", attnreg.GraphMode)
def test_a_last_resort_loses_whatever_the_mode(mode):
    slow = backend("slow", ALWAYS, 99, last_resort=True)
    assert names(plan_for([FULL], registry_of(slow, backend("b", NEVER)), mode=mode)) == ["b"]
    assert "last resort" in plan_for([FULL], registry_of(slow), mode=mode).warnings[0]


def test_the_page_size_is_chosen_with_the_backends():
    def by_kind(config, spec):
        return Support(ALWAYS, page_sizes=(64, 32) if spec.window else (16, 128))

    registry = registry_of(make_plugin("paged", by_kind))
    assert plan_for([SLIDING], registry, page_size=None).page_size == 64
    plan = plan_for([FULL, SLIDING], registry, page_size=None)
    assert [plan.kernel_page(group.served_by.decode) for group in plan.groups] == [16, 64]


def test_an_engine_page_is_split_or_refused():
    registry = registry_of(backend("paged", page_sizes=(16, 32, 64)))
    plan = plan_for([FULL], registry, page_size=544)
    assert plan.kernel_page(plan.groups[0].served_by.decode) == 32
    with pytest.raises(NoBackendError, match=r"page sizes \(16, 32, 64\) divides 24"):
        plan_for([FULL], registry, page_size=24)


def test_backends_can_be_named_by_kind_by_index_and_for_prefill():
    registry = registry_of(backend("a", priority=9), backend("b"), backend("c", NEVER))
    layers = [FULL, SLIDING, STATE]
    assert names(plan_for(layers, registry, backend="B")) == ["b", "b", "state"]
    assert names(plan_for(layers, registry, backend={"sliding": "b"})) == ["a", "b", "state"]
    assert names(plan_for(layers, registry, backend={0: "c", "*": "b"})) == ["c", "b", "state"]
    pair = plan_for([FULL], registry, prefill_backend="c", mode="FULL")
    assert (pair.mode, pair.downgrades[0].backend) == ("FULL_AND_PIECEWISE", "c")


@pytest.mark.parametrize("named", [{"mla": "reference"}, {7: "reference"}, "state"])
def test_a_name_that_applies_to_no_layer_is_refused(named):
    with pytest.raises(attnreg.ConfigError, match="applies to no layer"):
        plan_for([FULL], backend=named)


@pytest.mark.parametrize("option", ["backend", "prefill_backend"])
@pytest.mark.parametrize(
    ("layers", "rest"), [([FULL], "a"), ([FULL, STATE], "a"), ([FULL], "state")]
)
def test_the_name_for_the_rest_may_be_left_with_no_layer(option, layers, rest):
    registry = registry_of(backend("a", priority=9), backend("b"))
    plan = plan_for(layers, registry, **{option: {"full": "b", "*": rest}})
    assert plan.groups[0].served_by.prefill.backend == "b"
    with pytest.raises(attnreg.PluginError, match="unknown backend 'typo'"):
        plan_for(layers, registry, **{option: {"full": "b", "*": "typo"}})


def test_a_refusal_gives_every_reason_and_every_group():
    registry = registry_of(make_plugin("plain", Refusal("too wide", "too old")))
    with pytest.raises(NoBackendError) as caught:
        plan_for([STATE, replace(FULL, sinks=True)], registry, kv_dtype="fp8")
    served, unserved = pickle.loads(pickle.dumps(caught.value)).groups
    assert served.backend == "state"
    expected = ("does not support sinks", "does not support fp8_kv", "too wide", "too old")
    assert unserved.rejected[0].reasons == expected
    assert "; ".join(expected) in str(caught.value)


def test_a_refusal_has_a_short_form_and_names_the_plugins_that_failed():
    plugins = make_plugin("a", Refusal("too wide", "too old")), make_plugin("b", Refusal("too old"))
    registry = attnreg.Registry(plugins)
    registry.failures.append(LoadFailure("c", "c.plugin", "no licence"))
    with pytest.raises(NoBackendError) as caught:
        plan_for([FULL], registry, device="h100")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.summary == "no backend can serve this model on h100:\n  group 0 (full): too old"
    assert error.faults == ("plugin c failed to load: no licence",)
    assert str(error).endswith(error.faults[0])


def test_only_candidates_on_a_detected_device_are_asked_whether_they_can_run():
    asked = []
    missing = make_plugin("missing", Support(ALWAYS, priority=9), unavailable="pip install it")
    refuser = make_plugin("refuser", Refusal("no"), unavailable=lambda: asked.append(1))
    registry = registry_of(missing, refuser, backend("here"))
    assert names(plan_for([FULL], registry)) == ["missing"]
    plan = plan_for([FULL], registry, device=Device.detect("cpu"))
    assert (names(plan), asked) == (["here"], [])
    assert "pip install it" in str(plan)


@pytest.mark.parametrize(
    ("device", "spec", "options", "served_by", "refusal"),
    [
        ("sm80", {"sinks": True}, {}, "triton", "flashinfer: does not support sinks"),
        ("sm86", {"head_dim": 640}, {}, "reference", "triton: head size 640 is above 512"),
        ("sm80", {}, {"kv_dtype": "e4m3"}, "flashinfer", "triton: an e4m3 cache needs SM89"),
    ],
)
def test_a_feature_goes_to_a_backend_that_can_do_it(
    monkeypatch, tmp_path, device, spec, options, served_by, refusal
):
    hide_the_tutorial_s_plugin(monkeypatch, tmp_path)
    spec = replace(FULL, **{"head_dim": 64, **spec})
    plan = plan_for([spec], device=device, dtype="bf16", page_size=16, **options)
    assert names(plan) == [served_by]
    assert refusal in str(plan)
    with pytest.raises(NoBackendError, match=refusal):
        plan_for([spec], device=device, dtype="bf16", backend=refusal.split(":")[0], **options)
