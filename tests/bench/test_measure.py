"""`attnreg.bench.measure`, on the CPU."""

import time
from dataclasses import replace

import pytest

import attnreg
from attnreg import AttentionSpec, Config, GraphSupport, Latent, Refusal, StateSpec, Support
from attnreg.bench import measure
from attnreg.bench._cases import is_decode, prefixes_of, typical_steps
from attnreg_backends.reference import ReferenceBackend
from tests.runtime.test_features import MODELS
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE

CONFIG = Config(device="cpu", dtype="float32", mode="NONE", max_seqs=4, max_seq_len=64)


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr("attnreg.bench._timing.REPEATS", 3)


def slow_at(decode):
    class Slow(ReferenceBackend):
        def attend(self, metadata, step, call):
            time.sleep(0.03 * (step.shape.decode == decode))
            super().attend(metadata, step, call)

    return Slow


def test_each_kind_of_step_goes_to_the_backend_that_was_faster_at_it():
    registry = registry_of(
        make_plugin("a", Support(priority=9), build=slow_at(decode=True)),
        make_plugin("b", Support(), build=slow_at(decode=False)),
    )
    seen = []
    measured = measure([FULL, None, FULL], CONFIG, registry=registry, on_result=seen.append)
    assert seen == list(measured.results)
    assert {each.case for each in seen} >= {"decode-one", "decode-long", "prefill", "mixed"}
    assert attnreg.Measurements.from_json(measured.to_json()) == measured
    (group,) = attnreg.resolve([FULL], CONFIG, registry=registry, measurements=measured).groups
    assert [offer.backend for offer in group.choice.offers] == ["b", "a"]


@pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)
def test_layers_with_each_feature_are_timed(layers):
    measured = measure(layers, CONFIG, backends=["reference"])
    assert not any(each.failed for each in measured.untimed)
    assert {each.case for each in measured.results} >= {"decode-one", "mixed"}


def test_a_backend_that_is_named_twice_is_timed_once():
    results = measure([FULL], CONFIG, backends=["reference", "Reference"]).results
    assert len(results) == len({each.case for each in results})


def test_an_indexer_that_chooses_poorly_gets_no_time():
    class Worst(ReferenceBackend):
        def select_tokens(self, metadata, step, call):
            super().select_tokens(metadata, step, replace(call, weights=-call.weights))

    plugin = make_plugin("worst", Support(), build=Worst, kinds=["mla"], features=["indexer"])
    with pytest.raises(attnreg.PlanError, match="did not choose the best"):
        measure(MODELS["indexer"][:1], CONFIG, registry=attnreg.Registry([plugin]))


def test_requests_share_pages_in_one_case():
    shares = []

    class Looks(ReferenceBackend):
        def attend(self, metadata, step, call):
            first_pages = step.page_table[: step.num_requests, 0].tolist()
            shares.append(len(set(first_pages)) < len(first_pages))
            super().attend(metadata, step, call)

    registry, shared = registry_of(make_plugin("looks", Support(), build=Looks)), {}

    def note(result):
        shared[result.case] = shares[-1]

    measure([FULL], CONFIG, registry=registry, on_result=note)
    assert [case for case in shared if shared[case]] == ["decode-shared"]


def test_a_backend_that_is_wrong_or_raises_gets_no_time_and_spoils_no_other():
    class WrongOnPrefills(ReferenceBackend):
        def attend(self, metadata, step, call):
            super().attend(metadata, step, call)
            if not step.shape.decode and step.num_tokens:
                call.out[0] *= 1.01
                call.cache.values.fill_(float("nan"))

    def no_memory(context):
        raise RuntimeError("no memory")

    registry = registry_of(
        make_plugin("wrong", build=WrongOnPrefills),
        make_plugin("broken", build=no_memory),
        make_plugin("picky", Refusal("it takes no heads of 16")),
        make_plugin("absent", unavailable="its library is missing"),
        make_plugin("zealous"),
    )
    measured = measure([FULL], CONFIG, registry=registry)
    assert {each.backend for each in measured.results} == {"zealous"}
    untimed = {each.backend: each for each in measured.untimed}
    assert {name for name, each in untimed.items() if each.failed} == {"wrong", "broken"}
    assert untimed["wrong"].reason.startswith("prefill: its output is wrong")
    assert "no memory" in untimed["broken"].reason
    assert untimed["picky"].reason == "it takes no heads of 16"
    assert untimed["absent"].reason == "its library is missing"


def test_a_backend_that_only_decodes_is_timed_on_decodes_at_its_own_page_size():
    support = Support(GraphSupport.ALWAYS, prefill_with="plain", page_sizes=(5,))
    registry = registry_of(make_plugin("decoder", support), make_plugin("plain"))
    results = measure([FULL], replace(CONFIG, mode="FULL"), registry=registry).results
    assert {each.decode for each in results if each.backend == "decoder"} == {True}
    assert {each.decode for each in results if each.backend == "plain"} == {True, False}


LAYERS = {
    "window": SLIDING,
    "sinks": replace(FULL, sinks=True, soft_cap=5.0),
    "mla": AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=24, latent=Latent(16, 8)),
    "conv": StateSpec.of(attnreg.CausalConv(channels=8)),
    "mamba1": StateSpec.of(attnreg.Mamba1(channels=8, state_size=4)),
    "mamba2": StateSpec.of(attnreg.Mamba2(num_heads=2, head_dim=4, state_size=4)),
    "delta": StateSpec.of(attnreg.GatedDelta(num_heads=2, num_key_heads=1, key_dim=4, value_dim=4)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("options", [{}, {"speculative_tokens": 2, "kv_dtype": "fp8"}], ids=str)
def test_every_kind_of_layer_passes_its_check(name, options):
    config = replace(CONFIG, **options)
    measured = measure([LAYERS[name]], config, backends=["reference", "state"])
    assert not measured.untimed
    assert {each.decode for each in measured.results} == {True, False}


def test_a_mixer_cannot_be_timed():
    (untimed,) = measure([STATE, FULL], CONFIG, backends=["reference", "state"]).untimed
    assert (untimed.group, untimed.failed, "mixer" in untimed.reason) == (0, False, True)
    with pytest.raises(attnreg.PlanError, match=r"(?s)no backend could be timed.*mixer"):
        measure([STATE], CONFIG)


@pytest.mark.parametrize(
    ("options", "cause"), [({"device": "h100"}, "no cuda|has"), ({"backend": "reference"}, "names")]
)
def test_a_config_that_cannot_be_raced_is_refused(options, cause):
    with pytest.raises(attnreg.ConfigError, match=cause):
        measure([FULL], replace(CONFIG, **options))


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_seqs": 1, "max_tokens": 1, "max_seq_len": 2},
        {"max_seqs": 3, "max_tokens": 20, "max_seq_len": 9, "speculative_tokens": 3},
        {"max_seqs": 1024, "max_tokens": 16_384, "max_seq_len": 2**17},
    ],
    ids=str,
)
def test_the_steps_keep_within_any_limits(device, limits):
    config = Config(device=device, **limits)
    steps = typical_steps(config, has_context=True)
    assert len({(each, prefixes_of(name, each)) for name, each in steps.items()}) == len(steps)
    assert {is_decode(each, config) for each in steps.values()} == {True, False}
    for requests in steps.values():
        assert len(requests) <= config.max_seqs
        assert sum(new for new, _ in requests) <= config.step_tokens
        assert all(0 < new <= length <= config.max_seq_len for new, length in requests)
