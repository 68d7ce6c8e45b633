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
