import pytest

from attnreg import ConfigError, Device


def test_a_platform_that_torch_does_not_know_is_refused():
    with pytest.raises(ConfigError, match="torch finds no abacus device"):
        Device.detect("abacus")
