"""The Triton kernels, compiled, under CUDA graphs."""

import pytest

from attnreg import Device, Latent
from tests.backends.triton_cases import SPECS, heads
from tests.support.toy import Engine

CASES = {
    **{name: (spec, "bfloat16") for name, spec in SPECS.items()},
    "llama": (heads(32, 8, 128), "float16"),
    "float32": (heads(9, 3, 64), "float32"),
    "deepseek": (heads(128, 128, 192, latent=Latent(512, 64)), "bfloat16"),
}


@pytest.mark.parametrize(("spec", "dtype"), CASES.values(), ids=CASES)
def test_long_and_short_requests_replay_rightly(spec, dtype):
    limits = {"max_seq_len": 4096, "max_tokens": 1024, "page_size": 16, "mixed_sizes": [640]}
    engine = Engine(
        [spec], device=Device.detect(), backend="triton", mode="FULL", dtype=dtype, **limits
    )
    assert engine.step({"long": 1000, "short": 1}).mode == "NONE"
    assert engine.step({"short": 1, "long": 600, "new": 2}).mode == "FULL"
    assert engine.step({"long": 40, "new": 17}, table="tensor").mode == "FULL"
    assert engine.step({"long": 1, "short": 1, "new": 1}).key.decode


def test_every_tiling_is_built_at_start_up_and_is_right(monkeypatch):
    limits = {"max_seqs": 64, "max_seq_len": 4096, "max_tokens": 4096, "page_size": 16}
    options = {"backend": "triton", "dtype": "bfloat16", "mode": "NONE", **limits}
    engine, compiled = Engine([heads(32, 8, 128)], device=Device.detect(), **options), []
    runtime = pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(runtime, "jit_post_compile_hook", lambda **info: compiled.append(info))
    engine.step({0: 3500, **dict.fromkeys(range(1, 64), 3)})
    engine.step(dict.fromkeys(range(1, 12), 300))
    engine.step({0: 40})
    for requests in (1, 20, 64):
        engine.step(dict.fromkeys(range(requests), 1))
    assert not compiled
