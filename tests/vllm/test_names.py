"""The entry point: the names that it offers, and what it says of another vLLM."""

import sys

import pytest

from attnreg import AttnregWarning, PluginError, Registry, _versions, _vllm


@pytest.fixture
def names():
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    return AttentionBackendEnum


@pytest.fixture
def newer_vllm(monkeypatch):
    monkeypatch.setattr(_vllm, "version", lambda distribution: "0.99.0")
    monkeypatch.setattr(_versions, "_warned", set())


@pytest.mark.filterwarnings("error::attnreg.AttnregWarning")
def test_there_is_one_for_the_resolver_and_one_for_each_installed_backend(names):
    _vllm.register()  # a second time, as vLLM may
    offered = {each.name: each.get_class().choice for each in names if "ATTNREG" in each.name}
    assert offered.pop("ATTNREG") is None
    assert set(offered.values()) == {plugin.name for plugin in Registry.discover()}
    assert (offered["ATTNREG_TRITON"], offered["ATTNREG_LARGE_PAGES"]) == ("triton", "large")


def test_an_untested_vllm_is_warned_of_when_a_name_is_used(names, newer_vllm):
    with pytest.warns(AttnregWarning, match=r"vllm 0\.99\.0 is untested.*tested with 0\.35"):
        names["ATTNREG"].get_class()


@pytest.mark.filterwarnings("ignore::attnreg.AttnregWarning")
def test_one_whose_modules_have_moved_is_named_as_the_cause(names, newer_vllm, monkeypatch):
    monkeypatch.delitem(sys.modules, "attnreg._vllm.backend", raising=False)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backend", None)
    with pytest.raises(PluginError, match=r"cannot be used in vLLM 0\.99\.0 .*with vLLM 0\.35"):
        names["ATTNREG"].get_class()


def test_one_that_takes_no_new_names_still_starts(newer_vllm, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    with pytest.warns(AttnregWarning, match=r"cannot be used in vLLM 0\.99\.0"):
        _vllm.register()


def test_the_command_line_takes_a_name(names):
    from vllm.config import AttentionConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    given = parser.parse_args(["--attention-backend", "ATTNREG"]).attention_backend
    assert AttentionConfig(backend=given).backend is names["ATTNREG"]
