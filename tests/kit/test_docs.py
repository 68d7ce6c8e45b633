import re
from pathlib import Path

import pytest

from attnreg import kit
from attnreg.kit._trial import CAUSES

MANUAL = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()


@pytest.mark.parametrize("sample", re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), ids=len)
def test_each_sample_runs(sample):
    names = {}
    exec(sample, names)
    assert names["report"].passed


def test_every_check_and_quick_case_is_described():
    quick = map(str, kit.cases("triton", device="h100"))
    assert [name for name in (*CAUSES, *quick) if f"`{name}`" not in MANUAL] == []
