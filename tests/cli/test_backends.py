import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from attnreg import Registry
from tests.support.cli import run_command
from tests.support.distributions import hide_the_tutorial_s_plugin, write_distribution
from tests.support.plugins import make_plugin


@pytest.fixture
def backends(capsys):
    def run(options=""):
        return run_command(capsys, "backends", *options.split())

    return run


@pytest.fixture
def reasons(backends):
    def run(options=""):
        status, out, err = backends(f"{options} --json")
        assert status == 0, err
        records = json.loads(out)["backends"]
        assert all(each["available"] == (each["reason"] is None) for each in records)
        return {each["name"]: each["reason"] for each in records}

    return run


@pytest.fixture
def install(monkeypatch):
    return lambda *plugins: monkeypatch.setattr(Registry, "discover", lambda: Registry(plugins))


@pytest.mark.parametrize(
    ("device", "running"),
    [
        ("cpu", "flex reference state triton triton_state"),
        ("A100", "flashinfer flashinfer_mla flex reference sdpa state triton triton_state"),
        ("h100", "flashinfer flashinfer_mla flex reference sdpa state triton triton_state trtllm"),
        ("mi300x", "reference state triton"),
        ("max-1550", "reference state"),
        ("sm75", "reference state"),
        ("ascend_910b", "ascend_fia reference state"),
    ],
)
def test_what_runs_on_a_named_device(reasons, monkeypatch, tmp_path, device, running):
    hide_the_tutorial_s_plugin(monkeypatch, tmp_path)
    found = reasons(f"--device {device}")
    assert [name for name, reason in found.items() if reason is None] == running.split()


def test_only_the_detected_device_asks_what_is_installed(reasons, install):
    install(make_plugin("absent", unavailable="its library is missing"))
    assert reasons() == {"absent": "its library is missing"}
    assert reasons("--device h100") == {"absent": None}


def test_a_report_that_prints_and_raises_spoils_nothing(reasons, install):
    def report(config, spec):
        print("chatter")
        raise OSError("no such file")

    install(make_plugin("faulty", report), make_plugin("sound"))
    found = reasons()
    assert "no such file" in found["faulty"]
    assert found["sound"] is None


def test_a_plugin_s_words_stay_text(backends, install):
    install(make_plugin("loud", summary="[red]x[/red]\x1b[2J"))
    status, out, _ = backends()
    assert status == 0
    assert "[red]x[/red]" in out
    assert "\x1b" not in out


def test_a_plugin_that_fails_to_load_is_listed(backends, reasons, tmp_path, monkeypatch):
    (tmp_path / "exits_on_import.py").write_text("raise SystemExit('no licence')")
    write_distribution(tmp_path, "broken", "[attnreg]\nbroken = exits_on_import\n")
    monkeypatch.syspath_prepend(tmp_path)
    failure = "broken failed to load from exits_on_import (broken): SystemExit: no licence"
    assert failure in backends()[1]
    assert [each["name"] for each in json.loads(backends("--json")[1])["failures"]] == ["broken"]
    assert reasons()["reference"] is None


def test_a_mistyped_device_exits_2_with_the_nearest_name():
    command = [sys.executable, "-m", "attnreg", "backends", "--device", "h1000", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: unknown device 'h1000'; did you mean h100?")


def test_what_a_plugin_prints_natively_cannot_spoil_the_json(install, capfd):
    install(make_plugin("noisy", unavailable=lambda: os.write(1, b"building") and None))
    _, out, err = run_command(capfd, "backends", "--json")
    assert [each["name"] for each in json.loads(out)["backends"]] == ["noisy"]
    assert "building" in err


def test_the_version_is_the_installed_one(capsys):
    assert run_command(capsys, "--version")[1] == f"{version('attnreg')}\n"
