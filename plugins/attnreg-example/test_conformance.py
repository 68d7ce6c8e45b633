import pytest

from attnreg import kit


@pytest.mark.parametrize("case", kit.cases("example"), ids=str)
def test_conformance(case):
    case.test()
