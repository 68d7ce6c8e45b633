"""torch's real cuDNN and FlashAttention kernels, at the sizes that send work to each."""

import time

import pytest
import torch

from attnreg import Device
from attnreg_backends.sdpa import kernels, sizes
from tests.backends.triton_cases import heads
from tests.support.toy import Engine

CASES = {
    "llama": (heads(8, 2, 128), "bfloat16"),
    "one-kv-head-sinks": (heads(7, 1, 64, sinks=True), "float16"),
    "size-256": (heads(2, 2, 256), "bfloat16"),
    "window-size-96": (heads(4, 2, 96, window=1100, sinks=True), "float16"),
    "chunked": (heads(4, 2, 128, window=3500, chunked=True), "float16"),
}


def engine_for(spec, dtype, **options):
    limits = {"max_seq_len": 6144, "max_tokens": 1280, "page_size": 16, "mixed_sizes": [64]}
    return Engine([spec], device=Device.detect(), dtype=dtype, **limits, **options)


@pytest.mark.parametrize(("spec", "dtype"), CASES.values(), ids=CASES)
def test_prompts_with_pasts_and_decodes_are_right(spec, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "GATHER_BYTES", 1)  # so that long contexts take several calls
    engine = engine_for(spec, dtype, backend="sdpa")
    engine.step({"long": 1024, "a": 1, "b": 200})
    engine.step({"a": 1, "long": 1024, "b": 1})
    engine.step({"long": 1100, "a": 30, "b": 1, "c": 5})
    engine.step({"b": 1, "long": 1277, "c": 1}, table="rows")
    engine.step({"long": 1, "a": 1, "b": 1, "c": 1})


@pytest.mark.parametrize("queries", [1, 300])
def test_both_operators_give_the_natural_log_sum_exp_by_head(queries):
    query, keys, values = (
        torch.randn(count, heads, 128, dtype=torch.float16, device="cuda")
        for count, heads in ((2 * queries, 8), (4096, 2), (4096, 2))
    )

    def exact(query, keys):
        keys = keys.double().repeat_interleave(4, 1)
        return torch.einsum("qhd,khd->hqk", query.double(), keys).mul(0.1).logsumexp(-1).float()

    for attend in (kernels.flash, kernels.cudnn):
        lse = attend(query, keys, values, 0.1, False).lse
        torch.testing.assert_close(lse, exact(query, keys), atol=1e-2, rtol=0)
    lists = [0, queries, 2 * queries], [3, 3000, 4096], [2900, 17]
    offsets = (torch.tensor(each, dtype=torch.int32, device="cuda") for each in lists)
    packing = kernels.Packing(*offsets, queries, 2900)
    lse = kernels.flash(query, keys, values, 0.1, False, packing=packing).lse
    expected = [exact(query[:queries], keys[3:2903]), exact(query[queries:], keys[3000:3017])]
    torch.testing.assert_close(lse, torch.cat(expected, 1), atol=1e-2, rtol=0)


def test_new_lengths_cost_no_more_than_those_seen_before():
    engine = engine_for(*CASES["llama"], backend="triton", prefill_backend="sdpa")

    def seconds(length):
        batch, x, _ = engine.schedule({"prompt": length})
        torch.cuda.synchronize()
        start = time.perf_counter()
        engine.runner.run(batch, x=x)
        engine.finish("prompt")
        return time.perf_counter() - start

    lengths = range(1030, 1280, 25)
    first, again = ([seconds(length) for length in lengths] for _ in range(2))
    assert sum(first[1:]) < 2 * sum(again[1:]) + 0.02
