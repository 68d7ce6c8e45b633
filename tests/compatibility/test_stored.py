"""Files that a release wrote open, whole, in every later one. Never regenerate them."""

import json
from pathlib import Path

import pytest

from attnreg import Measurements, Plan, kit

HERE = Path(__file__).parent
STORED = [
    *((Plan, path) for path in sorted(HERE.glob("plans/*.json"))),
    *((kit.Report, path) for path in sorted(HERE.glob("reports/*.json"))),
    *((Measurements, path) for path in sorted(HERE.glob("measurements/*.json"))),
]


def facts(value, path=()):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {fact for key, item in items for fact in facts(item, (*path, key))}
    return set() if path == ("schema",) else {(path, json.dumps(value))}


@pytest.mark.parametrize(("kind", "path"), STORED, ids=[path.name for _, path in STORED])
def test_nothing_in_a_stored_file_is_lost(kind, path):
    rewritten = kind.from_json(path.read_bytes()).to_json()
    assert facts(json.loads(path.read_bytes())) <= facts(json.loads(rewritten))


def test_a_stored_plan_means_what_it_did():
    plan = Plan.from_json((HERE / "plans/schema-1.json").read_bytes())
    assert (plan.config.mode, plan.mode) == ("FULL", "PIECEWISE")
    assert "state" in [downgrade.backend for downgrade in plan.downgrades]
    kinds = [group.spec.kind for group in plan.groups]
    assert kinds == ["full", "sliding", "state", "chunked", "mla"]


def test_a_stored_failure_keeps_its_batch():
    report = kit.Report.from_json((HERE / "reports/schema-1-failed.json").read_bytes())
    assert (report.status, report.failures[0].check) == ("failed", "replay")
    assert report.failures[0].query_lens == (1,)
