"""The tutorial's plugin, installed as a stranger's would be."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnreg
from tests.support.cli import run_command

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "plugins" / "attnreg-example"
TUTORIAL = (ROOT / "docs" / "writing-a-backend.md").read_text()
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": None,
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("example")
    source = shutil.copytree(PROJECT, scratch / "source")  # pip builds in the folder it is given
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", scratch / "site"]
    subprocess.run([*install, source], check=True)
    return scratch / "site"


@pytest.fixture
def command(site, monkeypatch, capsys):
    monkeypatch.syspath_prepend(site)

    def run(*arguments, status=0):
        code, out, err = run_command(capsys, *arguments, "--json")
        assert code == status, out + err
        return json.loads(out)

    return run


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    return tmp_path / "config.json"


def test_backends_lists_it(command):
    listed = {each["name"]: each for each in command("backends")["backends"]}
    assert listed["example"]["available"]
    assert listed["example"]["origin"] == "attnreg_example (attnreg-example)"


def test_it_passes_the_kit_and_the_matrix_then_shows_it_verified(command, tmp_path):
    report = command("check", "example", "--device", "cpu")
    assert {result["status"] for result in report["results"]} == {"passed"}
    (tmp_path / "example.json").write_text(json.dumps(report))

    cells = command("matrix", "--reports", tmp_path)["cells"]
    verified = {
        (cell["backend"], cell["device"], cell["situation"], cell["support"])
        for cell in cells
        if cell["evidence"] == "verified"
    }
    situations = ("decode", "speculative", "sliding")
    assert verified == {("example", "cpu", each, "UNIFORM_BATCH") for each in situations}
    assert "example" not in {cell["backend"] for cell in command("matrix", "--built-in")["cells"]}


def test_explain_plans_with_it(command, model):
    plan = command("explain", model, "--backend", "example", "--device", "h100", "--mode", "full")
    assert (plan["groups"][0]["backend"], plan["mode"]) == ("example", "FULL_AND_PIECEWISE")


def test_it_generates_what_reference_does(command, model):
    arguments = ["generate", model, "Hi", "A longer one", "--random-weights", "--device", "cpu"]
    ours, reference = (
        command(*arguments, "--max-new-tokens", 6, "--backend", name)
        for name in ("example", "reference")
    )
    assert (ours["backends"], ours["steps"]["FULL"]) == (["example"], 5)
    assert ours["token_ids"] == reference["token_ids"]


def test_its_own_suite_runs_the_kit(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    suite = {}
    exec((PROJECT / "test_conformance.py").read_text(), suite)
    _, cases = suite["test_conformance"].pytestmark[0].args
    suite["test_conformance"](cases[1])
    assert [case.name for case in cases[:2]] == ["report", "decode"]


def test_it_uses_only_public_names():
    trees = [ast.parse(file.read_text()) for file in PROJECT.glob("attnreg_example/*.py")]
    imports = [
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)
    ]
    ours = [node for node in imports if node.module.partition(".")[0] == "attnreg"]
    assert {node.module for node in ours} == {"attnreg"}
    assert {alias.name for node in ours for alias in node.names} <= {*attnreg.__all__}


def test_the_tutorial_shows_every_file_as_it_is():
    shown = dict(re.findall(r"`([\w/.]+)`:\n\n```(?:python|toml)\n(.*?)```", TUTORIAL, re.DOTALL))
    files = ["pyproject.toml", "attnreg_example/__init__.py", "attnreg_example/backend.py"]
    assert shown == {name: (PROJECT / name).read_text() for name in (*files, "test_conformance.py")}


def test_the_tutorial_s_mistake_gives_the_failure_that_it_prints(command, monkeypatch):
    from attnreg_example import backend

    right, wrong = re.search(r"```diff\n-(.*)\n\+(.*)\n```", TUTORIAL).groups()
    broken = {"__name__": backend.__name__}
    exec(Path(backend.__file__).read_text().replace(right, wrong), broken)
    monkeypatch.setattr(backend, "ExampleBackend", broken["ExampleBackend"])
    report = command("check", "example", "--device", "cpu", "--case", "decode", status=1)
    assert str(attnreg.kit.Report.from_json(json.dumps(report))) in TUTORIAL
