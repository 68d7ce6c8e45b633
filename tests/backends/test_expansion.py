"""Prompts on expanded heads, and the other features of FlashInfer's backends, on the double."""

import contextlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnreg
from attnreg_backends import expansion_sizes
from attnreg_backends.expansion import Stretch, pack
from tests.backends.test_flashinfer_faults import GQA, MLA, OPTIONS
from tests.doubles import flashinfer
from tests.support.features import Engine
from tests.support.toy import dense_attention, plan_for

SMALL = {**OPTIONS, "decode_sizes": [4], "mixed_sizes": [8], "max_seq_len": 512}
NARROW = replace(MLA, num_heads=2, num_kv_heads=2)
# Prompts around a short one; then chunks that have a past, around decodes; then a decode.
STEPS = (
    {"a": 150, "b": 3, "c": 70},
    {"b": 1, "a": 100, "c": 130, "d": 2},
    {"a": 80, "d": 1, "c": 1, "b": 64},
    {"a": 1, "c": 1},
)


@pytest.fixture
def every_chunk(monkeypatch):
    """Any chunk that is long enough is expanded, and a piece holds no more than a step."""
    monkeypatch.setattr(expansion_sizes, "is_worth_expanding", lambda *_: True)
    monkeypatch.setattr(expansion_sizes, "PAST_BYTES", 0)


@contextlib.contextmanager
def on_the_double(device, layers, **options):
    with flashinfer.installed(device) as machine:
        runner = {"driver": flashinfer.QueueDriver()}
        yield Engine(layers, runner=runner, device=device, **{**SMALL, **options}), machine


def launches(engine, machine, work):
    machine.launches.clear()
    engine.step(work)
    return [name.split()[-1] for name in machine.launches]


@pytest.mark.usefixtures("every_chunk")
@pytest.mark.parametrize(
    ("device", "options"),
    [("h100", {}), ("h100", {"kv_dtype": "fp8"}), ("a100", {"lse": True}), ("b200", {"lse": True})],
)
def test_prompts_run_expanded_and_the_rest_absorbed(device, options):
    with on_the_double(device, [NARROW], backend="flashinfer_mla", **options) as (engine, machine):
        assert any("ragged" in name for name in machine.launches), "start-up builds the kernels"
        seen = [launches(engine, machine, work) for work in STEPS]
    assert [(each.count("ragged"), each.count("mla")) for each in seen] == [
        (2, 1),
        (2, 1),
        (4, 1),
        (0, 1),
    ]


@pytest.mark.usefixtures("every_chunk")
def test_a_past_longer_than_the_workspace_is_taken_in_pieces():
    with on_the_double("h100", [NARROW] * 2, backend="flashinfer_mla", max_tokens=96) as started:
        counts = [len(launches(*started, {"a": 96})) for _ in range(4)]
    assert counts == [2, 4, 6, 8]


@pytest.mark.usefixtures("every_chunk")
@pytest.mark.parametrize(("length", "max_tokens"), [(6400, 64), (2048, 2048)], ids=["many", "one"])
def test_merging_pieces_of_the_past_adds_little_rounding(length, max_tokens):
    """A chunk's first tokens take a share of a few thousandths from the chunk itself."""
    rank = 512
    limits = {"mode": "NONE", "max_seqs": 1, "max_tokens": max_tokens, "max_seq_len": length}
    plan = plan_for([NARROW], backend="flashinfer_mla", device="h100", **{**OPTIONS, **limits})
    torch.manual_seed(0)
    query, up = torch.randn(64, 2, 192).bfloat16(), (torch.randn(512, rank) / rank**0.5).bfloat16()
    cache = attnreg.Cache.allocate(plan, length // 16, device="cpu")
    latents = cache.kv[0].keys.normal_().view(-1, 576)[:length]
    with flashinfer.installed("h100"):
        runtime = attnreg.Runtime(plan, cache, driver=attnreg.RecordedDriver())
        step = runtime.prepare(attnreg.Batch([64], [length - 64], [list(range(length // 16))]))
        runtime.load(step)
        with runtime.forward(step):
            out = attnreg.latent_attention(query, latents[-64:].clone(), up, layer=0)
    keys, values = (latents[:, :rank].double() @ up.double().T).view(length, 2, 2, 128).unbind(2)
    keys = torch.cat([keys, latents[:, None, rank:].expand(-1, 2, -1)], -1)
    plain = replace(NARROW, latent=None)
    expected = dense_attention(plain, query.double(), keys, values)
    assert (out - expected).norm() / expected.norm() < 5e-3
    assert ((out - expected).norm(dim=2) / expected.norm(dim=2)).max() < 1e-2


def test_a_model_that_absorbs_by_itself_builds_no_other_kernel():
    with on_the_double("h100", [NARROW], backend="flashinfer_mla", absorbs=True) as started:
        started[0].step({"a": 100})
        assert {*started[1].launches} == {"fa3 mla"}


@pytest.mark.parametrize(
    ("new", "past", "busy_rows", "expands"),
    [
        (4096, 0, 1056, True),
        (64, 0, 1056, True),
        (63, 0, 0, False),
        (128, 32768, 0, False),
        (256, 32768, 0, True),
        (256, 32768, 1056, False),
        (2048, 32768, 1056, True),
    ],
)
def test_a_short_chunk_over_a_long_past_stays_absorbed(new, past, busy_rows, expands):
    assert expansion_sizes.is_worth_expanding(MLA, new, past, busy_rows) == expands


@given(
    st.dictionaries(st.integers(0, 9), st.integers(0, 30)), st.integers(1, 20), st.integers(1, 4)
)
def test_pieces_hold_each_token_once_and_only_neighbours(lengths, capacity, most):
    wanted = sorted(lengths.items())
    pieces = list(pack([Stretch(request, 0, length) for request, length in wanted], capacity, most))
    tokens = [
        (s.request, s.start + at) for piece in pieces for s in piece for at in range(s.length)
    ]
    assert tokens == [(request, at) for request, length in wanted for at in range(length)]
    for piece in pieces:
        assert sum(each.length for each in piece) <= capacity
        assert [each.request - piece[0].request for each in piece] == list(range(most))[
            : len(piece)
        ]


@pytest.mark.parametrize(
    ("backend", "device", "spec"),
    [("flashinfer", "h100", GQA), ("trtllm", "b200", GQA), ("flashinfer_mla", "h100", NARROW)],
)
def test_the_lse_and_shared_caches(backend, device, spec):
    layers = [spec, replace(spec, kv_source=0)]
    with on_the_double(device, layers, backend=backend, lse=True) as (engine, _):
        assert engine.plan.groups[0].shares_kv
        assert engine.serve({"a": 70, "b": 2}, {"a": 1, "b": 1})[-1] == "FULL"


@pytest.mark.parametrize("backend", ["triton", "flashinfer_mla"])
@pytest.mark.parametrize("head_dim", [56, 64, 576])
def test_a_head_size_that_only_an_absorbing_model_declares_needs_no_room(backend, head_dim):
    odd, usual = (
        plan_for([replace(MLA, head_dim=size)], backend=backend, device="h100", **OPTIONS)
        for size in (head_dim, 192)
    )
    assert odd.workspace_bytes < usual.workspace_bytes


def test_xqa_has_no_lse():
    with pytest.raises(attnreg.NoBackendError, match="supports lse only on SM10x"):
        plan_for([GQA], backend="trtllm", device="h100", lse=True, **OPTIONS)
