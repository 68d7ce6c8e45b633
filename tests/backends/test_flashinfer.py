"""The `flashinfer` and `flashinfer_mla` backends on the double."""

import math
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnreg
from attnreg import Batch, Cache, KVCache, RecordedDriver, Runtime, kit
from attnreg_backends.flashinfer.base import aligned
from tests.backends.test_flashinfer_faults import GQA, MLA, OPTIONS, SLIDING, on_the_double
from tests.doubles import flashinfer
from tests.support.kit import small
from tests.support.toy import Engine, plan_for

LLAMA = replace(GQA, num_heads=32, num_kv_heads=8)


@pytest.mark.parametrize(
    ("backend", "device"),
    [("flashinfer", "h100"), ("flashinfer_mla", "h100"), ("flashinfer_mla", "a100")],
)
def test_the_kit_passes(backend, device):
    names = small(kit.cases(backend, device=device, driver=RecordedDriver))
    report = flashinfer.check(backend, device, only=names)
    assert report.passed, str(report)


def untouched(*shape, dtype):
    """A tensor of any size, in a sparse file."""
    dtype = getattr(torch, dtype)
    with tempfile.TemporaryFile() as file:
        memory = np.memmap(file, np.uint8, "w+", shape=math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(memory).view(dtype).view(shape)


def load(spec, batches, device="h100", **options):
    """Plan every graph and then the batches, with no kernel run. Gives each batch's family."""
    plan = plan_for([spec], **{**OPTIONS, "device": device, "backend": "flashinfer", **options})
    shape, dtype = (plan.page_size, spec.cache_heads, spec.key_dim), plan.config.kv_dtype
    cache = Cache({0: KVCache(*(untouched(2**17, *shape, dtype=dtype) for _ in "kv"))})
    with flashinfer.installed(device) as machine:
        runtime = Runtime(plan, cache, driver=RecordedDriver())
        for key in runtime.keys:
            runtime.load(runtime.prepare_capture(key))
        for queries, computed in batches:
            counts = -(-(torch.tensor(queries) + torch.tensor(computed)) // plan.page_size)
            table = (counts.cumsum(0) - counts)[:, None] + torch.arange(counts.max())
            runtime.load(runtime.prepare(Batch(queries, computed, table)))
        return machine.planned[-len(batches) :]


@pytest.mark.parametrize(
    ("queries", "computed", "family"),
    [
        ([4096], [0], "fa3"),
        ([1000, 1000, 1], [0, 500, 900], "fa3"),
        ([512] + [1] * 32, [2048] * 33, "fa2"),
        ([128], [30000], "fa2"),
        ([7], [0], "fa2"),
        ([1] * 64, [2048] * 64, "fa2"),
    ],
)
def test_an_eager_step_takes_fa3_only_for_long_prefill(queries, computed, family):
    limits = {"mode": "NONE", "max_seqs": 64, "max_tokens": 4096, "max_seq_len": 32768}
    assert load(LLAMA, [(queries, computed)], **limits) == [family]


@pytest.mark.parametrize(
    ("spec", "options", "family"),
    [
        (LLAMA, {}, "fa3"),
        (LLAMA, {"max_seqs": 256}, "fa2"),
        (LLAMA, {"kv_dtype": "fp8"}, "fa2"),
        (LLAMA, {"device": "a100"}, "fa2"),
        (replace(LLAMA, window=1024), {}, "fa2"),
    ],
)
def test_a_graph_takes_fa3_only_where_it_cannot_fill_with_decodes(spec, options, family):
    limits = {"mode": "FULL", "max_tokens": 4096, "max_seq_len": 4096, "mixed_sizes": [4096]}
    assert load(spec, [([4096], [0])], **limits, **options) == [family]


@settings(max_examples=40)
@given(
    kv_heads=st.sampled_from([1, 2, 8, 40]),
    group=st.sampled_from([1, 4, 7, 16]),
    head_dim=st.sampled_from([64, 128]),
    max_seqs=st.sampled_from([1, 5, 64, 300]),
    max_tokens=st.sampled_from([8, 300, 2048, 8192]),
    drafts=st.sampled_from([0, 3, 7]),
    mode=st.sampled_from(["NONE", "FULL_DECODE_ONLY", "FULL"]),
)
def test_the_reported_workspace_holds_every_plan(
    kv_heads, group, head_dim, max_seqs, max_tokens, drafts, mode
):
    spec = replace(GQA, num_heads=kv_heads * group, num_kv_heads=kv_heads, head_dim=head_dim)
    requests, decodes = min(max_seqs, max_tokens), min(max_seqs, max_tokens // (1 + drafts))
    batches = [
        ([max_tokens], [0]),
        ([max_tokens - requests + 1] + [1] * (requests - 1), [0] + [900] * (requests - 1)),
        ([1 + drafts] * decodes, [900] * decodes),
        ([5], [8000]),
    ]
    limits = {"max_seqs": max_seqs, "max_tokens": max_tokens, "max_seq_len": 8192}
    assert len(load(spec, batches, mode=mode, speculative_tokens=drafts, **limits)) == 4


def test_both_families_are_built_at_start_up():
    with on_the_double("h100") as (start, machine):
        start([GQA], backend="flashinfer", mode="NONE")
        assert set(machine.planned) == {"fa2", "fa3"}


def test_without_its_guard_the_decode_planner_races(monkeypatch):
    with on_the_double("h100") as (start, _):
        engine = start([GQA], backend="flashinfer")
        engine.step({"a": 4})
        monkeypatch.setattr(type(flashinfer.QueueDriver().event()), "synchronize", lambda _: None)
        engine.step({"a": 1})
        with pytest.raises(attnreg.PluginError, match="left the pinned buffer"):
            engine.step({"a": 1})


def test_a_query_is_copied_only_if_the_kernels_cannot_read_it_in_place():
    fused = torch.randn(3, 8 * 64 + 8).bfloat16()
    in_place, shifted = (fused[:, at : at + 256].unflatten(1, (4, 64)) for at in (8, 1))
    assert aligned(in_place) is in_place
    assert aligned(shifted).data_ptr() % 16 == 0
    assert torch.equal(aligned(shifted), shifted)


@pytest.mark.parametrize(
    ("backend", "spec", "spare"),
    [("flashinfer", SLIDING, 4), ("trtllm", GQA, 8), ("flashinfer_mla", MLA, 4)],
)
def test_a_cache_that_the_kernels_would_misread_is_refused(backend, spec, spare):
    both = torch.zeros(2, 70, 16, spec.cache_heads, spec.key_dim + spare).bfloat16()
    keys, values = both[..., : spec.key_dim]
    cache = Cache({0: KVCache(keys, keys[..., : spec.value_dim] if spec.latent else values)})
    runner = {"cache": cache, "driver": RecordedDriver()}
    with flashinfer.installed("h100"), pytest.raises(attnreg.ConfigError, match="multiples of"):
        Engine([spec], runner=runner, backend=backend, device="h100", **OPTIONS)
