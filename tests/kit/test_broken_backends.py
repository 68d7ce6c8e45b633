import itertools
from dataclasses import replace

import pytest

from attnreg import GraphSupport, RecordedDriver, Registry, kit
from attnreg_backends.reference import ReferenceBackend
from tests.kit import broken
from tests.kit.broken import ALWAYS, misreading, registry_with
from tests.support.distributions import write_distribution
from tests.support.plugins import make_plugin


def failure_of(build, case, report=ALWAYS, **options):
    registry = registry_with(build, report)
    found = kit.check("subject", registry=registry, only=[case], **{"device": "cpu", **options})
    assert found.status is kit.Status.FAILED
    (failure,) = found.failures
    return failure


@pytest.mark.parametrize(
    ("build", "case", "check"),
    [
        (broken.StaleHostLengths, "decode", "replay"),
        (broken.LongestLengthFrozen, "decode", "replay"),
        (broken.ForgetsReplay, "decode", "replay"),
        (broken.OneTokenDecodesOnly, "speculative", "replay"),
        (broken.FrozenOffsets, "decode", "mixed_replay"),
        (broken.SlotMinusOne, "decode", "stray_writes"),
        (broken.StaleSlots, "decode", "stray_writes"),
        (broken.PadsWithSlotZero, "decode", "stray_writes"),
        (broken.IgnoresScales, "fp8_kv", "writes"),
        (broken.KeepsTheLastRequestsState, "decode", "writes"),
        (broken.Reallocates, "decode", "addresses"),
        (broken.GrowsItsWorkspace, "decode", "addresses"),
        (broken.ReadsLengthsBack, "decode", "host_reads"),
        (broken.ReadsInsideTheGraph, "decode", "host_reads"),
        (broken.DirtyPadding, "decode", "padding"),
        (broken.TouchesTheScratchPage, "decode", "eager"),
        (broken.WritesAfterAttending, "decode", "eager"),
        (broken.SharedBetweenGroups, "groups", "eager"),
        (broken.RefusesLargeSteps, "decode", "runs"),
    ],
)
def test_each_fault_fails_the_check_meant_for_it(build, case, check):
    assert failure_of(build, case).check == check


def test_the_backend_that_several_faults_start_from_is_sound():
    registry = registry_with(broken.OwnPages)
    assert kit.check("subject", registry=registry, device="cpu", only=["decode", "groups"]).passed


def test_a_false_always_passes_once_it_is_reported_truly():
    registry = registry_with(broken.FrozenOffsets, replace(ALWAYS, level="UNIFORM_BATCH"))
    report = kit.check("subject", registry=registry, device="cpu", only=["decode", "speculative"])
    assert report.passed
    assert {result.level for result in report.results} == {GraphSupport.UNIFORM_BATCH}


@pytest.mark.parametrize(
    ("changes", "case", "cause"),
    [
        ({"window": None}, "sliding", "the window is dropped"),
        ({"window": 22}, "sliding", "the window is one token too long"),
        ({"window": 20}, "sliding", "the window is one token too short"),
        ({"chunked": False}, "chunked", "sliding and chunked windows are confused"),
        ({"soft_cap": None}, "soft_cap", "the soft cap is dropped"),
        ({"temperature_len": None}, "temperature", "the temperature is dropped"),
        ({"scale": None}, "mla", "the default scale is used, not spec.softmax_scale"),
    ],
)
def test_a_misread_feature_is_named_even_in_bfloat16(changes, case, cause):
    failure = failure_of(misreading(**changes), case, device="h100", driver=RecordedDriver)
    assert (failure.check, failure.cause) == ("eager", cause)


def test_dropped_sinks_are_named():
    class NoSinks(ReferenceBackend):
        def attend(self, metadata, step, call):
            super().attend(metadata, step, call._replace(sinks=None))

    assert failure_of(NoSinks, "sinks").cause == "the sinks are dropped"


def test_one_token_lost_among_a_thousand_shows_in_bfloat16():
    double = {"device": "h100", "driver": RecordedDriver, "thorough": True}
    failure = failure_of(broken.LosesTheLastTokenFarOut, "long", **double)
    assert (failure.check, failure.query_lens, failure.computed_lens) == ("eager", (1,), (1000,))


def test_strides_are_checked_only_as_far_as_they_are_promised():
    assert failure_of(broken.AssumesContiguousPages, "heads_first", thorough=True).check == "eager"
    registry = registry_with(broken.AssumesContiguousPages, replace(ALWAYS, layout="CONTIGUOUS"))
    names = map(str, kit.cases("subject", registry=registry, device="cpu", thorough=True))
    assert not {"interleaved", "heads_first", "unmatched"} & {*names}


def test_a_failure_gives_the_smallest_batch():
    failure = failure_of(broken.LongestLengthFrozen, "decode")
    assert (failure.query_lens, failure.computed_lens) == ((1,), (32,))
    assert "smallest batch: query_lens [1], computed_lens [32]\nlikely cause: " in str(failure)


def test_an_exception_gives_the_smallest_batch_too():
    assert sum(failure_of(broken.RefusesLargeSteps, "decode").query_lens) == 41


def test_a_host_read_is_traced_to_its_line():
    assert "(in replay, broken.py:" in failure_of(broken.ReadsLengthsBack, "decode").detail


def test_a_backend_that_cannot_be_built_fails():
    failure = failure_of(lambda context: 1 / 0, "decode")
    assert failure.check == "capture"
    assert "attnreg_build raised ZeroDivisionError" in failure.detail


def test_a_pair_fails_for_its_prefill_backend():
    decoder = make_plugin("decoder", replace(ALWAYS, prefill_with="prefiller"))
    prefiller = make_plugin("prefiller", ALWAYS, build=broken.FrozenOffsets, libraries=["numpy"])
    registry = Registry([decoder, prefiller])
    report = kit.check("decoder", registry=registry, device="cpu", only=["decode"])
    assert [failure.check for failure in report.failures] == ["mixed_replay"]
    assert "prefill by prefiller" in report.results[0].summary
    assert "numpy" in report.libraries


def counting_report(config, spec, calls=itertools.count()):  # noqa: B008
    return replace(ALWAYS, priority=next(calls))


def probing_report(config, spec):
    import torch

    return replace(ALWAYS, priority=torch.get_num_threads())


def raising_report(config, spec):
    return {128: ALWAYS}[spec.head_dim]


@pytest.mark.parametrize(
    ("report", "check"),
    [
        (counting_report, "pure_report"),
        (raising_report, "pure_report"),
        (probing_report, "light_report"),
    ],
)
def test_a_report_must_be_pure_and_light(report, check):
    assert failure_of(ReferenceBackend, "report", report).check == check


def test_a_plugin_module_must_not_import_its_library(tmp_path, monkeypatch):
    (tmp_path / "heavy_kernels.py").touch()
    (tmp_path / "heavy_plugin.py").write_text(
        "import attnreg, heavy_kernels\n"
        "from attnreg_plugins.reference import attnreg_build, attnreg_report\n"
        "@attnreg.hookimpl\n"
        "def attnreg_backend():\n"
        "    return attnreg.BackendInfo(\n"
        "        name='heavy', summary='', contract=1, libraries=['heavy-kernels'])\n"
    )
    write_distribution(tmp_path, "heavy", "[attnreg]\nheavy = heavy_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    (failure,) = kit.check("heavy", device="cpu", only=["report"]).failures
    assert failure.check == "light_report"
    assert failure.detail == "loading and asking heavy_plugin imports heavy_kernels"
