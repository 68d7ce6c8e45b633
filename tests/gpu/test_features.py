"""Latent, sparse and other attention on the GPU's kernels, against the oracle."""

import importlib.util
from dataclasses import replace

import pytest

from attnreg import AttentionSpec, Latent
from attnreg_backends import expansion_sizes
from tests.support.features import Engine

GQA = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128)
MLA = AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64))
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
@pytest.mark.parametrize("backend", ["flashinfer_mla"])
def test_expanded_prompts(backend, options, monkeypatch):
    monkeypatch.setattr(expansion_sizes, "PAST_BYTES", 0)
    assert start([MLA, MLA], backend, **options).serve(*STEPS)[-1] == "FULL"


@pytest.mark.parametrize("backend", ["flashinfer"])
def test_the_lse_and_a_shared_cache(backend):
    engine = start([GQA, replace(GQA, kv_source=0)], backend, lse=True)
    assert engine.serve(*STEPS)[-1] == "FULL"
