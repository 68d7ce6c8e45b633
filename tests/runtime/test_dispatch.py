"""A batch is classified once, from its query lengths and its computed tokens."""

import pytest
import torch

from attnreg import Batch
from tests.support.plugins import CPU_BACKENDS
from tests.support.toy import FULL, STATE, WIDTH, Engine


@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL"])
@pytest.mark.parametrize(
    ("drafts", "query_lens", "computed_lens", "decode"),
    [
        (3, [4], [0], False),
        (0, [1, 1], [9, 0], False),
        (3, [4, 4, 4, 1], [2, 2, 2, 2], False),
        (3, [1, 1, 1, 1], [2, 2, 2, 2], False),
        (3, [4, 4, 4], [2, 2, 2], True),
    ],
)
def test_only_true_decodes_take_a_decode_graph(mode, drafts, query_lens, computed_lens, decode):
    engine = Engine([FULL], mode=mode, speculative_tokens=drafts)
    table = [[3 * row, 3 * row + 1, 3 * row + 2] for row in range(len(query_lens))]
    assert engine.runner.prepare(Batch(query_lens, computed_lens, table)).key.decode == decode


@pytest.mark.parametrize(
    ("mode", "runs_as"),
    [("FULL_AND_PIECEWISE", "PIECEWISE"), ("FULL", "NONE"), ("FULL_DECODE_ONLY", "NONE")],
)
def test_a_batch_can_be_kept_out_of_full_graphs(mode, runs_as):
    engine = Engine(mode=mode)
    engine.step({"a": 2})
    assert engine.step({"a": 1}, no_full_graph="cascade attention").mode == runs_as
    assert engine.runner.stats.reasons["kept out of full graphs: cascade attention"] == 1


def test_layers_without_a_cache_do_not_cost_piecewise_graphs():
    engine = Engine([STATE, None, FULL, None], mode="PIECEWISE", mixed_sizes=[8])
    assert [group.layers for group in engine.plan.groups] == [(0,), (2,)]
    assert engine.runner.stats.graphs == 3
    assert engine.step({"a": 5}).mode == "PIECEWISE"


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_decode_that_reads_what_another_writes_sees_it(backend):
    engine = Engine([FULL], mode="FULL", backend=backend, mixed_sizes=[4], decode_sizes=[4])
    x = torch.randn(5, WIDTH)
    engine.runner.run(Batch([3], [0], [[7]]), x=x[:3])
    # The first request's prefix is the page that the second completes in this very step.
    step = engine.runner.prepare(Batch([1, 1], [4, 3], [[7, 2], [7]]))
    assert (step.key.decode, step.reason) == (False, "one request reads a page that another writes")
    engine.expect(engine.runner.run(step, x=x[[4, 3]]), [(x, 1), (x[:4], 1)])
