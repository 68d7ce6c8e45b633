import re
import runpy
from pathlib import Path

from tests.compile.support import dynamo_compiles


def test_the_sample_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/compile.md").read_text()
    (sample,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (script := tmp_path / "sample.py").write_text(sample)
    before = dynamo_compiles()
    runpy.run_path(str(script), run_name="__main__")
    assert dynamo_compiles() == before + 1
