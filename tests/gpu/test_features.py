"""Latent, sparse and other attention on the GPU's kernels, against the oracle."""

import importlib.util
from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Indexer, Latent
from attnreg.hf import generate
from attnreg_backends import expansion_sizes
from tests.backends.test_triton_features import keys_of
from tests.backends.triton_cases import heads
from tests.hf.test_attention_features import MODELS, NEW, PROMPTS
from tests.support.features import Engine
from tests.support.models import greedy, tiny_model
from tests.support.toy import plan_for

GQA = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128)
MLA = AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64))
SPARSE = replace(MLA, indexer=Indexer(num_heads=64, head_dim=128, top_k=2048))
OPTIONS = {
    "device": "cuda",
    "dtype": "bfloat16",
    "page_size": None,
    "max_tokens": 2048,
    "max_seq_len": 6144,
    "decode_sizes": [4],
    "mixed_sizes": [256, 2048],
}
# Prompts around a short one; chunks with a past, around decodes; a past of two pieces; decodes.
STEPS = (
    {"a": 1500, "b": 3, "c": 300},
    {"b": 1, "a": 1100, "c": 700, "d": 2},
    {"a": 1900, "d": 1, "b": 100},
    {"a": 70, "c": 1},
    {"a": 1, "b": 1, "c": 1},
    {"a": 1},
)


def start(layers, backend, **options):
    if backend != "triton" and not importlib.util.find_spec("flashinfer"):
        pytest.skip("FlashInfer is not installed")
    return Engine(layers, backend=backend, **{**OPTIONS, **options})


@pytest.mark.parametrize("options", [{}, {"lse": True, "kv_dtype": "fp8"}], ids=["plain", "fp8"])
@pytest.mark.parametrize("backend", ["triton", "flashinfer_mla"])
def test_expanded_prompts(backend, options, monkeypatch):
    monkeypatch.setattr(expansion_sizes, "PAST_BYTES", 0)
    assert start([MLA, MLA], backend, **options).serve(*STEPS)[-1] == "FULL"


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (heads(4, 2, 32), {}),
        (heads(8, 2, 48), {"dtype": "float16"}),
        (heads(7, 1, 96), {}),
        (heads(32, 1, 128), {}),
        (heads(4, 2, 256, window=700), {}),
    ],
    ids=["32", "48", "96", "128", "256"],
)
def test_an_fp8_cache_with_heads_of_each_size(spec, options):
    assert start([spec], "triton", kv_dtype="fp8", **options).serve(*STEPS)[-1] == "FULL"


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_the_lse_and_a_shared_cache(backend):
    engine = start([GQA, replace(GQA, kv_source=0)], backend, lse=True)
    assert engine.serve(*STEPS)[-1] == "FULL"


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL"])
@pytest.mark.parametrize(
    "layers",
    [
        [replace(GQA, head_dim=192, v_head_dim=128), replace(GQA, v_head_dim=256, window=300)],
        [replace(GQA, alibi=True)],
        [SPARSE, replace(SPARSE, sinks=True, indexer=replace(SPARSE.indexer, shared=True))],
        [replace(SPARSE, num_heads=128, num_kv_heads=128)],
    ],
    ids=["value_width", "alibi", "indexer", "indexer_128_heads"],
)
def test_the_features_of_triton_alone(layers, mode):
    steps = STEPS if layers[0].num_heads < 128 else ({"a": 1200}, {"a": 1100, "b": 2}, {"a": 1})
    assert start(layers, "triton", mode=mode, lse=True).serve(*steps)[-1] == "FULL"


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL"])
def test_spans(mode):
    layers = [replace(GQA, spans=True), replace(GQA, spans=True, window=200)]
    engine = start(layers, "triton", mode=mode)
    engine.model.spans = spans = [(5, 261), (261, 517), (900, 1156)]
    for work in ({"a": 600, "b": 3}, {"a": 700, "b": 1}, {"b": 1300, "a": 1}, {"a": 1, "b": 1}):
        engine.step(work, spans=[spans] * len(work))


@pytest.mark.parametrize("length", [2049, 32768, 131075])
@pytest.mark.parametrize(
    "kind", ["random", "rising", "all tied", "few values", "the best in few lanes"]
)
def test_the_top_k_is_exact(kind, length):
    spec, pages = (
        replace(MLA, indexer=Indexer(num_heads=1, head_dim=16, top_k=2048)),
        length // 64 + 1,
    )
    options = {"device": "cuda", "dtype": "bfloat16", "page_size": 64, "max_seq_len": length}
    plan = plan_for([spec], mode="NONE", **options)
    cache, scores = attnreg.Cache.allocate(plan, pages), keys_of(kind, length).cuda().bfloat16()
    keys = cache.kv[0].index_keys.flatten(0, 1)[:length]
    keys[:, 0] = scores
    runtime, ones = attnreg.Runtime(plan, cache), keys.new_ones
    runtime.load(step := runtime.prepare(Batch([1], [length - 1], [list(range(pages))])))
    with runtime.forward(step):
        index = ones(1, 1, 16), keys[-1:].clone(), ones(1, 1)
        chosen = attnreg.select_tokens(*index, layer=0, top_k=2048)
        latents = ones(1, 16, 192), ones(1, 576), ones(4096, 512)
        attnreg.latent_attention(*latents, layer=0, indices=chosen)
    best = scores.float().relu().argsort(descending=True, stable=True)[:2048]
    assert torch.equal(chosen[0].long(), best.sort().values)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "gemma4_text", "bloom"])
def test_small_models_give_transformers_tokens(family):
    model = tiny_model(family, **MODELS[family]).cuda()
    result = generate(model, PROMPTS, max_new_tokens=NEW, max_seqs=2, max_tokens=8)
    assert {group.backend for group in result.plan.groups} == {"triton"}
    assert result.token_ids == greedy(model, PROMPTS, NEW)
