"""graph-modes.csv holds vLLM 0.35.0's answer to each resolver input."""

import csv
from pathlib import Path

import pytest

import attnreg
from attnreg import GraphMode, GraphSupport, Support, resolve_mode
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, plan_for

ROWS = list(csv.DictReader(Path(__file__).with_name("graph-modes.csv").read_text().splitlines()))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row.values()))
def test_the_mode_is_vllms_or_the_best_that_works(row):
    requested, support = GraphMode[row["requested"]], GraphSupport[row["support"]]
    query_len, piecewise = int(row["query_len"]), row["piecewise"] == "true"
    expected = row["vllm_0_35_0"].replace("error", "PIECEWISE" if piecewise else "NONE")
    assert resolve_mode(requested, support, query_len=query_len, piecewise=piecewise) == expected

    registry = registry_of(make_plugin("only", Support(support, "because")))
    options = {"mode": requested, "speculative_tokens": query_len - 1, "piecewise": piecewise}
    plan = plan_for([FULL], registry, **options)
    assert plan.mode == expected
    assert bool(plan.downgrades) == (expected != requested)
    if plan.downgrades:
        with pytest.raises(attnreg.PlanError, match=f"downgraded to {expected}"):
            plan_for([FULL], registry, strict=True, **options)
    else:
        assert plan_for([FULL], registry, strict=True, **options).mode == expected


def test_levels_are_ordered():
    names = [level.name for level in sorted(GraphSupport)]
    assert names == ["NEVER", "UNIFORM_SINGLE_TOKEN_DECODE", "UNIFORM_BATCH", "ALWAYS"]


def test_names_are_read_in_any_case():
    assert resolve_mode("full", "Uniform-Batch") is GraphMode.FULL_AND_PIECEWISE
    with pytest.raises(attnreg.ConfigError, match="did you mean PIECEWISE"):
        resolve_mode("peicewise", "always")
