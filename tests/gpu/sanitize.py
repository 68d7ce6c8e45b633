"""The Triton kernels with no graphs, for a memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m tests.gpu.sanitize

Without torch's caching, each tensor is an allocation of its own, so that any overrun shows.
Name cases as arguments to run only those.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from attnreg import Indexer, Latent, Runtime
from tests.backends.triton_cases import SPECS, heads
from tests.support import features, recurrent, speculation
from tests.support.toy import Engine, plan_for

OPTIONS = {"device": "cuda", "dtype": "bfloat16", "mode": "NONE"}
PAGED = {**OPTIONS, "backend": "triton", "max_seq_len": 2048, "max_tokens": 4096, "page_size": 16}
WORK = ({"a": 1700, "b": 1}, {"b": 1, "a": 40, "c": 800}, {"a": 1, "b": 1, "c": 1}, {})
LLAMA = heads(32, 8, 128)
MLA = heads(16, 16, 192, latent=Latent(512, 64))
SPARSE = replace(MLA, indexer=Indexer(num_heads=64, head_dim=128, top_k=256))


def attention(spec):
    engine = Engine([spec], **PAGED, max_seqs=16)
    for work in WORK:
        engine.step(work)
    for number in range(6):
        engine.fork("a", number, 1696)
    engine.step(dict.fromkeys(engine.history, 1))
    run_as_under_graphs(engine)


def run_as_under_graphs(engine):
    """Graphs need the caching allocator, but their padded grids can be launched without them."""
    plan = plan_for(engine.model.specs, **{**vars(engine.plan.config), "mode": "FULL"})
    runtime = Runtime(plan, engine.cache)
    for work in ({"a": 1, "b": 1, "c": 1}, {"a": 33, "b": 1}):
        batch, x, histories = engine.schedule(work)
        step = runtime.prepare(batch)
        padded = torch.nn.functional.pad(x, (0, 0, 0, step.padded_tokens - len(x)))
        runtime.load(step)
        with runtime.forward(step):
            out = engine.model(runtime.positions(step), padded)
        engine.expect(out[: len(x)], histories)


def with_features(spec, **options):
    features.Engine([spec], **PAGED, lse=True, **options).serve(*WORK[:-1])


def trees():
    speculation.speculate(Engine([LLAMA], **PAGED, speculative_tokens=7, tree_drafts=True))


def state(recurrence):
    engine = recurrent.Engine(recurrence, **OPTIONS, speculative_tokens=3)
    engine.step({0: 131, 3: 5, 1: 1})
    engine.step({3: 4, 1: 4})
    engine.reject(3, 2)
    engine.step({1: 1, 3: 67})


CASES = {
    "llama": partial(attention, LLAMA),
    **{
        name: partial(attention, SPECS[name]) for name in ("ratio-7-size-96", "window-sinks", "mla")
    },
    "fp8": partial(with_features, LLAMA, kv_dtype="fp8"),
    "expanded": partial(with_features, MLA),
    "sparse": partial(with_features, SPARSE),
    "trees": trees,
    **{name: partial(state, each) for name, each in recurrent.PUBLISHED.items()},
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        CASES[name]()
        print(f"{name} ran")
