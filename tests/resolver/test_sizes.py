import itertools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attnreg
from attnreg import AttentionSpec
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, plan_for

REGISTRY = registry_of(make_plugin("any"))


def sized(layers=(FULL,), **options):
    defaults = {"device": "h100", "max_tokens": None, "max_seq_len": 8192}
    return plan_for(layers, REGISTRY, **{**defaults, **options})


def test_given_decode_sizes_become_whole_requests():
    plan = sized(speculative_tokens=2, decode_sizes=[1, 2, 4, 8], max_seqs=5)
    assert plan.decode_sizes == (3, 6, 9, 15)


@pytest.mark.parametrize(("max_seqs", "drafts", "largest"), [(6, 6, 42), (12, 0, 12)])
def test_the_largest_batch_is_captured(max_seqs, drafts, largest):
    assert sized(max_seqs=max_seqs, speculative_tokens=drafts).decode_sizes[-1] == largest


@given(st.integers(1, 5000), st.integers(0, 9), st.none() | st.integers(10, 20_000))
def test_default_sizes_cover_every_decode_with_little_padding(max_seqs, drafts, max_tokens):
    plan = sized(max_seqs=max_seqs, speculative_tokens=drafts, max_tokens=max_tokens)
    query_len = 1 + drafts
    assert all(size % query_len == 0 for size in plan.decode_sizes)
    most = min(max_seqs, (max_tokens or 10**9) // query_len)
    assert plan.decode_sizes[-1] == most * query_len <= plan.mixed_sizes[-1]
    assert all(b <= 1.25 * a for a, b in itertools.pairwise(plan.mixed_sizes) if a >= 32)


def test_sizes_past_the_limits_are_cut_with_a_warning():
    plan = sized(mixed_sizes=[8, 999], max_tokens=100)
    assert plan.mixed_sizes == (8, 100)
    assert "mixed_sizes above 100" in plan.warnings[0]


@pytest.mark.parametrize("variants", [(), ("lora",)])
def test_sizes_are_thinned_to_the_devices_graph_budget(variants):
    plan = sized([FULL] * 94, device="ascend-910b", max_seqs=256, variants=variants)
    graphs = (len(plan.decode_sizes) + 95 * len(plan.mixed_sizes)) * (1 + len(variants))
    assert 1500 < graphs <= 1800
    assert (plan.decode_sizes[-1], plan.mixed_sizes[-1]) == (256, 2048)
    assert "thinned" in plan.warnings[0]


def test_piecewise_is_given_up_when_one_size_is_over_the_budget():
    plan = sized([FULL] * 1900, device="ascend-910b")
    assert plan.mode == "FULL_DECODE_ONLY"
    assert "1901 graphs" in plan.downgrades[0].reason


def test_resolving_scales_no_worse_than_linearly():
    registry = attnreg.Registry.discover()

    def seconds(scale):
        """Every layer is a group of its own, which is the worst case."""
        layers = [
            AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, window=64 + layer)
            for layer in range(1000 // scale)
        ]
        start = time.process_time()
        plan_for(layers, registry, device="h100", max_seqs=4096 // scale, max_tokens=None)
        return time.process_time() - start

    # Linear is 10 and quadratic 100; the margin is for a busy machine.
    assert min(seconds(1) for _ in range(3)) < 20 * min(seconds(10) for _ in range(3))
