"""Long random traffic, with each step prepared while the last one runs."""

import gc
import itertools
import random

import pytest
import torch

from attnreg import Device
from tests.backends.triton_cases import heads
from tests.support.toy import Engine

STEPS, SETTLED = 20_000, 2_000
CUBLAS_WORKSPACES = 72 * 2**20  # torch keeps one for each stream that has multiplied matrices
LIMITS = {"max_seqs": 8, "max_tokens": 256, "max_seq_len": 1024, "page_size": 16}


def traffic(engine):
    """Requests join, prefill in chunks, decode and leave. Some steps are too large for a graph."""
    rng, names, limits = random.Random(0), itertools.count(), {}
    while True:
        for name in [name for name, limit in limits.items() if len(engine.history[name]) >= limit]:
            engine.finish(name)
            del limits[name]
        work = {name: 1 for name in limits if rng.random() < 0.9}
        if engine.free_slots and rng.random() < 0.3:
            limits[name := next(names)], work[name] = rng.randint(1, 800), rng.randint(1, 200)
        elif work and rng.random() < 0.2:
            work[rng.choice(list(work))] = rng.randint(2, 200)
        yield engine.schedule(work, rng.choice(["lists", "array", "tensor"]) if work else "lists")


def memory():
    torch.cuda.synchronize()
    gc.collect()
    return torch.cuda.memory_allocated(), torch.cuda.host_memory_stats()["allocated_bytes.current"]


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_twenty_thousand_steps_stay_right_and_leak_nothing(backend):
    pytest.importorskip(backend)
    before, _ = memory()
    options = {"backend": backend, "dtype": "bfloat16", "mixed_sizes": [16, 128], **LIMITS}
    engine = Engine([heads(8, 2, 128)] * 2, device=Device.detect(), **options)
    runner, scheduled = engine.runner, traffic(engine)

    def run(count):
        ahead = None
        for index in range(count + 1):
            if ahead:
                step, x, histories = ahead
                out = runner.run(step, x=x)
            if index < count:
                batch, *rest = next(scheduled)
                ahead = (runner.prepare(batch), *rest)
            if index and index % 37 == 0:
                engine.expect(out, histories)

    run(SETTLED)
    device, pinned = memory()
    run(STEPS - SETTLED)
    # The generator holds its last batch, which may be larger than the one before.
    assert memory()[0] <= device + 2**16
    assert memory()[1] <= pinned
    assert min(runner.stats.steps.values()) > 500

    runner.close()
    del engine.cache, runner.cache
    assert memory()[0] - before <= CUBLAS_WORKSPACES
