"""Time attnreg beside its peers on one GPU. Every output is checked before it is timed."""

import argparse
import fnmatch
import gc
import json
import os
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))  # it is run as a script, from anywhere

from tests.benchmarks import host, hybrids, kept, kernels, models, serving, shapes


def topics(race):
    others = {"model": models.CASES, "hybrid": hybrids.CASES, "vllm": serving.CASES}
    return {"step": host.CASES, **race.topics, **others}


def cases_of(race):
    return {name: case for cases in topics(race).values() for name, case in cases.items()}


TOPICS, CASES = topics(kernels.Race()), cases_of(kernels.Race())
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
    parser.add_argument(
        "--seed", type=int, default=0, help="what the random batches are drawn from"
    )
    parser.add_argument(
        "--backend", action="append", default=[], help="also time this one on each layer's batch"
    )
    parser.add_argument("--without", action="append", default=[], help="leave out this peer")
    parser.add_argument(
        "--build", action="store_true", help="first compile the cases' kernels, side by side"
    )
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.cases if not select([pattern])]:
        parser.error(f"no case matches {unknown}; the cases are {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")

    race = kernels.Race(args.seed, args.backend, args.without)
    rows, names, cases = [], select(args.cases), cases_of(race)
    if args.build:
        attempt("the build", lambda: race.build(names, len(os.sched_getaffinity(0))))
    for topic, members in TOPICS.items():
        try:
            for name in filter(members.__contains__, names):
                if row := attempt(name, cases[name]):
                    rows.append({"case": name, **row})
                    print(kernels.summary(name, row))
                    save(args.json, rows)
        finally:
            attempt(f"the end of {topic}", kept.release)
    figures = {}
    if args.figures:
        figures = {name: attempt(name, measure) for name, measure in FIGURES.items()}
        versions = {name: version(name) for name in ("torch", "triton", "transformers")}
        save(args.figures, {"device": torch.cuda.get_device_name(), **versions, **figures})
    sys.exit(len(rows) < len(names) or None in figures.values())


if __name__ == "__main__":
    main()
