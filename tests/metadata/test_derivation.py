"""Every form of table, window, page split and padding gives the metadata that it should."""

import pytest

from tests.support.derivation import check_random_steps


@pytest.mark.parametrize("seed", range(4))
def test_random_steps(derivation, seed):
    plans = 25 if derivation == "torch" else 2
    for plan in range(plans):
        check_random_steps(seed * plans + plan)
