"""These tests need vLLM, and change the process for it. `make test-vllm` runs them apart."""

import gc
import os

import pytest

from tests.support.distributions import hide_the_tutorial_s_plugin
from tests.support.models import tiny_config, tiny_model
from tests.support.serving import install_plugins

ENTRY_POINTS = """
fused = tests.vllm.plugins:FUSED
large-pages = tests.vllm.plugins:LARGE_PAGES
contiguous = tests.vllm.plugins:CONTIGUOUS

[vllm.platform_plugins]
cpu_for_tests = tests.vllm:platform
"""

if os.environ.get("ATTNREG_TEST_VLLM"):
    os.environ.update(
        TRITON_INTERPRET="1",  # vLLM prepares its inputs with Triton kernels
        CUDA_VISIBLE_DEVICES="",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch:
        hide_the_tutorial_s_plugin(patch, site)
        install_plugins(patch, site, ENTRY_POINTS)
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        # vLLM collects several times as it starts and stops, which takes longer than a tiny model.
        patch.setattr(gc, "collect", lambda generation=2: 0)
        yield


@pytest.fixture
def saved(tmp_path):
    """Makes a tiny model, and gives it with the folder that vLLM can load it from."""

    def save(family, **changes):
        model = tiny_model(family, **changes)
        model.save_pretrained(tmp_path / family)
        return model, tmp_path / family

    return save


@pytest.fixture
def configured(tmp_path):
    """Makes a folder with a tiny model's config alone."""

    def save(family, architecture, **changes):
        config = tiny_config(family, **changes)
        config.architectures = [architecture]
        config.save_pretrained(tmp_path)
        return tmp_path

    return save
