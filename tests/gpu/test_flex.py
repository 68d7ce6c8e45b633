"""FlexAttention, compiled, under CUDA graphs."""

import pytest
import torch

from attnreg import Device
from tests.backends.triton_cases import heads
from tests.support.toy import Engine

CASES = {
    "llama": (heads(32, 8, 128), "bfloat16"),
    "mha-window-cap": (heads(2, 2, 64, window=70, soft_cap=2.0), "float16"),
    "ratio-21-size-96": (heads(21, 1, 96, window=48, chunked=True), "float32"),
}


@pytest.mark.parametrize(("spec", "dtype"), CASES.values(), ids=CASES)
def test_steps_are_right_and_compile_nothing(spec, dtype):
    limits = {"max_seq_len": 4096, "max_tokens": 1024, "page_size": 32, "mixed_sizes": [640]}
    engine = Engine(
        [spec, spec], device=Device.detect(), backend="flex", mode="FULL", dtype=dtype, **limits
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        assert engine.step({"long": 1000, "short": 1}).mode == "NONE"
        assert engine.step({"short": 1, "long": 600, "new": 2}).mode == "FULL"
        assert engine.step({"long": 40, "new": 17}, table="tensor").mode == "FULL"
        assert engine.step({"long": 1, "short": 1, "new": 1}).key.decode
