"""Running the manual's samples and examples as a reader would."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
ENGINES = ["padded_batches.py", "own_graphs.py", "small_engine.py", "eagle.py"]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def samples(page):
    """A page's Python blocks, but for those that list a file under its `name`:."""
    return re.findall(r"(?<!\.py`:\n\n)```python\n(.*?)```", read(page), re.DOTALL)


def run_script(path):
    """Run it as `python path` would, and return its globals."""
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        return runpy.run_path(str(path), run_name="__main__")


def run_samples(page, folder):
    """Run a page's samples in order, from a file, as torch's compiler needs their source."""
    (script := folder / "samples.py").write_text("\n".join(samples(page)), encoding="utf-8")
    return run_script(script)
