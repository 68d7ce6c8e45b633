"""Latent, sparse and other attention on the Triton kernels, in the interpreter."""

from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Indexer, Latent
from attnreg_backends import expansion_sizes
from attnreg_backends.triton import sparse_sizes
from tests.runtime.test_features import MLA, MODELS, SMALL, SPANNED, SPARSE, STEPS, serve_spans
from tests.support.features import Engine, best_tokens
from tests.support.plugins import IF_INTERPRETED
from tests.support.toy import plan_for

pytestmark = IF_INTERPRETED
# Keys of 32 + 16, whose rotary part the kernels read in place.
IN_PIECES = AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=48, latent=Latent(64, 16))


@pytest.mark.parametrize("name", ["value_width", "alibi", "shared_kv", "indexer"])
def test_each_feature_matches_the_oracle_with_its_lse(name):
    engine = Engine(MODELS[name], backend="triton", mode="FULL", lse=True, **SMALL)
    assert engine.serve(*STEPS) == ["FULL"] * 3


def test_spans():
    serve_spans(Engine(SPANNED[:2], backend="triton", mode="FULL", **SMALL))


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (IN_PIECES, {"lse": True}),
        (replace(MLA, num_heads=2, num_kv_heads=2), {"kv_dtype": "fp8"}),
        (replace(IN_PIECES, indexer=Indexer(num_heads=2, head_dim=16, top_k=130)), {}),
    ],
    ids=["in pieces", "whole", "sparse"],
)
def test_expanded_prompts(spec, options, monkeypatch):
    monkeypatch.setattr(expansion_sizes, "is_worth_expanding", lambda *_: True)
    monkeypatch.setattr(expansion_sizes, "PAST_BYTES", 0)
    limits = {"mode": "NONE", "max_tokens": 70, "max_seq_len": 200}
    engine, products, bmm = Engine([spec], backend="triton", **limits, **options), [], torch.bmm
    monkeypatch.setattr(
        torch, "bmm", lambda *a, **k: products.append(a[0].shape[1]) or bmm(*a, **k)
    )
    engine.serve({"b": 2, "a": 64, "c": 3}, {"a": 65, "b": 1})
    assert {*products} & {5, 1} == {5, 1}, "the other requests' rows are absorbed"
    assert not {*products} & {69, 66}, "and not the whole step's"
    engine.serve({"a": 64}, {"a": 1})


def keys_of(kind, length):
    at = torch.arange(length, dtype=torch.float32)
    return {
        "random": torch.randn(length, generator=torch.Generator().manual_seed(0)),
        "rising": at,
        "all tied": torch.ones(length),
        "few values": at % 3 - 1,
        "the best in few lanes": torch.where(at % 32 < 4, 1000 + at, at % 32),
    }[kind]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "kind", ["random", "rising", "all tied", "few values", "the best in few lanes"]
)
def test_the_top_k_is_exact_and_gives_ties_to_the_earlier_key(kind, sign, monkeypatch):
    monkeypatch.setattr(sparse_sizes, "SCORE_BYTES", 2 * 8 * 304)  # so that it takes two rounds
    length, new, top_k = 300, 3, 13
    spec = replace(SPARSE, indexer=Indexer(num_heads=1, head_dim=1, top_k=top_k))
    plan = plan_for([spec], backend="triton", mode="NONE", max_seq_len=length, page_size=100)
    cache, key = attnreg.Cache.allocate(plan, 3), keys_of(kind, length)[:, None]
    cache.kv[0].index_keys[[2, 0, 1]] = key.view(3, 100, 1)
    query, weights = torch.ones(length, 1, 1), torch.full((length, 1), float(sign))
    runtime = attnreg.Runtime(plan, cache)
    runtime.load(step := runtime.prepare(Batch([new], [length - new], [[2, 0, 1]])))
    with runtime.forward(step):
        rows = query[-new:], key[-new:], weights[-new:]
        chosen = attnreg.select_tokens(*rows, layer=0, top_k=top_k)
        latents = torch.zeros(new, 4, 24), torch.zeros(new, 40), torch.zeros(96, 32)
        attnreg.latent_attention(*latents, layer=0, indices=chosen)
    expected = best_tokens(query, key, weights, top_k)[-new:].nonzero()[:, 1]
    assert chosen.flatten().tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer": Indexer(num_heads=1, head_dim=16, top_k=8192)}, "top_k must be up to 4096"),
        ({"soft_cap": 3.0}, "soft_cap together with an indexer"),
    ],
)
def test_what_the_sparse_kernels_lack_is_refused(changes, cause):
    with pytest.raises(attnreg.NoBackendError, match=cause):
        plan_for([replace(SPARSE, **changes)], backend="triton")
