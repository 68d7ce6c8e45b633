"""The manual's examples, and the README's sample, on the GPU."""

import pytest

from tests.support.manual import ENGINES, EXAMPLES, run_samples, run_script


@pytest.mark.parametrize("example", ENGINES)
def test_an_example_passes_its_own_checks(example):
    plan = run_script(EXAMPLES / example)["plan"]
    assert plan.config.device.platform == "cuda"
    assert not plan.downgrades


def test_the_readme_s_sample(tmp_path):
    assert run_samples("README.md", tmp_path)["x"].is_cuda
