from pathlib import Path

from attnreg import kit
from attnreg.kit._causes import CAUSES

MANUAL = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()


def test_every_check_and_quick_case_is_described():
    quick = map(str, kit.cases("triton", device="h100"))
    assert [name for name in (*CAUSES, *quick) if f"`{name}`" not in MANUAL] == []
