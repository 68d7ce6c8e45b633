"""Faults that other engines shipped on these kernels. The GPU tests run the same class."""

import contextlib

import numpy as np
import pytest
import torch

from attnreg import AttentionSpec, Batch, Latent
from tests.doubles import flashinfer
from tests.support.toy import Engine

GQA = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128)
SLIDING = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=128, window=21)
MLA = AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64))
OPTIONS = {"dtype": "bfloat16", "page_size": None, "max_tokens": 256, "max_seq_len": 256}


class ShippedFaults:
    """Needs the fixtures `backend`, a name, and `start`, which makes an `Engine`."""

    @pytest.fixture
    def engine(self, backend, start):
        layers = [MLA] if backend == "flashinfer_mla" else [GQA, SLIDING]
        sizes = {"decode_sizes": [1, 2], "mixed_sizes": [8]}
        return lambda **options: start(layers, backend=backend, **{**sizes, **options})

    @pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL"])
    @pytest.mark.parametrize("work", [{"a": 7}, {"a": 3, "b": 1, "c": 2, "d": 1}])
    def test_7_tokens_padded_to_8(self, engine, mode, work):
        running = engine(mode=mode)
        assert running.step(work).padded_tokens == 8
        running.step(dict.fromkeys(work, 1))

    def test_lengths_are_not_those_of_the_capture(self, engine):
        running = engine()
        running.step({"a": 126})
        assert [running.step({"a": 1}).mode for _length in (127, 128, 129)] == ["FULL"] * 3

    def test_one_graph_serves_even_and_skewed_lengths(self, engine):
        running = engine(max_seqs=2, max_seq_len=2048)
        for cache in running.cache.kv.values():
            cache.keys.normal_()
            cache.values.normal_()
        table = np.arange(running.num_pages).reshape(2, -1)
        x = running.schedule({"a": 1, "b": 1})[1]
        for computed in ([1023, 1023], [2039, 7], [9, 9]):
            replayed, eager = (
                running.runner.run(Batch([1, 1], computed, table, no_full_graph=veto), x=x).clone()
                for veto in (None, "to compare")
            )
            torch.testing.assert_close(replayed, eager, atol=2e-2, rtol=0)
        assert running.runner.stats.steps["FULL"] == 3

    def test_a_large_eager_step_leaves_the_graphs_their_workspace(self, engine):
        running = engine(max_seqs=8, decode_sizes=[1, 8])
        running.step({"a": 5})
        assert running.step({"b": 200, "c": 56}).mode == "NONE"
        assert running.step({"a": 1}).key.tokens == 1

    def test_a_step_keeps_its_schedule_when_the_next_is_planned_behind_it(self, engine, stall):
        running = engine()
        running.step({"a": 4, "b": 250})
        # Lengths 5 and 6, then one that is split into chunks and so has another schedule.
        queued = [running.schedule({name: 1}) for name in "aab"]
        stall()
        outputs = [running.runner.run(batch, x=x).clone() for batch, x, _ in queued]
        for output, (_, _, histories) in zip(outputs, queued, strict=True):
            running.expect(output, histories)


class TestOnTheDouble(ShippedFaults):
    @pytest.fixture(
        params=[
            ("flashinfer", "h100"),
            ("trtllm", "h100"),
            ("trtllm", "b200"),
            ("flashinfer_mla", "h100"),
            ("flashinfer_mla", "b200"),
        ],
        ids="-".join,
    )
    def route(self, request):
        return request.param

    @pytest.fixture
    def backend(self, route):
        return route[0]

    @pytest.fixture
    def start(self, route):
        with on_the_double(route[1]) as (start, _):
            yield start

    @pytest.fixture
    def stall(self):
        return lambda: None  # the double's copies stay unfinished until they are waited for


@contextlib.contextmanager
def on_the_double(device):
    """Gives a function that makes an `Engine` on the double, and the double's `Machine`."""

    def start(layers, **options):
        runner = {"driver": flashinfer.QueueDriver()}
        return Engine(layers, runner=runner, **{**OPTIONS, "device": device, **options})

    with flashinfer.installed(device) as machine:
        yield start, machine
