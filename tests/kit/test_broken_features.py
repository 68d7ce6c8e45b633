"""Backends that list a feature and get it wrong."""

import math
from dataclasses import replace

import pytest

from attnreg import Registry, kit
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


class Causal(ReferenceBackend):
    def __init__(self, context):
        super().__init__(replace(context, spec=replace(context.spec, spans=False)))


class IgnoresWeights(ReferenceBackend):
    def select_tokens(self, metadata, step, call):
        super().select_tokens(metadata, step, replace(call, weights=call.weights.abs()))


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
        (IgnoresWeights, "indexer", "output is off"),
        (Causal, "spans", "spans are dropped"),
        (changing(swap_halves), "expanded_latent", "output is off"),
    ],
)
def test_each_fault_is_found(build, case, words):
    info = reference.attnreg_backend()
    plugin = make_plugin("subject", ALWAYS, build=build, kinds=info.kinds, features=info.features)
    report = kit.check("subject", registry=Registry([plugin]), device="cpu", only=[case])
    assert words in str(report)
    assert not report.passed


def test_draws_pair_the_optional_features_with_the_others():
    cases = kit.cases("reference", device="cpu", thorough=True)
    drawn = [set(each.variant.split(", ")) for each in cases if "_draw_" in each.name]
    for feature in ("alibi", "spans", "value_width"):
        for other in ("soft_cap", "sinks", "sliding", "bfloat16", "float16"):
            assert any({feature, other} <= traits for traits in drawn), (feature, other)
