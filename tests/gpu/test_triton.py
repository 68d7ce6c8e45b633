"""The Triton kernels, compiled, under CUDA graphs."""

import pytest
import torch

import attnreg
from attnreg import Device, Latent
from tests.backends.triton_cases import SPECS, heads
from tests.support.toy import Engine, plan_for

CASES = {
    **{name: (spec, "bfloat16") for name, spec in SPECS.items()},
    "llama": (heads(32, 8, 128), "float16"),
    "size-512": (heads(4, 1, 512), "bfloat16"),
    "float32": (heads(9, 3, 64), "float32"),
    "deepseek-sharded": (heads(8, 8, 192, latent=Latent(512, 64)), "bfloat16"),
    "deepseek": (heads(128, 128, 192, latent=Latent(512, 64)), "bfloat16"),
}


@pytest.mark.parametrize(("spec", "dtype"), CASES.values(), ids=CASES)
def test_long_and_short_requests_replay_rightly(spec, dtype):
    limits = {"max_seq_len": 4096, "max_tokens": 1024, "page_size": 16, "mixed_sizes": [64, 896]}
    engine = Engine(
        [spec], device=Device.detect(), backend="triton", mode="FULL", dtype=dtype, **limits
    )
    assert engine.step({"long": 1000, "short": 1}).mode == "NONE"
    assert engine.step({"short": 1, "long": 600, "new": 2, "whole": 256}).mode == "FULL"
    assert engine.step({"long": 40, "new": 17}, table="tensor").mode == "FULL"
    assert engine.step(dict.fromkeys(engine.history, 1)).key.decode


@pytest.mark.parametrize("name", ["llama", "ratio-7-size-96", "window-sinks", "size-256"])
def test_prompts_with_no_context_are_stored_whole(name):
    spec, dtype = CASES[name]
    limits = {"max_seq_len": 8192, "max_tokens": 8192, "page_size": 16, "mode": "NONE"}
    engine = Engine([spec], device=Device.detect(), backend="triton", dtype=dtype, **limits)
    # The first has its heads run in sections, and the last is split between programs.
    for prompts in ({0: 4500}, {1: 127, 2: 128, 3: 1, 4: 257}, {5: 1000}):
        engine.step(prompts)
        engine.step(dict.fromkeys(prompts, 1))
        for request in prompts:
            engine.finish(request)


@pytest.mark.parametrize(("drafts", "page_size"), [(0, 16), (3, 1)])
def test_groups_of_requests_read_their_prefixes_together(drafts, page_size):
    limits = {"max_seqs": 48, "max_seq_len": 2048, "page_size": page_size, "decode_sizes": [192]}
    options = {"backend": "triton", "dtype": "bfloat16", "speculative_tokens": drafts, **limits}
    options |= {"max_tokens": 2048, "mode": "FULL_DECODE_ONLY"}
    engine = Engine([heads(32, 8, 128)], device=Device.detect(), **options)
    engine.step({"a": 1500, "b": 500, "alone": 40})
    for number in range(40):
        engine.fork(*(("a", number, 1488) if number % 4 else ("b", number, 480)))
    for _ in range(2):
        assert engine.step(dict.fromkeys(engine.history, 1 + drafts), table="rows").key.decode


def test_what_follows_a_decode_that_splits_nothing_waits_for_it():
    def forward(positions, x):
        out = attnreg.attention(x, x[:, :8], x[:, :8], layer=0)
        return out.clone(), out

    # Equal requests get a program each, and those leave multiprocessors free for what follows.
    requests, pages = 15, 512
    limits = {"max_seqs": 16, "max_seq_len": 16 * pages, "page_size": 16, "decode_sizes": [16]}
    options = {"backend": "triton", "dtype": "bfloat16", "mode": "FULL_DECODE_ONLY", **limits}
    plan = plan_for([heads(32, 8, 128)], device=Device.detect(), **options)
    cache = attnreg.Cache.allocate(plan, requests * pages)
    table = torch.arange(requests * pages).view(requests, pages).tolist()
    batch = attnreg.Batch([1] * requests, [16 * pages - 1] * requests, page_table=table)
    inputs = {"x": attnreg.TokenInput(torch.bfloat16, (32, 128))}
    with attnreg.Runner(plan, forward, cache, inputs=inputs) as runner:
        for _ in range(5):
            x = torch.randn(requests, 32, 128, dtype=torch.bfloat16, device=cache.kv[0].keys.device)
            copy, out = runner.run(batch, x=x)
            assert out.any()
            assert torch.equal(copy, out)


def test_every_tiling_is_built_at_start_up_and_is_right(monkeypatch):
    limits = {"max_seqs": 64, "max_seq_len": 4096, "max_tokens": 4096, "page_size": 16}
    options = {"backend": "triton", "dtype": "bfloat16", "mode": "NONE", **limits}
    engine, compiled = Engine([heads(32, 8, 128)], device=Device.detect(), **options), []
    runtime = pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(runtime, "jit_post_compile_hook", lambda **info: compiled.append(info))
    engine.step({0: 3500, **dict.fromkeys(range(1, 64), 3)})
    engine.step(dict.fromkeys(range(1, 12), 300))
    engine.step({0: 40})
    engine.step({1: 1000, 2: 1})
    for requests in (1, 20, 64):
        engine.step(dict.fromkeys(range(requests), 1))
    assert not compiled
