import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from attnreg import Device, GraphSupport, Refusal, Registry, Support
from attnreg.kit import Failure, RanOn, Report, Result
from tests.support.cli import run_command
from tests.support.plugins import make_plugin

ROOT = Path(__file__).parents[2]
H100 = Device(
    name="NVIDIA H100 80GB HBM3", platform="cuda", capability=90, sm_count=132, detected=True
)
FAULT = Failure("replay", "wrong", "stale")


def report_of(config, spec):
    if config.device.capability < 90:
        return Refusal("needs SM90", "and more besides")
    return Support(GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE, "one token only")


@pytest.fixture
def plugins(monkeypatch):
    installed = [make_plugin("mine", report_of, kinds=["full", "sliding"], features=["sinks"])]
    monkeypatch.setattr(Registry, "discover", lambda: Registry(installed))
    return installed


@pytest.fixture
def matrix(tmp_path, monkeypatch, capsys, plugins):
    monkeypatch.chdir(tmp_path)

    def run(options=""):
        return run_command(capsys, "matrix", *options.split())

    return run


@pytest.fixture
def cells(matrix):
    def run(options=""):
        status, out, err = matrix(f"--json {options}")
        assert status == 0, err
        return {(cell["device"], cell["situation"]): cell for cell in json.loads(out)["cells"]}

    return run


def result(situation, **changes):
    fields = {"case": str(situation), "situation": situation, "level": GraphSupport.ALWAYS}
    return Result(**{**fields, **changes})


def save(name, *results, **changes):
    report = Report(
        backend="mine",
        device=H100,
        ran_on=RanOn.HARDWARE,
        libraries={"torch": "2.11.0"},
        thorough=False,
        results=results,
    )
    Path("docs/verified").mkdir(parents=True, exist_ok=True)
    Path("docs/verified", name).write_text(replace(report, **changes).to_json())


def beyond_declared(cells):
    shown = {key: cell["evidence"] for key, cell in cells.items()}
    return {key: each for key, each in shown.items() if each not in (None, "declared")}


def test_cells_give_the_level_the_mode_and_the_reasons(cells):
    found = {key: (c["support"], c["mode"], c["notes"]) for key, c in cells().items()}
    level = "UNIFORM_SINGLE_TOKEN_DECODE"
    assert found["h100", "decode"] == (level, "FULL_AND_PIECEWISE", ["one token only"])
    assert found["h100", "speculative"] == (level, "PIECEWISE", ["one token only"])
    assert found["h100", "soft_cap"] == (None, None, ["does not support soft_cap"])
    assert found["a100", "sinks"] == (None, None, ["needs SM90", "and more besides"])
    assert beyond_declared(cells()) == {}


def test_a_cell_is_verified_by_a_pass_in_its_situation_on_its_device(cells, matrix):
    save("one.json", result("decode"), result("sinks", not_run="no kernel"))
    save("two.json", result("sliding"), result("soft_cap"))
    save("other.json", result("speculative"), backend="another")
    assert beyond_declared(cells()) == {
        ("h100", "decode"): "verified",
        ("h100", "sliding"): "verified",
    }
    assert cells()["h100", "sliding"]["reports"] == ["two.json"]
    assert "| one.json | mine | NVIDIA H100 80GB HBM3 | hardware | torch 2.11.0 |" in matrix()[1]


def test_a_pass_at_a_lower_level_verifies_nothing(cells):
    save("old.json", result("decode", level=GraphSupport.NEVER))
    assert beyond_declared(cells()) == {}


def test_a_double_verifies_nothing(cells, matrix):
    save("double.json", result("decode"), device=Device.named("b200"), ran_on=RanOn.DOUBLE)
    assert beyond_declared(cells()) == {("b200", "decode"): "double"}
    assert "| b200 | `UNIFORM_SINGLE_TOKEN_DECODE`, double only |" in matrix()[1]


def test_a_failure_outweighs_a_pass(cells):
    save("good.json", result("decode"), result("sliding"))
    save("bad.json", result("decode", failure=FAULT))
    assert beyond_declared(cells()) == {
        ("h100", "decode"): "failed",
        ("h100", "sliding"): "verified",
    }
    save("impure.json", result(None, failure=FAULT))
    assert set(beyond_declared(cells()).values()) == {"failed"}


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA H1000"])
def test_a_device_without_a_name_here_gets_a_row_of_its_own(cells, name):
    save("other.json", result("decode"), device=replace(H100, name=name))
    assert beyond_declared(cells()) == {(name, "decode"): "verified"}


def test_a_latent_backend_s_plain_case_verifies_mla(cells, plugins):
    plugins[0] = make_plugin("mine", kinds=["mla"])
    save("latent.json", result("decode"))
    assert set(beyond_declared(cells())) == {("h100", "decode"), ("h100", "mla")}


def test_reports_can_come_from_elsewhere_and_devices_can_be_chosen(cells):
    save("one.json", result("decode"))
    Path("docs/verified").rename("saved")
    found = cells("--reports saved --device H100")
    assert beyond_declared(found) == {("h100", "decode"): "verified"}
    assert {device for device, _ in found} == {"h100"}


def test_a_plugin_whose_report_raises_is_shown_with_the_cause(cells, plugins):
    plugins[0] = make_plugin("mine", lambda config, spec: 1 / 0)
    assert "ZeroDivisionError" in cells()["h100", "decode"]["notes"][0]


def test_a_plugin_s_words_stay_text(matrix, plugins):
    words = "a|b <img src=x> [c](d) _e_ f_g\n# h \x1b[2J"
    plugins[0] = make_plugin("mine", Support(reason=words), summary=words)
    escaped = r"a\|b \<img src=x\> \[c\](d) \_e\_ f_g \# h \\x1b\[2J"
    assert matrix()[1].count(escaped) == 2


@pytest.mark.parametrize(("file", "options"), [("copy.md", ""), ("copy.json", "--json")])
def test_check_finds_a_stale_copy(matrix, file, options):
    Path(file).write_text(matrix(options)[1])
    assert matrix(f"--check {file}")[0] == 0
    save("new.json", result("decode"))
    status, out, err = matrix(f"--check {file} --json")
    assert (status, json.loads(out)["stale"]) == (1, True)
    assert f"{file} differs" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--check absent.md", "cannot read absent.md"),
        ("--reports absent", "cannot read absent"),
        ("--reports junk.json", "junk.json is not a check report"),
        ("--backend mien", "did you mean mine"),
        ("--device tpu", "unknown device"),
    ],
)
def test_bad_input_exits_2(matrix, options, cause):
    Path("junk.json").write_bytes(b"\xff{")
    status, out, err = matrix(options)
    assert (status, out) == (2, "")
    assert cause in err


def test_the_project_s_matrix_is_up_to_date_and_loads_no_torch():
    program = "import sys; sys.modules['torch'] = None; from attnreg._cli import main; main()"
    arguments = ["matrix", "--built-in", "--check", "docs/support-matrix.md"]
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
