import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import attnreg
from attnreg import Cache, ConfigError, Device, Plan
from attnreg._graphs import drivers
from tests.support.cli import run_command
from tests.support.distributions import write_distribution
from tests.support.toy import FULL, plan_for


@pytest.fixture
def two_gpus(monkeypatch):
    """torch reports two like GPUs, of which the first is the current one."""
    gpu = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    for module, name, answer in [
        (torch.accelerator, "current_accelerator", torch.device("cuda")),
        (torch.accelerator, "device_count", 2),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "get_device_properties", gpu),
    ]:
        monkeypatch.setattr(module, name, lambda *_, answer=answer, **__: answer)


def plan_on(device):
    return plan_for([FULL], device=device, backend="reference", mode="NONE")


def test_a_platform_that_torch_does_not_know_is_refused():
    with pytest.raises(ConfigError, match="torch finds no abacus device"):
        Device.detect("abacus")


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("given", "kept", "index"),
    [("cuda", "cuda", 0), ("CUDA:1", "cuda:1", 1), (torch.device("cuda", 1), "cuda:1", 1)],
)
def test_a_devices_index_is_kept(monkeypatch, given, kept, index):
    plan = Plan.from_json(plan_on(given).to_json())
    monkeypatch.setattr(torch, "zeros", lambda shape, device, **_: asked.append(device) or empty)
    asked, empty = [], torch.empty(0)
    Cache.allocate(plan, 8)
    assert set(asked) == {kept}
    monkeypatch.setattr(drivers, "CudaDriver", lambda device: device)
    assert drivers.driver_for(plan.config.device, None) == torch.device("cuda", index)


@pytest.mark.usefixtures("two_gpus")
def test_the_command_line_loads_the_model_on_the_named_gpu(monkeypatch, capsys, tmp_path):
    def refuse(name, device, dtype):
        raise ConfigError(f"asked for {device}")

    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({**config, "hidden_size": 64}))
    monkeypatch.setattr("attnreg.hf._loading.random_model", refuse)
    options = ["--random-weights", "--device", "cuda:1"]
    assert "asked for cuda:1" in run_command(capsys, "generate", tmp_path, "a", *options)[2]


@pytest.mark.usefixtures("two_gpus")
def test_a_driver_on_another_gpu_is_refused():
    driver = attnreg.RecordedDriver()
    driver.device = torch.device("cuda", 0)
    with pytest.raises(ConfigError, match="the plan is for cuda:1, not for cuda:0"):
        attnreg.Runtime(plan_on("cuda:1"), Cache(), driver=driver)


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("name", ["cuda:2", "cuda:256", "cuda:-1"])
def test_an_index_that_the_machine_lacks_is_refused(name):
    with pytest.raises(ConfigError, match=f"torch finds no {name}"):
        Device.named(name)


@pytest.mark.usefixtures("two_gpus")
def test_an_nvidia_gpu_is_not_taken_for_amds():
    with pytest.raises(ConfigError, match="this machine has H100, which is no rocm device"):
        Device.named("rocm")


@pytest.mark.parametrize(
    "command", ["backends", "check reference --device cpu", "explain config.json --device h100"]
)
def test_a_device_extension_that_breaks_torchs_import_is_named_with_no_traceback(tmp_path, command):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "no_cann.py").write_text("raise ImportError('libhccl.so is missing')")
    write_distribution(tmp_path, "no_cann", "[torch.backends]\ntorch_npu = no_cann:load\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    ran = subprocess.run(
        [sys.executable, "-m", "attnreg", *command.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, False)
    assert all(word in ran.stderr for word in ("torch_npu", "AUTOLOAD=0"))
    assert "libhccl.so" in ran.stderr or command.startswith("explain")
