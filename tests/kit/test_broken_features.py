"""Backends that list a feature and get it wrong."""

import math
from dataclasses import replace

import pytest
import torch

from attnreg import Config, Registry, kit
from attnreg.kit._attention_harness import AttentionHarness
from attnreg.kit._suite import Suite
from attnreg_backends.reference import ReferenceBackend
from attnreg_plugins import reference
from tests.kit.broken import ALWAYS
from tests.support.plugins import make_plugin


def changing(change):
    class Broken(ReferenceBackend):
        def forward_extended(self, metadata, step, call, extras):
            super().forward_extended(metadata, step, call, change(extras))

    return Broken


class LseInBase2(ReferenceBackend):
    def forward_extended(self, metadata, step, call, extras):
        super().forward_extended(metadata, step, call, extras)
        extras.lse.div_(math.log(2))


class LseInHalf(ReferenceBackend):
    def forward_extended(self, metadata, step, call, extras):
        super().forward_extended(metadata, step, call, extras)
        extras.lse.copy_(extras.lse.to(call.out.dtype))


class ReadsTheLastCacheWritten(ReferenceBackend):
    def write(self, metadata, step, call):
        self.last = [call.cache]
        super().write(metadata, step, call)

    def forward_extended(self, metadata, step, call, extras):
        super().forward_extended(metadata, step, call._replace(cache=self.last[0]), extras)


class KeepsTheFirstWindow(ReferenceBackend):
    """As with a plan that groups share, under a key that lacks the window."""

    def __init__(self, context):
        window = context.spec.window and 21
        super().__init__(replace(context, spec=replace(context.spec, window=window)))


class KeepsTheFirstCap(ReferenceBackend):
    def __init__(self, context):
        super().__init__(replace(context, spec=replace(context.spec, soft_cap=4.0)))


class CopiesAStridedCache(ReferenceBackend):
    def attend(self, metadata, step, call):
        cache = replace(call.cache, keys=call.cache.keys.contiguous())
        super().attend(metadata, step, call._replace(cache=cache))


class Causal(ReferenceBackend):
    def __init__(self, context):
        super().__init__(replace(context, spec=replace(context.spec, spans=False)))


class IgnoresWeights(ReferenceBackend):
    def select_tokens(self, metadata, step, call):
        super().select_tokens(metadata, step, replace(call, weights=call.weights.abs()))


def check(build, case, **options):
    info = reference.attnreg_backend()
    plugin = make_plugin("subject", ALWAYS, build=build, kinds=info.kinds, features=info.features)
    options |= {"device": "cpu", "thorough": True, "only": [case]}
    return kit.check("subject", registry=Registry([plugin]), **options)


def swap_halves(extras):
    up = extras.up_projection
    return replace(extras, up_projection=up and replace(up, weight=up.weight.roll(up.plain_dim, 1)))


@pytest.mark.parametrize(
    ("build", "case", "words"),
    [
        (LseInBase2, "lse", "not in natural logarithms"),
        (changing(lambda extras: replace(extras, lse=None)), "lse", "log-sum-exp is off"),
        (changing(lambda extras: replace(extras, slopes=None)), "alibi", "ALiBi is dropped"),
        (changing(lambda extras: replace(extras, indices=None)), "indexer", "indices are dropped"),
        (changing(lambda extras: replace(extras, writes=True)), "shared_kv", "extras.writes"),
        (ReadsTheLastCacheWritten, "shared_kv", "layer 2's output is off"),
        (KeepsTheFirstWindow, "hybrid_windows", "layer 2's output"),
        (KeepsTheFirstCap, "hybrid_soft_caps", "layer 1's output"),
        (CopiesAStridedCache, "interleaved_large_cache", "whole cache"),
        (IgnoresWeights, "indexer", "output is off"),
        (Causal, "spans", "spans are dropped"),
        (Causal, "spans_sliding", "spans are dropped"),
        (changing(swap_halves), "expanded_latent", "output is off"),
    ],
)
def test_each_fault_is_found(build, case, words):
    report = check(build, case)
    assert words in str(report)
    assert not report.passed


def test_a_log_sum_exp_in_half_precision_is_found():
    config = Config(device="cpu", dtype="bfloat16", max_seq_len=40)
    assert "keep it in float32" in check(LseInHalf, "lse", config=config).failures[0].cause
    assert check(ReferenceBackend, "lse", config=config).passed


@pytest.fixture(scope="module")
def planned():
    """The thorough cases of a backend that has every feature."""
    return Suite("reference", None, "cpu", None, True, None, None, ())._cases


def test_dense_draws_pair_rare_shapes_with_features(planned):
    pairs = [(case.layers[0], case.plan.config) for case in planned.values()]
    assert {64, 80, 96, 128, 256, 512} <= {spec.head_dim for spec, _ in pairs if spec.soft_cap}
    latent = [(spec, config) for spec, config in pairs if spec.latent]
    assert any(spec.num_heads == 128 and config.speculative_tokens for spec, config in latent)
    assert any(config.kv_dtype == "float8_e5m2" for _, config in latent)
    assert any(spec.num_heads == 128 and not spec.latent for spec, _ in pairs)
    stacked = [case for case in planned.values() if len(case.layers) > 1]
    fp8 = [case for case in stacked if case.plan.config.fp8_kv and not case.outline.tensor_scales]
    assert any(case.layers[0].latent for case in fp8)
    assert any(case.layers[0].soft_cap for case in fp8)


def test_prompts_spans_and_trees_outgrow_a_tile(planned):
    def requests(name):
        return [each for batch in planned[name].workload.batches for each in batch.requests]

    assert any(each.query > 512 and each.computed > 4096 for each in requests("large_steps"))
    assert planned["large_trees"].plan.config.query_len > 64
    assert planned["sliding_large_tiles"].layers[0].window == 128
    case, longest = planned["spans_large_tiles"], max(requests("spans_large_tiles"))
    spans = AttentionHarness(case, torch.device("cpu"))._draw_spans(longest)
    assert max(end - start for start, end in spans) > 256


def test_a_chunk_s_window_starts_at_each_place_in_a_tile(planned):
    (step,) = planned["sliding_offsets"].workload.batches
    assert {request.computed % 128 for request in step.requests} == set(range(128))


def test_one_step_has_more_rows_than_a_grid_s_second_side(planned):
    case = planned["many_rows"]
    assert case.workload.extent.max_tokens * case.plan.groups[0].spec.num_heads > 65_535


def test_draws_pair_the_optional_features_with_the_others(planned):
    drawn = [set(each.variant.split(", ")) for name, each in planned.items() if "_draw_" in name]
    for feature in ("alibi", "spans", "value_width"):
        for other in ("soft_cap", "sinks", "sliding", "bfloat16", "float16"):
            assert any({feature, other} <= traits for traits in drawn), (feature, other)
