import pytest

from attnreg import kit


@pytest.mark.parametrize("case", kit.cases("reference", device="cpu"), ids=str)
def test_reference(case):
    case.test()


@pytest.mark.parametrize("case", kit.cases("state", device="cpu"), ids=str)
def test_state(case):
    case.test()


@pytest.mark.parametrize("case", kit.cases("triton", device="cpu"), ids=str)
def test_triton(case):
    case.test()


@pytest.mark.parametrize("case", ["ratio_7", "page_5", "unmatched", "device_table", "list_table"])
def test_reference_in_thorough_cases(case):
    assert kit.check("reference", device="cpu", thorough=True, only=[case]).passed
