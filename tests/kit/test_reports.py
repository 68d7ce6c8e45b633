import json

import pytest

from attnreg import ConfigError, Registry, kit
from tests.kit.broken import StaleHostLengths, registry_with
from tests.support.cli import run_command


@pytest.fixture(scope="module")
def report():
    registry = registry_with(StaleHostLengths)
    return kit.check("subject", registry=registry, device="cpu", only=["report", "head_64"])


@pytest.fixture
def command(capsys):
    def run(arguments):
        return run_command(capsys, "check", *arguments.split())

    return run


def test_a_report_round_trips(report):
    assert kit.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record.update(schema=2), "it has schema 2"),
        (lambda record: record.pop("ran_on"), "lacks the key 'ran_on'"),
        (lambda record: record.update(ran_on="trust"), "not a valid RanOn"),
        (lambda record: record["device"].update(name=7), "list of strings"),
        (lambda record: record["results"][1].update(status="passed"), "marked 'passed'"),
        (lambda record: record.update(results=[7]), "TypeError"),
    ],
)
def test_a_damaged_report_is_refused(report, damage, message):
    record = json.loads(report.to_json())
    damage(record)
    with pytest.raises(ConfigError, match=message):
        kit.Report.from_json(json.dumps(record))


def test_the_command_prints_only_the_report_as_json(command):
    status, out, err = command("Reference --device cpu --case sliding --case mla --json")
    report = kit.Report.from_json(out)
    assert (status, report.passed, report.ran_on) == (0, True, "recorded driver")
    assert [result.case for result in report.results] == ["sliding", "mla"]
    assert "sliding: passed" in err


def test_the_command_exits_1_on_a_failure(command, monkeypatch):
    monkeypatch.setattr(Registry, "discover", lambda: registry_with(StaleHostLengths))
    status, out, _ = command("subject --device cpu --case head_64")
    assert status == 1
    assert all(words in out for words in ("check replay:", "smallest batch:", "likely cause:"))


def test_the_command_exits_2_when_nothing_can_run(command):
    status, out, err = command("ascend_fia --device cpu --json")
    assert (status, json.loads(out)["status"]) == (2, "not run")
    assert "ascend_fia was not run: runs on npu, not on cpu" in err


def test_the_command_exits_2_for_an_unknown_backend(command):
    status, out, err = command("nonesuch --json")
    assert (status, out) == (2, "")
    assert "unknown backend 'nonesuch'" in err


def test_the_command_lists_the_cases_of_a_device_that_is_not_here(command):
    status, out, _ = command("triton --device h100 --list")
    assert status == 0
    assert {"decode", "wide_window", "mla"} < {*out.split()}
