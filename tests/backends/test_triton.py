"""The kernels in Triton's interpreter."""

import pytest
import torch

from attnreg import AttentionSpec, Batch, Cache, Runner, TokenInput, attention
from tests.backends.triton_cases import SPECS
from tests.support.toy import Engine, plan_for

pytest.importorskip("triton", minversion="3.7")

LIMITS = {"backend": "triton", "max_seq_len": 256, "max_tokens": 160, "max_seqs": 3}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_prefill_mixed_and_decode_replay_rightly(spec):
    sizes = {"mixed_sizes": [40], "decode_sizes": [3]}
    engine = Engine([spec], mode="FULL", page_size=6, **sizes, **LIMITS)
    assert engine.step({"long": 120, "short": 1}).mode == "NONE"
    assert engine.step({"short": 1, "long": 33, "new": 2}).mode == "FULL"
    assert engine.step({"long": 1, "short": 1}).key.decode


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_drafts_that_straddle_two_parts_are_written_and_seen(dtype):
    engine = Engine([SPECS["mha"]], speculative_tokens=2, mixed_sizes=[8], dtype=dtype, **LIMITS)
    engine.step({"a": 62})
    for _ in range(2):
        assert engine.step({"a": 3}).key.decode
    assert engine.step({"a": 1, "b": 6}).mode == "PIECEWISE"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_is_rounded_up_to_the_next_power_of_two(dtype):
    spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=16)
    plan = plan_for([spec], backend="triton", kv_dtype=dtype, mode="NONE")
    cache = Cache.allocate(plan, 1)
    x = torch.tensor([7.99, 31.7, -127.3, 0.3]).repeat(1, 1, 4)
    inputs = {"x": TokenInput(torch.float32, (1, 16))}

    def model(positions, x):
        return attention(x, x, x, layer=0)

    with Runner(plan, model, cache, inputs=inputs) as runner:
        runner.run(Batch([1], [0], [[0]]), x=x)
    assert torch.equal(cache.kv[0].keys[0, :1].float(), x.to(dtype).float())


@pytest.mark.parametrize(("name", "drafts"), [("cap-temperature", 0), ("mha", 2)])
def test_requests_that_share_a_prefix_read_it_together(name, drafts):
    limits = {**LIMITS, "max_seqs": 5, "page_size": 8, "speculative_tokens": drafts}
    engine = Engine([SPECS[name]], mode="NONE", **limits)
    engine.step({"a": 100, "alone": 9})
    for other, tokens in (("b", 96), ("c", 80)):
        engine.fork("a", other, tokens)
    engine.step(dict.fromkeys(("b", "alone", "a", "c"), 1 + drafts))
