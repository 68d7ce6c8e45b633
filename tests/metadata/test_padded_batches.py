"""An engine's own padded tensors, through a `GroupRuntime`."""

import dataclasses

import pytest
import torch

import attnreg
from attnreg import ConfigError, GraphSupport, KVCache, StepError, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support.padded import PaddedEngine
from tests.support.plugins import CPU_BACKENDS, WritesAsItAttends, make_plugin, registry_of
from tests.support.spy import spy_plugin
from tests.support.toy import FULL, SLIDING, STATE, dense_attention, plan_for


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("spec", "drafts"), [(FULL, 0), (SLIDING, 2)])
def test_the_built_in_backends_read_the_engines_own_table(backend, spec, drafts):
    engine = PaddedEngine(spec, backend=backend, speculative_tokens=drafts)
    assert not engine.group.copies_page_table
    engine.serve()


class Plain(ReferenceBackend):
    clears_padding = False


@pytest.mark.parametrize("padding", ["EMPTY", "QUERY"])
def test_a_backend_of_contract_1_runs_on_a_copy(derivation, padding):
    support = Support(GraphSupport.ALWAYS, padding=padding, page_sizes=(2,))
    engine = PaddedEngine(SLIDING, registry_of(make_plugin("old", support, build=Plain)))
    assert engine.group.copies_page_table
    engine.serve()


def test_the_table_is_the_very_tensor_and_each_graph_has_its_own_metadata(derivation):
    log = []
    engine = PaddedEngine(FULL, registry_of(spy_plugin(log, contract=2)))
    engine.serve()
    assert all(step.page_table is engine.table for _, _, step, _ in log)
    captured = {step.shape: metadata for _, hook, step, metadata in log if hook == "capture"}
    replays = [(step.shape, metadata) for _, hook, step, metadata in log if hook == "replay"]
    assert (len(captured), len(replays)) == (2, 4)
    assert all(captured[shape] is metadata for shape, metadata in replays)


def one_token_hit(engine):
    """A decode whose second request reads the page that the first is about to fill."""
    page = engine.plan.page_size
    engine.step({"a": page - 1, "b": page}, 16)
    batch = engine.schedule({"a": 1, "b": 1}, 4, decode=True)
    engine.table[1, 0] = engine.table[0, 0]
    return batch, torch.cat([engine.histories["a"][0], engine.histories["b"][0][page:]])


@pytest.mark.parametrize("build", [ReferenceBackend, WritesAsItAttends])
def test_a_backend_that_needs_unshared_decodes_is_given_shared_ones_only_if_asked(build):
    registry = registry_of(make_plugin("old", build=build))
    engine = PaddedEngine(FULL, registry)
    with pytest.raises(StepError, match="a page that another request writes"):
        engine.group.load(one_token_hit(engine)[0])

    engine = PaddedEngine(FULL, registry, shared_decodes=True)
    engine.capture(4, decode=True)
    batch, history = one_token_hit(engine)
    engine.group.load(batch, captured=True)
    engine.graphs[4, True].replay()
    query, key, value = history.split([4, 2, 2], 1)
    torch.testing.assert_close(engine.out[1:2], dense_attention(FULL, query[-1:], key, value))


def test_a_slot_of_minus_one_writes_to_no_page_but_the_scratch_one():
    engine = PaddedEngine(FULL)
    batch = engine.schedule({"a": 3}, 8)
    engine.slots[1] = -1
    engine.group.load(batch, captured=True)
    engine.forward(8)
    assert engine.kv[1:].flatten(2).any(2).nonzero().tolist() == [[39, 0], [39, 2]]


@pytest.mark.parametrize(
    ("tensor", "index", "value", "message"),
    [
        ("table", (1, 0), 41, "request 1 .* out of range"),
        ("slots", 2, 5, "request 0 .* slot_mapping does not agree"),
        ("seq_lens", 0, 2, "request 0 .* entry in seq_lens"),
        ("seq_lens", 1, 99, "request 1 .* entry in seq_lens"),
    ],
)
def test_the_device_checks_the_engines_tensors(derivation, tensor, index, value, message):
    engine = PaddedEngine(FULL)
    batch = engine.schedule({"a": 3, "b": 2}, 8)
    getattr(engine, tensor)[index] = value
    with pytest.raises(StepError, match=f"step 1 has no valid result: for .*{message}"):
        engine.group.load(batch)
    with pytest.raises(StepError, match="no step is loaded"):
        engine.forward(8)


def test_host_lengths_must_be_there_and_exact_for_a_backend_that_plans_on_them(derivation):
    engine = PaddedEngine(FULL, registry_of(make_plugin("old")))
    batch = engine.schedule({"a": 3}, 8)
    for lengths, message in ((None, "host_seq_lens is needed"), ([4], "at odds with host_seq")):
        with pytest.raises(StepError, match=message):
            engine.group.load(dataclasses.replace(batch, host_seq_lens=lengths))


def test_for_any_other_backend_they_may_be_upper_bounds(derivation):
    log = []
    engine = PaddedEngine(FULL, registry_of(spy_plugin(log, contract=2)))
    engine.group.load(dataclasses.replace(engine.schedule({"a": 3}, 8), host_seq_lens=[9]))
    step = log[-1][2]
    assert (step.shape.max_seq_len, step.device.seq_lens.tolist()) == (9, [3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_starts": [1, 3]}, "must start at 0"),
        ({"query_starts": [0, 0, 3]}, r"query_lens\[0\] is 0"),
        ({"query_starts": [0, 9]}, "slot_mapping has 8 rows; it needs 9"),
        ({"host_seq_lens": [2]}, "is -1, .* what host_seq_lens, or the width"),
        ({"decode": True}, "each request must bring 1 tokens"),
        ({"seq_lens": [3]}, "seq_lens must be a tensor"),
        ({"page_table": torch.zeros(4, 10, dtype=torch.int64)}, "page_table must be torch.int32"),
        ({"page_table": torch.zeros(4, 10, dtype=torch.int32)}, "another address"),
    ],
)
def test_a_bad_batch_is_named(changes, message):
    engine = PaddedEngine(FULL)
    engine.capture(8, decode=False)
    batch = dataclasses.replace(engine.schedule({"a": 3}, 8), **changes)
    with pytest.raises(StepError, match=message):
        engine.group.load(batch, captured=True)


def test_a_graph_that_the_backend_cannot_hold_is_refused_with_its_reason():
    support = Support(GraphSupport.UNIFORM_BATCH, "its offsets freeze")
    engine = PaddedEngine(FULL, registry_of(make_plugin("decodes", support)))
    with pytest.raises(StepError, match="decodes reports UNIFORM_BATCH: its offsets freeze"):
        engine.capture(8, decode=False)


def test_a_backend_that_could_hold_it_is_not_blamed():
    engine = PaddedEngine(FULL, mode="FULL_DECODE_ONLY")
    with pytest.raises(StepError, match="for such a step; ask Config for one that has"):
        engine.capture(8, decode=False)


def test_calls_that_do_not_fit_are_refused():
    engine = PaddedEngine(FULL)
    engine.group.load(engine.schedule({"a": 3}, 8))
    qkv, cache = engine.qkv[:8].split([4, 2, 2], 1), KVCache(*engine.kv.chunk(2, -1))
    with pytest.raises(StepError, match=r"call derive\(\)"):
        engine.group.attention(*qkv, cache)
    engine.group.derive()
    with pytest.raises(ConfigError, match="cache has 40 pages; num_pages is 41"):
        engine.group.attention(*qkv, KVCache(*engine.kv[1:].chunk(2, -1)))
    with pytest.raises(StepError, match="query must be"):
        engine.group.attention(*(each[:2] for each in qkv), cache)
    with pytest.raises(ConfigError, match="runs attention layers"):
        attnreg.GroupRuntime(plan_for([STATE]), num_pages=2, scratch_page=0)


def test_trees_are_refused_since_a_padded_batch_has_no_parents():
    with pytest.raises(ConfigError, match="does not support tree_drafts"):
        PaddedEngine(FULL, speculative_tokens=2, tree_drafts=True)


def test_the_lse_of_padding_is_finite_as_its_output_is():
    engine, lse = PaddedEngine(FULL, lse=True), torch.full((8, 4), torch.nan)
    engine.group.load(engine.schedule({"a": 3}, 8))
    engine.group.derive()
    qkv = engine.qkv[:8].split([4, 2, 2], 1)
    engine.group.attention(*qkv, KVCache(*engine.kv.chunk(2, -1)), lse=lse)
    assert lse.isfinite().all()
