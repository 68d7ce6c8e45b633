import pytest

from attnreg import kit
from tests.support.kit import small_cases


@pytest.mark.parametrize("case", small_cases("reference", device="cpu"), ids=str)
def test_reference(case):
    case.test()


@pytest.mark.parametrize("case", small_cases("state", device="cpu"), ids=str)
def test_state(case):
    case.test()


# The interpreter is slow, so `speculative` stands for `decode`, which has six times the steps.
# Its backend's own tests have expanded prompts.
LEFT_OUT = ("decode", "expanded_latent")
TRITON = [case for case in small_cases("triton", device="cpu") if case.name not in LEFT_OUT]
TRITON += kit.cases("triton", device="cpu", only=["numerics"])


@pytest.mark.parametrize("case", TRITON, ids=str)
def test_triton(case):
    case.test()


# Likewise, these stand for the rest.
TRITON_STATE = [case for case in kit.cases("triton_state", device="cpu") if "spec" in case.name]
TRITON_STATE += kit.cases("triton_state", device="cpu", only=["report", "float16", "mamba1"])


@pytest.mark.parametrize("case", TRITON_STATE, ids=str)
def test_triton_state(case):
    case.test()


@pytest.mark.parametrize("case", ["mamba2_plain", "gated_delta_numerics", "bfloat16_state"])
def test_state_in_thorough_cases(case):
    assert kit.check("state", device="cpu", thorough=True, only=[case]).passed


@pytest.mark.parametrize("case", ["ratio_7", "page_5", "unmatched", "device_table", "list_table"])
def test_reference_in_thorough_cases(case):
    assert kit.check("reference", device="cpu", thorough=True, only=[case]).passed
