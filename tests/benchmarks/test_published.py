import json

from tests.benchmarks import run
from tests.benchmarks.publish import CASES, SAVED, published


def test_the_manual_shows_the_saved_results():
    for path, text in published().items():
        assert path.read_text("utf-8") == text, "run: python -m tests.benchmarks.publish"


def test_all_that_a_run_measures_can_be_published_and_nothing_else_is_needed(tmp_path):
    rows = {row["case"]: row for row in json.loads((SAVED / "results.json").read_bytes())}
    made_up = {"ours_us": 40, "peer_us": 20, "peer": "host-64"}
    results = [rows.get(name, {"case": name, **made_up}) for name in run.CASES]
    figures = json.loads((SAVED / "figures.json").read_bytes())
    (tmp_path / "results.json").write_text(json.dumps(results))
    (tmp_path / "figures.json").write_text(json.dumps({key: figures[key] for key in run.FIGURES}))
    page, chart = published(tmp_path).values()
    assert [name for name in run.CASES if f"| `{name}` |" not in page] == []
    assert CASES["step-1"][0] in chart
    assert CASES["host-1024"][0] not in chart  # it has no peer but ourselves
