"""The TRTLLM functions on the double. For SM10x, this is all the running that they get."""

from pathlib import Path

import pytest

from attnreg import RecordedDriver, kit
from attnreg_backends.flashinfer.trtllm import TrtllmGenBackend
from tests.backends.test_flashinfer_faults import GQA, SLIDING, on_the_double
from tests.doubles import flashinfer
from tests.support.kit import small

VERIFIED = Path(__file__).parents[2] / "docs" / "verified"


def outcomes(report):
    return {each.case: each.status for each in report.results}


@pytest.mark.parametrize("backend", ["trtllm", "flashinfer_mla"])
def test_the_sm10x_paths_pass_the_kit_as_their_saved_reports_say(backend):
    saved = kit.Report.from_json((VERIFIED / f"{backend}-double.json").read_text())
    # Contexts of thousands of tokens would take most of the time, and the double never splits one.
    names = small(each.case for each in saved.results)
    report = flashinfer.check(backend, "b200", thorough=True, only=names)
    assert report.passed, str(report)
    assert saved.ran_on is report.ran_on is kit.RanOn.DOUBLE
    assert outcomes(report).items() <= outcomes(saved).items()


@pytest.mark.parametrize("device", ["h100", "rtx5090"])
def test_xqa_passes_the_kit(device):
    names = small(kit.cases("trtllm", device=device, driver=RecordedDriver))
    report = flashinfer.check("trtllm", device, only=names)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("device", "kv_dtype", "kernels"),
    [
        ("b200", "auto", ["trtllm-gen context", "trtllm-gen decode"]),
        ("b200", "fp8", ["fa2 prefill", "trtllm-gen decode"]),
        ("h100", "auto", ["fa2 prefill", "xqa"]),
    ],
)
def test_the_plan_fixes_the_kernels(device, kv_dtype, kernels):
    with on_the_double(device) as (start, machine):
        engine = start([GQA], backend="trtllm", kv_dtype=kv_dtype, speculative_tokens=3)
        machine.launches.clear()
        for work in ({"a": 9, "b": 4}, {"a": 4, "b": 4}):
            batch, x, _ = engine.schedule(work)
            engine.runner.run(batch, x=x)
        assert machine.launches == kernels
        assert engine.runner.stats.steps["FULL"] == 1


def test_xqa_keeps_its_zeroed_semaphores_beside_another_backend():
    # The double's FA2 fills its workspace with 0xFF, and its XQA refuses semaphores that are not 0.
    with on_the_double("h100") as (start, machine):
        engine = start([GQA, SLIDING], backend={"full": "flashinfer", "sliding": "trtllm"})
        engine.step({"a": 30})
        engine.step({"a": 1})
        assert machine.launches[-2:] == ["fa2 decode", "xqa"]


def test_a_max_seq_len_taken_from_the_captured_step_fails_the_kit(monkeypatch):
    attend = TrtllmGenBackend.attend

    def stale(self, metadata, step, *call):
        step.shape = step.shape._replace(max_seq_len=step.shape.max_query_len)
        attend(self, metadata, step, *call)

    monkeypatch.setattr(TrtllmGenBackend, "attend", stale)
    (failure,) = flashinfer.check("trtllm", "b200", only=["decode"]).failures
    assert "past the max_seq_len" in failure.detail


@pytest.mark.parametrize("device", ["b200", "h100"])
def test_a_listed_page_that_has_left_the_window_is_not_read(device):
    with on_the_double(device) as (start, _):
        engine = start([SLIDING], backend="trtllm")
        for _ in range((engine.plan.page_size + SLIDING.window) // 8 + 1):
            engine.step({"a": 8})
        kv, first = engine.cache.kv[0], engine.pages["a"][0]
        kv.keys[first] = kv.values[first] = float("nan")
        engine.step({"a": 1})
