"""The kernels in Triton's interpreter."""

import pytest

from tests.backends.triton_cases import SPECS
from tests.support.toy import Engine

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
