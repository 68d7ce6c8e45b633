"""`attnreg.bench` with the device's clock."""

import attnreg
from attnreg import AttentionSpec, Config
from attnreg.bench import measure

SPEC = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
BEST_BYTES_A_MICROSECOND = 10e6  # above any GPU's memory bandwidth


def test_times_follow_the_work_and_choose_the_kernel():
    config = Config(max_seqs=64, max_seq_len=4096)
    measured = measure([SPEC] * 4, config, backends=["triton", "reference"])
    assert not measured.untimed
    us = {each.case: each.us for each in measured.results if each.backend == "triton"}
    assert us["decode-batch"] > 5 * us["decode-one"]
    assert (
        us["decode-batch"] > 64 * 2048 * SPEC.bytes_per_token("bfloat16") / BEST_BYTES_A_MICROSECOND
    )
    (group,) = attnreg.resolve([SPEC] * 4, config, measurements=measured).groups
    assert (group.backend, group.measured) == ("triton", True)
