"""Faults of numerics, sizes, shapes and manners, each in the case that is meant to show it."""

from dataclasses import replace

import pytest
import torch

from attnreg import AttentionSpec, Config, ConfigError, Refusal, kit
from attnreg.kit import _shrinking, _suite
from tests.kit import kernels
from tests.kit.broken import ALWAYS, registry_with

BOUNDS = {"kinds": ["full", "sliding"], "features": ["soft_cap", "sinks", "fp8_kv"]}
SMALL = AttentionSpec(num_heads=2, num_kv_heads=1, head_dim=32)
DRAFTS, FAR = {"speculative_tokens": 2}, {"max_seq_len": 17_000}
FP8 = {"config": {"kv_dtype": "fp8", "max_seq_len": 70}}


@pytest.fixture(autouse=True)
def shrink_little(monkeypatch):
    monkeypatch.setattr(_shrinking, "_EFFORT", 4)


def check(fault, *cases, report=ALWAYS, config=None, **changes):
    """On a small layer of one's own, which has the same steps as the kit's and takes less time."""
    return kit.check(
        "subject",
        registry=registry_with(kernels.builder(fault), report, **BOUNDS),
        thorough=True,
        only=cases,
        spec=replace(SMALL, **changes),
        config=Config(**{"device": "cpu", "dtype": "float32", **(config or {})}),
    )


def test_the_kernel_that_the_faults_start_from_is_sound():
    options = {"sinks": True, "soft_cap": 30.0, "config": {"speculative_tokens": 2}}
    report = check(
        kernels.Kernel, "numerics", "shared_prefixes", "memory", "large_cache", **options
    )
    assert report.tally == "4 passed", report


@pytest.mark.parametrize(
    ("fault", "case", "options", "check_name", "cause"),
    [
        (kernels.NoMaximum, "numerics", {}, "eager", "running maximum"),
        (kernels.MaximumStartsAtZero, "numerics", {}, "eager", "running maximum"),
        (kernels.MergesWithoutMaximum, "numerics", {}, "eager", "merge of its parts"),
        (kernels.FiniteMask, "numerics", {}, "eager", "use -inf"),
        (kernels.AddedMask, "numerics", {}, "eager", "use -inf"),
        (kernels.TanhByExp, "numerics", {"soft_cap": 2.0}, "eager", "tanh overflows"),
        (kernels.SumsInHalf, "numerics", {"config": {"dtype": "float16"}}, "eager", "use float32"),
        (
            kernels.WritesWithoutClamping,
            "numerics",
            {"config": {"kv_dtype": "e5m2"}},
            "writes",
            "does not clamp",
        ),
        (kernels.FlushesSubnormals, "numerics", FP8, "eager", "subnormal"),
        (kernels.WeightsInFp8, "numerics", FP8, "eager", "cast to fp8"),
        (kernels.LoadsPagesBehindTheWindow, "stacked", {"window": 16}, "eager", "unused page"),
        (kernels.CopiesTheSinksOnce, "decode", {"sinks": True}, "eager", "weights"),
        (kernels.ComparesLastPagesOnly, "decode", {}, "replay", "one of its entries"),
        (kernels.SinkInEveryPart, "long", {"sinks": True}, "eager", "long context"),
        (kernels.DropsTheRemainder, "long", {"config": {"dtype": "bfloat16"}}, "eager", "long"),
        (kernels.AtMost64Parts, "longest", {"config": {"max_seq_len": 66_000}}, "eager", "long"),
        (kernels.MasksOnlyTheLastPart, "long", {"config": DRAFTS}, "eager", "long context"),
        (kernels.PromptsSeeAtMost16Parts, "longest", {"config": FAR}, "eager", "tiles"),
        (kernels.SkipsAPageOfOneVisibleKey, "decode", {"window": 64}, "eager", "too short"),
        (kernels.SharesAtLeastTwoPages, "shared_prefixes", {}, "eager", "the same pages"),
        (kernels.AtMost32Requests, "many_requests", {"config": {"max_seqs": 40}}, "eager", "many"),
        (kernels.PageIdsIn16Bits, "many_pages", {}, "eager", "overflows 16 or 32 bits"),
        (kernels.OffsetsIn32Bits, "large_cache", {}, "eager", "overflows 16 or 32 bits"),
        (kernels.KeepsTheFirstScales, "stacked", {"config": {"kv_dtype": "fp8"}}, "eager", "layer"),
        (kernels.SharesByTheLastCommonPage, "shared_prefixes", {}, "eager", "the same pages"),
        (kernels.SkipsAnEqualPlan, "decode", {}, "replay", "replay misses"),
        (kernels.MergesInAnyOrder, "long", {}, "determinism", "atomics"),
        (kernels.PicksItsPartsAtStart, "restart", {}, "determinism", "by timing"),
        (kernels.AssumesPackedRows, "stacked", {}, "eager", "table=rows"),
        (kernels.ScalesTheQueryInPlace, "numerics", {}, "inputs", "in place"),
        (kernels.EditsThePositions, "decode", {}, "inputs", "in place"),
        (kernels.OverrunsItsWorkspace, "decode", {}, "workspace", "too small"),
        (kernels.KeepsUndeclaredScratch, "memory", {}, "declared_memory", "metadata_bytes"),
        (kernels.KeepsAPlanForEachLength, "memory", {}, "growth", "cached under"),
        (kernels.CopiesTheCache, "large_cache", {}, "temporaries", "whole cache"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_caught_and_its_cause_named(fault, case, options, check_name, cause):
    (failure,) = check(fault, case, **options).failures
    assert failure.check == check_name
    assert cause in failure.cause


def test_weights_that_are_scaled_before_their_cast_to_fp8_pass():
    assert check(kernels.ScaledWeightsInFp8, "numerics", **FP8).passed


def test_a_step_has_more_tokens_than_a_grid_has_rows():
    registry = registry_with(kernels.builder(kernels.Kernel), ALWAYS, **BOUNDS)
    (case,) = kit.cases(
        "subject", registry=registry, device="cpu", thorough=True, only=["many_tokens"]
    )
    result = case.run()
    assert (result.status, "max_tokens 65600" in result.summary) == ("passed", True)


def test_a_bounded_cache_is_no_leak():
    assert check(kernels.KeepsTheLastFewPlans, "memory").passed


def test_scratch_memory_that_is_declared_passes():
    report = replace(ALWAYS, metadata_bytes=2**22)
    assert check(kernels.KeepsUndeclaredScratch, "memory", report=report).passed


def test_a_draw_is_shrunk_to_the_option_that_matters():
    registry = registry_with(
        kernels.builder(kernels.HeadsInWholeTiles), kinds=["full"], features=[]
    )
    cases = kit.cases("subject", registry=registry, device="cpu", thorough=True)
    drawn = next(each for each in cases if "draw" in each.name and "heads of 80" in each.variant)
    assert drawn.run().failure.cause.startswith("it takes head_dim=80: a tile is not masked")


def test_the_same_draws_come_each_time_and_keep_to_the_report(monkeypatch):
    def report(config, spec):
        is_served = spec.head_dim in (64, 128) and config.max_seq_len <= 3000
        return ALWAYS if is_served else Refusal("no")

    monkeypatch.setattr(_suite, "_DRAW_ROUNDS", 2)
    registry = registry_with(kernels.builder(kernels.Kernel), report, kinds=["full"], features=[])
    first, again = (
        {c.name: c for c in kit.cases("subject", registry=registry, device="cpu", thorough=True)}
        for _ in range(2)
    )
    assert [each.variant for each in first.values()] == [each.variant for each in again.values()]
    sizes = {each.variant.split(" of ")[1].split(",")[0] for each in first.values() if each.variant}
    assert sizes == {"64", "128"}
    assert first["longest"].run().summary.endswith("max_seq_len 2048")


def test_a_refusal_of_a_large_cache_is_no_failure():
    class Bounded(kernels.KernelBackend):
        def write(self, metadata, step, call):
            if call.cache.keys.numel() > torch.iinfo(torch.int32).max:
                raise ConfigError("it indexes in 32 bits")
            super().write(metadata, step, call)

    (result,) = check(Bounded, "large_cache").results
    assert result.not_run == "it refuses so large a cache: it indexes in 32 bits"
