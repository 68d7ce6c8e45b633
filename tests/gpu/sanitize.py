"""The Triton kernels with no graphs, for a memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m tests.gpu.sanitize

Without torch's caching, each tensor is an allocation of its own, so that any overrun shows.
"""

import torch

from attnreg import Device, Runtime
from tests.backends.triton_cases import SPECS, heads
from tests.support.toy import Engine, plan_for

CASES = [heads(32, 8, 128), *(SPECS[name] for name in ("ratio-7-size-96", "window-sinks", "mla"))]
WORK = ({"a": 1700, "b": 1}, {"b": 1, "a": 40, "c": 2}, {"a": 1, "b": 1, "c": 1}, {})


def main():
    for spec in CASES:
        limits = {"max_seq_len": 2048, "max_tokens": 4096, "page_size": 16, "mode": "NONE"}
        engine = Engine(
            [spec], device=Device.detect(), backend="triton", dtype="bfloat16", **limits
        )
        for work in WORK:
            engine.step(work)
        for number in range(6):
            engine.fork("a", number, 1696)
        engine.step(dict.fromkeys(engine.history, 1))
        run_as_under_graphs(engine)
    print(f"{len(CASES)} shapes ran")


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


if __name__ == "__main__":
    main()
