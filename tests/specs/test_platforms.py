"""Platforms from outside, and the built-in ones that no machine here has."""

import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attnreg
from attnreg import AttnregWarning, ConfigError, Device, Plan, Platform, PluginError, Registry
from attnreg._graphs import drivers
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg._metadata import builder
from attnreg._metadata.derive import TorchDerivation
from tests.support.cli import run_command
from tests.support.distributions import write_distribution
from tests.support.manual import read
from tests.support.toy import FULL

pytestmark = pytest.mark.filterwarnings("ignore::attnreg.AttnregWarning")

ABACUS = re.search(r"platform\.py`:\n\n```python\n(.*?)```", read("docs/platforms.md"), re.S)[1]
# torch knows no `abacus` without its extension, so where torch is asked, this type stands in.
ON_MTIA = ABACUS.replace('name="abacus",', 'name="abacus", torch_type="mtia",')


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        write_distribution(tmp_path, "outside", "[attnreg.platforms]\nabacus = abacus:PLATFORM")
        (tmp_path / "abacus.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("abacus", None)


def pretend(monkeypatch, torch_type):
    """torch reports two such devices, of which the second is the current one."""
    for name, answer in [
        ("current_accelerator", torch.device(torch_type)),
        ("device_count", 2),
        ("current_device_index", 1),
    ]:
        monkeypatch.setattr(torch.accelerator, name, mock.Mock(return_value=answer))


def pretend_amd(monkeypatch, architecture="gfx942:sramecc+:xnack-"):
    pretend(monkeypatch, "cuda")
    gpu = SimpleNamespace(name="AMD Instinct", gcnArchName=architecture, multi_processor_count=304)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda where: gpu)


def plan_on(device):
    return attnreg.resolve([FULL], attnreg.Config(device=device))


def test_a_plugins_device_is_planned_for_without_torch_and_the_plan_opens_without_it(
    install, tmp_path, monkeypatch
):
    install(ABACUS)
    script = """
import sys, attnreg
spec = attnreg.AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=64)
for device in ("mi300x", "gfx950", "max-1550", "Abacus_9"):
    plan = attnreg.resolve([spec], attnreg.Config(device=device))
assert "torch" not in sys.modules
print(plan.to_json())
"""
    saved = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    monkeypatch.undo()
    with pytest.raises(ConfigError, match="unknown device 'abacus-9'"):
        Device.named("abacus-9")
    plan = Plan.from_json(saved)
    assert plan.to_json() == saved.strip()
    assert plan.config.device == Device(name="abacus-9", platform="abacus", max_graphs=500)
    assert plan.groups[0].backend == "reference"
    with pytest.raises(ConfigError, match="no plugin adds that platform"):
        attnreg.Runtime(plan, attnreg.Cache())


def test_a_plugins_device_is_detected_and_has_its_driver(install, monkeypatch):
    install(ON_MTIA)
    pretend(monkeypatch, "mtia")
    module = mock.Mock(get_device_name=lambda where: "Abacus 9")
    monkeypatch.setattr(torch, "abacus", module, raising=False)
    assert Device.detect() == Device(name="Abacus 9", platform="abacus", detected=True)
    assert Device.named("abacus:0").torch_device == "mtia:0"
    driver = drivers.driver_for(Device.detect(), Registry())
    assert driver.device == torch.device("mtia", 1)
    driver.begin()
    module.Graph.return_value.capture_begin.assert_called_once()


def test_a_fault_in_detection_names_the_platform(install, monkeypatch):
    install(ON_MTIA)
    pretend(monkeypatch, "mtia")
    with pytest.raises(PluginError, match="abacus's detect raised AttributeError"):
        Device.detect()


def test_only_the_whole_matrix_has_a_plugins_device(install, capsys):
    install(ABACUS)
    command = ("matrix", "--backend", "reference")
    assert "abacus-9" in run_command(capsys, *command)[1]
    assert "abacus-9" not in run_command(capsys, *command, "--built-in")[1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('no driver')", "OSError: no driver"),
        ("PLATFORM = 'abacus'", "not a Platform"),
        (ABACUS.replace('"abacus"', '"xpu"'), "'xpu' is taken"),
        (ABACUS.replace("abacus-9", "H-100"), "'H-100' is taken"),
        (ABACUS.replace("abacus-9", "sm90"), "'sm90' is taken"),
    ],
)
def test_a_broken_platform_is_listed_and_stops_no_other(install, monkeypatch, source, cause):
    install(source)
    assert [cause in each.cause for each in Registry.discover().failures] == [True]
    assert Device.named("h100").platform == "cuda"
    with pytest.raises(ConfigError, match=cause):
        Device.named("abacus-9")
    pretend(monkeypatch, "mtia")
    with pytest.warns(AttnregWarning, match=f"using the CPU.*{cause}"):
        assert Device.detect().platform == "cpu"


def test_a_platform_holds_only_its_own_devices():
    with pytest.raises(ConfigError, match="not an undetected Device of platform abacus"):
        Platform(name="abacus", detect=print, devices=[Device.named("h100")])
    with pytest.raises(ConfigError, match="a platform's name is letters"):
        Device(name="x", platform="cuda:0")


@pytest.mark.parametrize("name", [None, "cuda", "cuda:1", "rocm", "rocm:1"])
def test_an_amd_gpu_is_not_taken_for_nvidias(monkeypatch, name):
    pretend_amd(monkeypatch)
    device = Device.named(name) if name else Device.detect()
    assert device.matches(Device.named("mi300x"))
    assert device.torch_device == (name or "cuda").replace("rocm", "cuda")
    group = plan_on(device).groups[0]
    assert group.backend == "triton"
    assert "not on rocm" in {each.backend: each for each in group.rejected}["flashinfer"].reasons[0]


def test_an_mi250_is_no_h100_though_torch_gives_both_the_version_9_0(monkeypatch):
    pretend_amd(monkeypatch, "gfx90a")
    assert plan_on(Device.detect()).groups[0].backend == "reference"
    with pytest.raises(ConfigError, match="made for h100, and this machine has AMD Instinct"):
        attnreg.Runtime(plan_on("h100"), attnreg.Cache())


def test_an_amd_gpu_has_torchs_cuda_graphs_and_derives_in_torch(monkeypatch):
    pretend_amd(monkeypatch)
    monkeypatch.setattr(drivers, "CudaDriver", lambda device: device)
    where = drivers.driver_for(Device.named("rocm:1"), Registry())
    assert where == torch.device("cuda", 1)
    assert builder._derivation(Device.named("rocm:1"), where) is TorchDerivation


def test_an_intel_gpu_is_detected_and_captures_with_torchs_own_signature(monkeypatch):
    pretend(monkeypatch, "xpu")
    graph = mock.create_autospec(torch.xpu.XPUGraph, instance=True)
    for name, answer in [
        ("get_device_name", "Max 1550"),
        ("XPUGraph", graph),
        ("graph_pool_handle", (0, 1)),
        ("Stream", None),
        ("current_stream", None),
    ]:
        monkeypatch.setattr(torch.xpu, name, mock.Mock(return_value=answer))
    assert Device.detect().matches(Device.named("max-1550"))
    driver = drivers.driver_for(Device.detect(), Registry())
    driver.begin()
    assert driver.end() is graph
    graph.capture_begin.assert_called_once_with(pool=(0, 1))
    with pytest.raises(attnreg.HostReadError), forbid_host_reads(driver.device):
        torch.ones(1).item()
