"""The kit on a real device: our backends pass, and faults that only a device shows are caught."""

import os
from dataclasses import replace

import pytest
import torch

from attnreg import GraphSupport, Registry, Support, kit
from attnreg_backends.reference import ReferenceBackend
from tests.kit.broken import ReadsLengthsBack
from tests.support.plugins import make_plugin

NEVER = Support(GraphSupport.NEVER, "it loops on the host", padding="EMPTY")
BACKENDS = (
    *("triton", "triton_state", "flashinfer", "trtllm", "flashinfer_mla"),
    *("sdpa", "flex", "reference", "state"),
)
# The thorough level would compile FlashInfer's kernels for an hour.
CASES = [
    (backend, case)
    for backend in BACKENDS
    for case in (
        kit.cases(backend, thorough=backend == "triton") if torch.cuda.is_available() else [None]
    )
]


def check(build):
    registry = Registry([make_plugin("subject", NEVER, build=build)])
    return kit.check("subject", registry=registry, only=["decode"])


@pytest.mark.parametrize(("backend", "case"), CASES, ids=str)
def test_a_built_in_backend_passes(backend, case):
    case.test(save_to=os.environ.get("ATTNREG_SAVE_REPORTS"))


def test_a_report_says_that_it_ran_on_hardware():
    report = check(ReferenceBackend)
    assert (report.passed, report.ran_on) == (True, kit.RanOn.HARDWARE)


def test_a_read_back_is_caught():
    class InEagerSteps(ReadsLengthsBack):
        def eager(self, step):
            if step.num_tokens:
                self.replay(None, step)

    assert [failure.check for failure in check(InEagerSteps).failures] == ["host_reads"]
    assert torch.cuda.get_sync_debug_mode() == 0


def test_an_unguarded_pinned_buffer_is_caught():
    class Races(ReferenceBackend):
        """Sends zeros on every other step through one pinned buffer, and ones on the rest."""

        def __init__(self, context):
            super().__init__(context)
            self.pinned, self.turn = torch.zeros(1, dtype=torch.int32).pin_memory(), 0

        def eager(self, step):
            self.turn = 1 - self.turn
            self.pinned.fill_(self.turn)
            return self.pinned.to("cuda", non_blocking=True) - self.turn

        def attend(self, drift, step, call):
            super().attend(None, replace(step, page_table=step.page_table + drift), call)

    assert [failure.check for failure in check(Races).failures] == ["overlap"]
