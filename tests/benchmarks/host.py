"""The cases that time the host's share of a step."""

import contextlib
import dataclasses
import statistics

import numpy as np
import torch

import attnreg
from tests.benchmarks import peers
from tests.benchmarks.batches import GQA, Shape
from tests.benchmarks.timing import check_close, host_us
from tests.benchmarks.workload import MAX_SEQ_LEN, Workload
from tests.support.toy import dense_attention

ROUNDS = 9
# Any code takes the host longer after a longer wait, as its caches cool. So steps whose device
# times differ are compared at one pace, which is slower than the device's.
PERIOD = 0.004
PLANNED = Shape(((1, 1024),) * 64)


@contextlib.contextmanager
def decode_step(requests=64, context=1024, groups=1, resident=True):
    """A whole decode step of a model with one layer a group, from the batch to the result."""
    config = attnreg.Config(
        backend="triton",
        mode="FULL_DECODE_ONLY",
        max_seqs=requests,
        max_seq_len=MAX_SEQ_LEN,
        decode_sizes=[requests],
    )
    specs = [dataclasses.replace(GQA, window=window) for window in (4096, 1024)][: groups - 1]
    plan = attnreg.resolve([*specs, GQA], config)
    embedding = torch.randn(1000, 48, 128, dtype=torch.bfloat16, device="cuda")

    def forward(positions, token_ids):
        qkv = embedding[token_ids].split([32, 8, 8], dim=1)
        return [attnreg.attention(*qkv, layer=layer) for layer in range(groups)][-1]

    generator, pages = np.random.default_rng(0), context // plan.page_size
    table = np.zeros((requests, MAX_SEQ_LEN // plan.page_size), np.int32)
    table[:, :pages] = generator.permutation(requests * pages).reshape(-1, pages)
    cache, rows, tables = attnreg.Cache.allocate(plan, requests * pages), None, table
    if resident:
        rows = generator.permutation(requests).astype(np.int32)
        tables = {group: torch.from_numpy(table).cuda() for group in range(groups)}
        tables = tables if groups > 1 else tables[0]
    stored = [each.normal_() for each in (cache.kv[groups - 1].keys, cache.kv[groups - 1].values)]
    new, computed = np.ones(requests, np.int32), np.full(requests, context - 1, np.int32)
    token_ids = torch.randint(1000, (requests,), device="cuda")
    inputs = {"token_ids": attnreg.TokenInput(torch.int64)}
    with attnreg.Runner(plan, forward, cache, inputs=inputs) as runner:

        def step():
            return runner.run(attnreg.Batch(new, computed, tables, rows=rows), token_ids=token_ids)

        out, own = step(), table[rows[-1] if resident else -1, :pages].tolist()
        key, value = (each[own].flatten(0, 1).float() for each in stored)
        query = embedding[token_ids[-1:], :32].float()
        check_close("the step", out[-1:], dense_attention(GQA, query, key, value), 1e-2)
        yield step


def race(ours, peer, name, period=0):
    """The two take turns, since a host's speed drifts."""
    times = [(host_us(ours, 100, period), host_us(peer, 100, period)) for _ in range(ROUNDS)]
    ours_us, peer_us = map(statistics.median, zip(*times, strict=True))
    return {"ours_us": ours_us, "peer_us": peer_us, "peer": name}


def against_fast_plan():
    with decode_step() as step:
        return race(step, peers.fast_decode_plan(Workload(PLANNED, 1)), "fast_decode_plan")


def against_plan():
    with decode_step(resident=False) as step:
        return race(step, peers.decode_wrapper(Workload(PLANNED, 1))[1], "decode plan()")


def against_ourselves(**changes):
    with decode_step() as plain, decode_step(**changes) as step:
        return race(step, plain, "host-64", PERIOD)


CASES = {
    "host-64": against_fast_plan,
    "host-64-long": lambda: against_ourselves(context=32_768, groups=3),
    "host-1024": lambda: against_ourselves(requests=1024),
    "host-64-array": against_plan,
}
