"""Time attnreg beside its peers on one GPU. Every output is checked before it is timed."""

import argparse
import fnmatch
import gc
import json
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))  # it is run as a script, from anywhere

from tests.benchmarks import host, hybrids, kernels, models, serving, shapes

TOPICS = {
    "step": host.CASES,
    "kernel": kernels.CASES,
    "model": models.CASES,
    "hybrid": hybrids.CASES,
    "vllm": serving.CASES,
}
CASES = {name: case for cases in TOPICS.values() for name, case in cases.items()}
FIGURES = {
    "shapes": shapes.other_shapes,
    "capture": models.capture_costs,
}


def select(patterns):
    return [
        name
        for topic, cases in TOPICS.items()
        for name in cases
        if any(each == topic or fnmatch.fnmatch(name, each) for each in patterns)
    ]


def attempt(name, measure):
    """One broken case does not cost the others their results."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return measure()
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return None


def save(path, results):
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names, patterns or topics")
    parser.add_argument("--json", type=Path, help="write the cases' times here")
    parser.add_argument("--figures", type=Path, help="also measure what has no peer, and write it")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.cases if not select([pattern])]:
        parser.error(f"no case matches {unknown}; the cases are {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")

    rows, names = [], select(args.cases)
    for name in names:
        if row := attempt(name, CASES[name]):
            rows.append({"case": name, **row})
            ours, peer = row["ours_us"], row["peer_us"]
            print(f"{name:20}{ours:12.1f} us {peer:12.1f} us {peer / ours:6.2f}x  {row['peer']}")
            save(args.json, rows)
    figures = {}
    if args.figures:
        figures = {name: attempt(name, measure) for name, measure in FIGURES.items()}
        versions = {name: version(name) for name in ("torch", "triton", "transformers")}
        save(args.figures, {"device": torch.cuda.get_device_name(), **versions, **figures})
    sys.exit(len(rows) < len(names) or None in figures.values())


if __name__ == "__main__":
    main()
