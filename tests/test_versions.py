"""The tested releases of other libraries: where they are stated, and the warning past them."""

import re
import tomllib
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import attnreg
from attnreg import TESTED_VERSIONS, AttentionSpec, AttnregWarning, Latent, _versions
from attnreg_plugins import ascend_fia
from tests.compile.support import compiled_engine
from tests.doubles import flashinfer, torch_npu
from tests.support.models import tiny_model
from tests.support.toy import FULL, Engine

ROOT = Path(__file__).parents[1]
CPU = attnreg.Config(device="cpu", dtype="float32")
MLA = AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=192, latent=Latent(256, 64))
TREES = {"tree_drafts": True, "speculative_tokens": 2, "prefill_backend": "reference"}


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(_versions, "_warned", set())


def warnings_of(action, distribution):
    with warnings.catch_warnings(record=True, action="always", category=AttnregWarning) as caught:
        action()
    return [text for each in caught if (text := str(each.message)).startswith(f"{distribution} ")]


@pytest.mark.parametrize(("distribution", "ends"), TESTED_VERSIONS.items())
def test_the_manual_the_requirements_and_the_makefile_have_the_same_ends(distribution, ends):
    oldest, newest = ends
    assert f"| `{distribution}` | {oldest} | {newest} |" in (ROOT / "docs/index.md").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = str([project["dependencies"], project["optional-dependencies"]])
    bounds = re.findall(rf"\b{distribution}>=([\d.]+)", required)
    assert bounds == ([] if distribution == "vllm" else [oldest])
    pins = re.findall(rf"\b{distribution}==([\d.]+)", (ROOT / "Makefile").read_text())
    assert {oldest} <= {pin.removesuffix(".0") for pin in pins} <= {oldest, newest}


@pytest.mark.parametrize(
    ("version", "count"),
    [("3.5.1", 1), ("3.6.0", 0), ("3.7.0a0+git12ab", 0), ("3.9.4", 0), ("3.10.0", 1), ("4.0", 1)],
)
def test_only_a_release_past_the_ends_is_warned_of_and_only_once(monkeypatch, version, count):
    def twice():
        for user in ("one part", "another"):
            attnreg.warn_if_untested("triton", version, user)

    monkeypatch.setattr(_versions, "TESTED_VERSIONS", {"triton": ("3.6", "3.9")})
    assert len(found := warnings_of(twice, "triton")) == count
    assert all(re.search("one part relies.*tested with 3.6 to 3.9", text) for text in found)


def interpreted():
    if reason := attnreg.Registry.discover()["triton"].unavailable(CPU):
        pytest.skip(reason)
    Engine([FULL], backend="triton", mode="NONE")


def triton_on(device):
    cross_compile = pytest.importorskip("tests.support.cross_compile")
    cross_compile.compile_kernels(replace(FULL, head_dim=64), device, only=())


def on_flashinfer(spec, **options):
    with flashinfer.installed("h100"):
        backend = "flashinfer_mla" if spec.latent else "flashinfer"
        options |= {"backend": backend, "dtype": "float16", "mode": "NONE"}
        Engine([spec], device="h100", runner={"driver": attnreg.RecordedDriver()}, **options)


def on_npu(mode):
    with torch_npu.installed():
        options = {"dtype": "float16", "page_size": 128, "mode": mode}
        runner = {"driver": ascend_fia.attnreg_driver()}
        Engine([FULL], device="ascend-910b", runner=runner, **options)


@pytest.mark.parametrize(
    ("distribution", "start", "count"),
    [
        ("torch", lambda: Engine([FULL], mode="NONE"), 0),
        ("torch", lambda: Engine([FULL]), 1),
        ("torch", lambda: compiled_engine([FULL], mode="NONE"), 1),
        ("triton", lambda: Engine([FULL]), 0),
        ("triton", interpreted, 1),
        ("triton", lambda: triton_on("a100"), 0),
        ("triton", lambda: triton_on("h100"), 1),
        ("transformers", lambda: attnreg.hf.Engine(tiny_model("llama"), mode="NONE").close(), 1),
        ("flashinfer-python", lambda: on_flashinfer(replace(FULL, head_dim=64)), 0),
        ("flashinfer-python", lambda: on_flashinfer(MLA), 1),
        ("torch-npu", lambda: on_npu("NONE"), 0),
        ("torch-npu", lambda: on_npu("FULL_DECODE_ONLY"), 1),
    ],
)
def test_a_start_warns_only_if_it_makes_private_calls(monkeypatch, distribution, start, count):
    older = {**TESTED_VERSIONS, distribution: ("0.1", "0.2")}
    monkeypatch.setattr(_versions, "TESTED_VERSIONS", older)
    assert len(warnings_of(start, distribution)) == count


def test_flashinfer_warns_with_trees_as_their_mask_is_a_private_attribute(monkeypatch):
    older = {**TESTED_VERSIONS, "flashinfer-python": ("0.1", "0.2")}
    monkeypatch.setattr(_versions, "TESTED_VERSIONS", older)
    spec = replace(FULL, head_dim=64)
    (text,) = warnings_of(lambda: on_flashinfer(spec, **TREES), "flashinfer-python")
    assert "with trees" in text
