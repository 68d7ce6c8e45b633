import unittest
from dataclasses import replace

import pytest
import torch

from attnreg import ConfigError, PluginError, RecordedDriver, Refusal, Registry, hookimpl, kit
from attnreg.kit import RanOn, Status
from attnreg_backends.reference import ReferenceBackend
from tests.kit.broken import ALWAYS, DirtyPadding, registry_with
from tests.support.kit import small
from tests.support.plugins import make_plugin

DOUBLE = {"device": "b200", "driver": RecordedDriver}


def subject(report=ALWAYS, **info):
    return registry_with(ReferenceBackend, report, **info)


def names(registry, **options):
    return [case.name for case in kit.cases("subject", registry=registry, **options)]


def test_cases_follow_the_declared_kinds_and_features():
    registry = subject(kinds=["full", "sliding"], features=["sinks"])
    expected = ["report", "decode", "speculative", "sliding", "sinks", "head_64", "groups"]
    assert small(names(registry, **DOUBLE)) == [
        *expected,
        "resident_table",
        "sliding_resident_table",
    ]


def test_a_refused_case_is_left_out():
    def report(config, spec):
        return Refusal("no drafts") if config.speculative_tokens else ALWAYS

    assert "speculative" not in names(subject(report), device="cpu")


def test_the_plain_case_takes_a_dtype_and_a_head_size_that_the_backend_accepts():
    def report(config, spec):
        return ALWAYS if (config.dtype, spec.head_dim) == ("float16", 256) else Refusal("no")

    (result,) = kit.check("subject", registry=subject(report), only=["decode"], **DOUBLE).results
    assert result.status is Status.PASSED
    assert result.summary.startswith("float16, 8/2 heads of 256")


def test_thorough_covers_each_page_size_and_a_split_page():
    registry = subject(replace(ALWAYS, page_sizes=(32, 64)), kinds=["full"])
    options = {"device": "cpu", "thorough": True}
    assert [name for name in names(registry, **options) if "page" in name.split("_")] == [
        "page_64",
        "split_page",
    ]
    report = kit.check("subject", registry=registry, only=["decode", "split-page"], **options)
    assert report.passed
    assert [each.summary.split(", ")[2] for each in report.results] == [
        "pages of 32",
        "pages of 96",
    ]


def test_the_quick_cases_of_a_gpu_need_few_kernel_variants():
    report = kit.check("triton", device="sm121")
    shapes = {tuple(each.summary.split(", ")[:2]) for each in report.results if each.situation}
    assert {dtype for dtype, _ in shapes} == {"bfloat16"}
    assert len(shapes) == 5  # heads of 128, 64, 192 and 576, and an fp8 cache


def test_a_device_that_the_machine_lacks_is_not_run():
    report = kit.check("subject", registry=subject(), device="ascend-910b")
    assert report.status is Status.NOT_RUN
    assert report.results[1].not_run == "this machine has no npu device"


def test_checking_only_the_report_claims_no_run_on_the_device():
    report = kit.check("subject", registry=subject(), device="ascend-910b", only=["report"])
    assert (report.passed, report.ran_on) == (True, RanOn.NOTHING)


def test_a_backend_that_is_not_installed_is_not_run_and_its_tests_skip():
    registry = subject(unavailable="pip install it")
    assert kit.check("subject", registry=registry, device="cpu").status is Status.NOT_RUN
    (case,) = kit.cases("subject", registry=registry, device="cpu", only=["decode"])
    with pytest.raises(unittest.SkipTest, match="pip install it"):
        case.test()


def test_a_backend_that_refuses_everything_is_not_run():
    report = kit.check("subject", registry=subject(Refusal("needs SM100")), device="cpu")
    assert (report.status, report.results[1].not_run) == (Status.NOT_RUN, "needs SM100")


def test_one_case_that_cannot_run_neither_passes_nor_fails_the_rest():
    plugin = make_plugin("subject", ALWAYS, interpreted_on=["cpu"])
    plugin.attnreg_unavailable = hookimpl(lambda config: config.dtype == "bfloat16" and "not that")
    registry = Registry([plugin])
    report = kit.check("subject", registry=registry, device="cpu", only=["bfloat16", "head_64"])
    assert [each.status for each in report.results] == [Status.PASSED, Status.NOT_RUN]
    assert (report.passed, report.ran_on) == (True, RanOn.INTERPRETER)


def test_a_failing_case_raises_as_a_test():
    registry = registry_with(DirtyPadding)
    (case,) = kit.cases("subject", registry=registry, device="cpu", only=["decode"])
    with pytest.raises(AssertionError, match="check padding: "):
        case.test()


def test_a_device_that_is_full_is_not_blamed_on_the_report():
    class Starved(ReferenceBackend):
        def attend(self, metadata, step, call):
            raise torch.OutOfMemoryError("no room")

    report = kit.check("subject", registry=registry_with(Starved), device="cpu", only=["decode"])
    assert "other processes are using the device" in report.failures[0].cause


def test_a_double_runs_without_the_library_and_says_what_it_is():
    registry = subject(unavailable="not installed", libraries=["no-such-library"])
    report = kit.check("subject", registry=registry, only=["sliding"], **DOUBLE)
    assert (report.passed, report.ran_on, report.device.name) == (True, RanOn.DOUBLE, "b200")
    assert list(report.libraries) == ["attnreg", "torch", "no-such-library"]
    assert report.libraries["no-such-library"] is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "referenc"}, PluginError, "did you mean reference"),
        ({"only": ["slidin"]}, ConfigError, "did you mean sliding"),
        ({"only": "sliding"}, ConfigError, "list of strings"),
        ({"device": "h1000"}, ConfigError, "unknown device"),
        ({"driver": RecordedDriver()}, ConfigError, "makes a new Driver"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        kit.check(**{"backend": "reference", "device": "cpu", **arguments})
