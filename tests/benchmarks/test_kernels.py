"""The layer benchmark's own logic, on the CPU and with FlashInfer's double."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from attnreg import AttentionSpec, Indexer, Latent
from attnreg.bench._cases import Prefix
from tests.benchmarks import batches, forms, kernels, peers, timing, workload
from tests.benchmarks.batches import Shape, decodes
from tests.doubles import flashinfer

SMALL = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=64)
LATENT = AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=24, latent=Latent(32, 8))
TREES = Shape(((4, 40), (4, 9)), SMALL, drafts=3, parents=(-1, 0, 0, 1))
MIXED = Shape(((20, 50), *decodes([9, 33])), SMALL)


def replayed_eagerly(work, warm_up=None):
    result = work()
    return torch.inference_mode()(lambda: result.copy_(work())), result


@pytest.fixture
def row_of(monkeypatch):
    monkeypatch.setattr(timing, "captured", replayed_eagerly)
    monkeypatch.setattr(peers, "WORKSPACE_BYTES", 2**25)
    monkeypatch.setattr(workload, "MAX_SEQ_LEN", 128)
    monkeypatch.setattr(workload, "copies_for", lambda shape: 2)
    monkeypatch.setattr(kernels.Race, "_ours", lambda *_: {"default": reference})

    def reference(load):
        return load.time_ours("reference")

    def row_of(shape):
        monkeypatch.setattr(batches, "KERNEL", {"case": shape})
        with flashinfer.installed("h100"):
            return kernels.Race().topics["kernel"]["case"]()

    return row_of


@pytest.mark.parametrize(
    "shape",
    [
        Shape(decodes([40, 17]), SMALL, kv_dtype=batches.FP8),
        Shape(decodes([70, 17]), replace(SMALL, window=24), page_size=32),
        Shape(((3, 40), (3, 17)), SMALL, drafts=2),
        Shape(((1, 40), (3, 17), (2, 31)), SMALL, drafts=2),
    ],
)
def test_a_decode_is_held_against_the_fastest_peer(row_of, shape):
    row = row_of(shape)
    assert "failed" not in row
    assert {"FA2", "XQA"} <= row["all_us"].keys()
    assert row["ours_us"] == row["all_us"].pop("default")
    assert row["peer_us"] == min(row["all_us"].values())


def test_a_wrong_peer_is_reported_and_the_others_keep_their_times(row_of, monkeypatch):
    def wrong(load):
        return load.time_peer(lambda kv: load.query[: load.tokens].clone())

    entrants = {"wrong": wrong, "FA2": peers.paged("fa2")}
    monkeypatch.setattr(peers, "for_shape", lambda shape: entrants)
    monkeypatch.setattr(peers, "writes_for", lambda shape: {"a": lambda _: 5, "b": lambda _: 3})
    row = row_of(MIXED)
    assert "its output is wrong" in row["failed"]["wrong"]
    assert (row["peer"], row["peer_us"]) == ("FA2 + write", row["all_us"]["FA2"] + 3)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(((20, 20), (9, 30)), LATENT),
        Shape(
            decodes([40, 33]), replace(LATENT, indexer=Indexer(num_heads=4, head_dim=16, top_k=8))
        ),
        TREES,
    ],
    ids=["latent", "sparse", "trees"],
)
def test_each_form_s_oracle_agrees_with_the_reference(row_of, shape):
    assert forms.workload_for(shape).time_ours("reference") > 0


def test_a_node_sees_the_context_its_ancestors_and_itself():
    rows = ["".join(str(int(each)) for each in row) for row in TREES.mask(6)]
    assert rows == ["111000", "111100", "111010", "111101"]


def test_requests_share_their_prefix_and_no_other_page():
    prefixes = Prefix(32, (0, 2)), Prefix(16, (3, 4))
    load = workload.Workload(Shape(decodes([40] * 5), SMALL, prefixes=prefixes), copies=1)
    table = load.table[:, :3]
    assert (table[0, :2] == table[2, :2]).all()
    assert table[3, 0] == table[4, 0]
    assert sorted(set(table.flat)) == [*range(15 - 3)]


@pytest.mark.parametrize("seed", range(5))
def test_the_random_batches_are_within_their_bounds(seed):
    shapes = batches.drawn(seed)
    assert shapes == batches.drawn(seed) != batches.drawn(seed + 1)
    assert [shape.is_decode for shape in shapes.values()] == [True] * 12 + [False] * 12
    assert sum(shape.kv_dtype == batches.FP8 for shape in shapes.values()) == 3
    for name, shape in shapes.items():
        new, lengths = np.array(shape.requests).T
        assert workload.copies_for(shape) * shape.cache_bytes < 18e9
        if name.startswith("decode"):
            assert len(new) <= 256
            assert lengths.sum() <= 2**20
        if name.startswith("prefill"):
            assert 256 <= new.sum() <= 8192
            assert ((lengths > new) == int(name[-1]) % 2).all()
