"""FlexAttention, unfused, under the recorded driver."""

import pytest

from attnreg import GraphMode, kit
from tests.backends.triton_cases import heads
from tests.support.toy import plan_for


def test_it_passes_the_kit():
    report = kit.check("flex", device="cpu", only=["report", "sliding"])
    assert report.passed, report


@pytest.mark.parametrize("device", ["cpu", "sm75", "a100", "rtx4090", "h100", "b200", "mi300x"])
def test_it_is_never_the_default(device):
    for size in (8, 16, 80, 128, 256, 512):
        for dtype in ("float32", "bfloat16"):
            for mode in (GraphMode.FULL, GraphMode.FULL_AND_PIECEWISE):
                options = {"device": device, "dtype": dtype, "mode": mode, "page_size": None}
                assert "flex" not in plan_for([heads(8, 2, size)], **options).workspaces
