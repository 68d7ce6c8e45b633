"""Values of another width, ALiBi, shared caches, latents, indexers and the log-sum-exp."""

import json
from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Cache, ConfigError, Indexer, Latent, Plan, StepError
from tests.compatibility import contract_1
from tests.support import toy
from tests.support.features import Engine, exact
from tests.support.toy import FULL, SLIDING, plan_for

MLA = AttentionSpec(num_heads=4, num_kv_heads=4, head_dim=24, v_head_dim=8, latent=Latent(32, 8))
INDEXER = Indexer(num_heads=3, head_dim=16, top_k=5)
SPARSE = replace(MLA, indexer=INDEXER)
SHARED = [SLIDING, FULL, replace(SLIDING, kv_source=0), replace(FULL, kv_source=1)]
MODELS = {
    "value_width": [replace(FULL, v_head_dim=8), replace(SLIDING, v_head_dim=24, sinks=True)],
    "alibi": [replace(FULL, alibi=True), replace(SLIDING, alibi=True, soft_cap=3.0)],
    "shared_kv": SHARED,
    "latent": [MLA, replace(MLA, sinks=True), replace(MLA, kv_source=0)],
    "indexer": [SPARSE, replace(SPARSE, sinks=True, indexer=replace(INDEXER, shared=True))],
}
STEPS = ({"a": 9, "b": 2}, {"a": 1, "b": 1, "c": 7}, {"a": 1, "c": 1, "b": 1})
SMALL = {"decode_sizes": [4], "mixed_sizes": [16]}


@pytest.mark.parametrize("mode", ["NONE", "FULL_AND_PIECEWISE", "FULL"])
@pytest.mark.parametrize("name", MODELS)
def test_each_feature_matches_the_oracle_with_its_lse(name, mode):
    engine = Engine(MODELS[name], mode=mode, lse=True, strict=True, **SMALL)
    assert engine.serve(*STEPS)[-1] == ("NONE" if mode == "NONE" else "FULL")
    engine.runner.verify()


@pytest.mark.filterwarnings("error::attnreg.AttnregWarning")
def test_they_are_traced_whole_under_compile():
    layers, runner = [MODELS["alibi"][0], SPARSE], {"compiler": lambda piece, inputs: piece}
    engine = Engine(layers, lse=True, compile=True, runner=runner, **SMALL)
    assert engine.serve(*STEPS) == ["PIECEWISE", "PIECEWISE", "FULL"]


def test_reference_expands_a_long_prompt_and_not_a_short_chunk(monkeypatch):
    expanded, expand = [], attnreg.UpProjection.expand
    monkeypatch.setattr(
        attnreg.UpProjection,
        "expand",
        lambda up, latent, *heads: expanded.append(len(latent)) or expand(up, latent, *heads),
    )
    engine = Engine([MLA], lse=True, mode="NONE", max_tokens=128, max_seq_len=256)
    engine.serve({"a": 70, "b": 5}, {"a": 90, "b": 1}, {"a": 20})
    assert sorted({*expanded}) == [70, 160]


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_plan_keeps_them(name):
    plan = plan_for(MODELS[name], lse=True)
    assert Plan.from_json(plan.to_json()) == plan


@pytest.fixture
def old():
    """Only the first release's tutorial plugin."""
    return attnreg.Registry([contract_1])


@pytest.mark.parametrize(
    ("spec", "options", "feature"),
    [
        (FULL, {"lse": True}, "lse"),
        (replace(FULL, v_head_dim=8), {}, "value_width"),
        (replace(FULL, alibi=True), {}, "alibi"),
        (replace(FULL, spans=True), {}, "spans"),
        (SPARSE, {}, "indexer"),
    ],
)
def test_an_older_plugin_is_refused_by_name(old, spec, options, feature):
    with pytest.raises(attnreg.NoBackendError, match=f"does not support {feature}"):
        plan_for([spec], old, **options)


def test_shared_caches_are_counted_once_and_written_once(monkeypatch):
    engine = Engine(SHARED, mode="NONE")
    assert engine.plan.bytes_per_page == plan_for(SHARED[:2]).bytes_per_page
    assert [group.layers for group in engine.plan.groups] == [(0, 2), (1, 3)]
    assert engine.cache.kv[2] is engine.cache.kv[0]
    assert "layers 3 read earlier layers' pages" in str(engine.plan)
    writes, write = [], attnreg.AttentionBackend.write
    monkeypatch.setattr(attnreg.AttentionBackend, "write", lambda *a: writes.append(write(*a)))
    engine.step({"a": 6})
    assert len(writes) == 2


def test_on_an_older_plugin_each_reader_keeps_a_copy(old):
    engine = Engine([FULL, replace(FULL, kv_source=0)], registry=old, **SMALL)
    assert engine.plan.bytes_per_page == plan_for([FULL, FULL]).bytes_per_page
    assert "does not support shared_kv" in str(engine.plan)
    engine.serve(*STEPS)


@pytest.mark.parametrize("entry", ["absent", "new views", "its own"])
def test_an_engines_cache_may_leave_a_reader_out_or_give_it_memory(entry):
    layers = [FULL, replace(FULL, kv_source=0)]
    kv = dict(Cache.allocate(plan_for([FULL, FULL]), 64).kv)
    views = {0: kv[0], 1: attnreg.KVCache(kv[0].keys[:], kv[0].values[:])}
    cache = Cache({"absent": {0: kv[0]}, "new views": views, "its own": kv}[entry])
    Engine(layers, runner={"cache": cache}, **SMALL).serve(*STEPS)
    assert torch.equal(kv[1].keys[:64], kv[0].keys[:64]) == (entry == "its own")


def test_a_reader_must_have_its_sources_scales():
    plan = plan_for([FULL, replace(FULL, kv_source=0)], kv_dtype="fp8")
    kv = Cache.allocate(plan, 1).kv
    with pytest.raises(ConfigError, match=r"kv\[1\] has the keys of .* not the same value_scale"):
        attnreg.Runtime(plan, Cache({**kv, 0: replace(kv[0], value_scale=2.0)}))


@pytest.mark.parametrize(
    "layers",
    [
        [replace(FULL, kv_source=1), FULL],
        [replace(FULL, kv_source=0)],
        [SLIDING, replace(FULL, kv_source=0)],
        [FULL, replace(FULL, kv_source=0), replace(FULL, kv_source=1)],
    ],
)
def test_a_source_is_an_earlier_and_equal_layer_with_its_own_cache(layers):
    with pytest.raises(ConfigError, match="must be an earlier layer"):
        plan_for(layers)


def test_a_saved_plan_with_a_stray_source_is_refused():
    record = json.loads(plan_for(SHARED).to_json())
    record["groups"][0]["kv_sources"] = [[2, 1]]
    with pytest.raises(ConfigError, match="kv_source, 1"):
        Plan.from_json(json.dumps(record))


def test_the_indexers_keys_are_counted_where_they_are_kept():
    plan = plan_for(MODELS["indexer"], dtype="bfloat16", kv_dtype="fp8")
    assert plan.bytes_per_page == 4 * (2 * 40 + 16 * 2)
    cache = Cache.allocate(plan, 3)
    assert (cache.kv[0].index_keys.shape[1:], cache.kv[1].index_keys) == ((4, 16), None)
    with pytest.raises(ConfigError, match=r"kv\[0\].index_keys must be a tensor"):
        attnreg.Runtime(plan, Cache({**cache.kv, 0: cache.kv[1]}))


def rows(*shape, dtype=torch.float32):
    return torch.zeros(1, *shape, dtype=dtype)


QKV = rows(4, 16), rows(2, 16), rows(2, 16)
LATENT = rows(4, 24), rows(40), torch.zeros(4 * 24, 32)
INDEX = rows(3, 16), rows(16), rows(3)


@pytest.mark.parametrize(
    ("layers", "call", "cause"),
    [
        ([FULL], lambda: attnreg.attention(*QKV, layer=0, return_lse=True), r"Config\(lse=True\)"),
        ([FULL], lambda: attnreg.attention(*QKV, layer=0, slopes=torch.ones(4)), "has no slopes"),
        (MODELS["alibi"], lambda: attnreg.attention(*QKV, layer=0), "has 4 slopes"),
        (MODELS["value_width"], lambda: attnreg.attention(*QKV, layer=0), r"value.*\(1, 2, 8\)"),
        (SHARED, lambda: attnreg.attention(*QKV, layer=2), "ran before layer 0"),
        ([FULL], lambda: attnreg.latent_attention(*LATENT, layer=0), "has no latent"),
        ([MLA], lambda: attnreg.latent_attention(*LATENT[:2], rows(32), layer=0), "cannot turn"),
        (
            [replace(MLA, v_head_dim=None)],
            lambda: attnreg.latent_attention(*LATENT, layer=0),
            "v_head_dim of 16",
        ),
        ([SPARSE], lambda: attnreg.latent_attention(*LATENT, layer=0), "give indices"),
        ([SPARSE], lambda: attnreg.select_tokens(*INDEX, layer=0, top_k=4), "top_k is 5"),
        ([MLA], lambda: attnreg.select_tokens(*INDEX, layer=0, top_k=5), "no indexer layer 0"),
    ],
)
def test_a_call_that_does_not_fit_its_spec_is_refused(layers, call, cause):
    plan = plan_for(layers, mode="NONE")
    runtime = attnreg.Runtime(plan, Cache.allocate(plan, 2))
    runtime.load(step := runtime.prepare(attnreg.Batch([1], [0], [[0]])))
    with pytest.raises(StepError, match=cause), runtime.forward(step):
        call()


def test_merged_parts_equal_the_whole():
    query, key, value = torch.randn(3, 9, 4, 16, generator=torch.Generator().manual_seed(0))
    parts = [
        exact(
            FULL, query, key, value, visible=(torch.arange(9) % 3 == part) & (torch.arange(9) > 0)
        )
        for part in range(3)
    ]
    empty = torch.full_like(query, torch.nan), torch.full((9, 4), -torch.inf)
    merged = attnreg.merge_attention(*zip(*parts, empty, strict=True))
    torch.testing.assert_close(merged, exact(FULL, query, key, value, visible=torch.arange(9) > 0))
    out, lse = attnreg.merge_attention([empty[0]], [empty[1]])
    assert not out.any()
    assert lse.isneginf().all()
    with pytest.raises(StepError, match="for each part"):
        attnreg.merge_attention([query], [query])


SPANNED = [replace(FULL, spans=True), replace(SLIDING, spans=True), FULL, replace(MLA, spans=True)]
SPANS = [(2, 9), (9, 11), (14, 16)]


def serve_spans(engine):
    """Every request has the same spans. Its chunks end between them, and then it decodes."""
    engine.model.spans = SPANS
    steps = ({"a": 11, "b": 2}, {"a": 3, "b": 12}, {"b": 2, "a": 2}, {"a": 5}, {"a": 1, "b": 1})
    return [engine.step(work, spans=[SPANS] * len(work)) for work in steps]


@pytest.mark.parametrize("mode", ["NONE", "FULL_AND_PIECEWISE", "FULL"])
def test_a_spans_tokens_see_each_other_within_the_window(mode):
    steps = serve_spans(Engine(SPANNED, mode=mode, **SMALL))
    assert steps[-1].mode == ("NONE" if mode == "NONE" else "FULL")


def test_a_span_as_long_as_a_decode_is_not_taken_for_one():
    step = serve_spans(Engine(SPANNED[:1], speculative_tokens=1, **SMALL))[2]
    assert step.mode == "PIECEWISE"


@pytest.mark.parametrize(
    ("layers", "spans", "cause"),
    [
        (SPANNED, [[(2, 7)]], r"ends this step at 6 tokens, inside its span \(2, 7\)"),
        (SPANNED, [[(1, 4), (3, 5)]], "do not overlap"),
        (SPANNED, [[(3, 3)]], "start below end"),
        (SPANNED, [[(-1, 3)]], "positions"),
        (SPANNED, [[(1.0, 3)]], "positions"),
        (SPANNED, [(1, 3)], "positions"),
        (SPANNED, [[], []], "each of the 1 requests"),
        ([FULL], [[(1, 3)]], "no layer of the plan has spans"),
    ],
)
def test_bad_spans_are_refused(layers, spans, cause):
    plan = plan_for(layers, mode="NONE")
    runtime = attnreg.Runtime(plan, Cache.allocate(plan, 2))
    with pytest.raises(StepError, match=cause):
        runtime.prepare(attnreg.Batch([6], [0], [[0, 1]], spans=spans))


@pytest.mark.parametrize("compile", [False, True])
def test_a_model_that_writes_to_its_positions_does_not_move_the_backends(compile):
    def wrap(model):
        return lambda positions, x: model(positions.add_(2) - 2, x)

    runner = {"compiler": lambda piece, inputs: piece} if compile else {}
    options = {"speculative_tokens": 1, "tree_drafts": True, "ragged_sizes": [], **SMALL}
    engine = toy.Engine(
        [SLIDING], wrap=wrap, runner=runner, compile=compile, strict=True, **options
    )
    assert [engine.step({"a": n}).mode for n in (7, 2)] == ["PIECEWISE", "FULL"]


def test_a_batch_to_test_a_graph_with_keeps_its_spans():
    plan = plan_for(SPANNED, speculative_tokens=1, ragged_sizes=[], **SMALL)
    runtime = attnreg.Runtime(plan, Cache.allocate(plan, 2))
    mixed, *_, decode = runtime.keys
    batch = attnreg.Batch([2], [1], [[0]], spans=[[(1, 3)]])
    with pytest.raises(StepError, match="does not fit the FULL decode graph"):
        runtime.prepare_capture(decode, batch)
    runtime.load(runtime.prepare_capture(mixed, batch))
    assert runtime._builder.buffers.lookahead[:2].tolist() == [1, 0]
