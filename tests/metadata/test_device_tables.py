"""A table that stays on the device is read there, in stream order, and checked there."""

import numpy as np
import pytest
import torch

import attnreg
from attnreg import Batch, GraphMode, StepError
from attnreg._graphs.drivers.reads import forbid_host_reads
from tests.support.plugins import CPU_BACKENDS, make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine

WORK = ({"a": 7, "b": 1, "c": 3}, {"c": 1, "a": 1}, {"a": 1, "d": 9}, {"d": 1}, {})


@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize("page_size", [1, 4])
def test_steps_through_rows_are_right_and_read_nothing_back(mode, page_size):
    engine = Engine([FULL, SLIDING, STATE], mode=mode, page_size=page_size)
    for work in WORK:
        batch, x, histories = engine.schedule(work, "rows")
        with forbid_host_reads(torch.device("cpu")):
            out = engine.runner.run(batch, x=x)
        engine.expect(out, histories)


def test_the_table_is_read_when_the_step_runs_and_may_move_between_steps():
    engine, x = Engine([FULL]), torch.randn(7, WIDTH)
    table, rows = torch.full((3, 2), -1), np.array([2])
    step = engine.runner.prepare(Batch([6], [0], table, rows=rows))
    table[2], rows[0] = torch.tensor([9, 4]), 0
    engine.expect(engine.runner.run(step, x=x[:6]), [(x[:6], 6)])
    moved = torch.tensor([[9, 4, 0]], dtype=torch.int32)
    engine.expect(engine.runner.run(Batch([1], [6], moved, rows=[0]), x=x[6:]), [(x, 1)])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1], [2, 2**32 + 5]], "request 1 in group 0, column 1 .* out of range"),
        ([[-1, 1], [2, 3]], "request 0 in group 0, column 0 .* out of range"),
        ([[0, 1], [2, 65]], "out of range"),  # a scratch page
        ([[0, 1], [2, 1]], "two new tokens in one slot"),
        ([[0, 1], [3, 3]], "request 1 .* lists twice"),
    ],
)
@pytest.mark.parametrize("rows", [None, [0, 1]])
def test_on_the_cpu_a_fault_raises_before_anything_is_written(derivation, table, message, rows):
    # A full graph would hold the fused kernels, which in earnest run only on a GPU.
    graphs = {"mode": "FULL_DECODE_ONLY", "decode_sizes": [4]}
    engine = Engine([FULL], **(graphs if derivation == "torch" else {"mode": "NONE"}))
    engine.step({"a": 2})
    before, batch = engine.snapshot(), Batch([1, 1], [5, 5], torch.tensor(table), rows=rows)
    with pytest.raises(StepError, match=f"step 2 has no valid result: .*{message}"):
        engine.runner.run(batch, x=torch.ones(2, WIDTH))
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    engine.step({"a": 1})


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_no_backend_is_given_a_scratch_page_for_a_request(backend):
    engine = Engine([FULL], backend=backend, mode="NONE")
    for page in (engine.num_pages, engine.num_pages + engine.plan.scratch_pages - 1):
        batch = Batch([1, 1], [5, 6], torch.tensor([[0, page], [1, 2]]))
        with pytest.raises(StepError, match=r"request 0 in group 0, column 1 .* out of range"):
            engine.runner.run(batch, x=torch.ones(2, WIDTH))


@pytest.mark.parametrize(
    ("table", "rows", "message"),
    [
        (torch.zeros(2, 2, dtype=int), [0, 2], r"rows\[1\] is 2, outside 0 to 1"),
        (np.zeros((2, 2), int), [0, -1], r"rows\[1\] is -1"),
        ([[0], [1]], [5, 0], r"rows\[0\] is 5"),
        ([[0], [1], [99]], [2, 0], r"page_table\[2\]\[0\] is 99"),
        (torch.zeros(2, 2, dtype=int), [0], "rows has 1 entries for 2 requests"),
        (torch.zeros(2, 0, dtype=int), [1, 0], r"page_table\[1\] has 0 pages"),
    ],
)
def test_bad_rows_are_refused_at_once(table, rows, message):
    with pytest.raises(StepError, match=message):
        Engine([FULL], mode="NONE").runner.prepare(Batch([1, 1], [0, 0], table, rows=rows))


def shared_decode(engine, table):
    """The second request writes the last token of a page that the first has in its context."""
    generator = torch.Generator().manual_seed(0)
    for tensor in (engine.cache.kv[0].keys, engine.cache.kv[0].values):
        tensor.copy_(torch.randn(tensor.shape, generator=generator))
    x = torch.randn(2, WIDTH, generator=generator).to(engine.device)
    return engine.runner.run(Batch([1, 1], [5, 3], table), x=x)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_decode_that_reads_what_another_request_writes_keeps_its_full_graph(backend):
    table, options = [[0, 1], [0, 2]], {"mode": "FULL_DECODE_ONLY", "decode_sizes": [4]}
    expected = shared_decode(Engine([FULL], **options), table)
    engine = Engine([FULL], backend=backend, **options)
    torch.testing.assert_close(shared_decode(engine, torch.tensor(table)), expected)
    assert engine.runner.stats.steps["FULL"] == 1


def test_a_backend_that_was_promised_unshared_decodes_is_never_given_another(derivation):
    engine = Engine([FULL], registry=registry_of(make_plugin("old", contract=1)), mode="NONE")
    with pytest.raises(StepError, match="a page that another request writes"):
        shared_decode(engine, torch.tensor([[0, 1], [0, 2]]))
    shared_decode(engine, [[0, 1], [0, 2]])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_whatever_stands_behind_the_window_is_ignored(form):
    engine, x = Engine([SLIDING]), torch.randn(15, WIDTH)
    engine.runner.run(Batch([14], [0], [[0, 1, 2, 3]]), x=x[:14])
    engine.cache.kv[0].values[:2] = torch.nan
    for behind in ([0, 1], [-1, -1], [10**6, 3]):
        batch = Batch([1], [14], form([[*behind, 2, 3]]))
        engine.expect(engine.runner.run(batch, x=x[14:]), [(x, 1)])


def test_the_host_sends_one_message_whatever_the_context_and_the_groups():
    class Driver(attnreg.RecordedDriver):
        def upload(self, target, source, copied):
            sizes.extend([source.nbytes] * bool(source.nbytes))
            super().upload(target, source, copied)

    sizes = []
    engine = Engine([FULL, SLIDING], runner={"driver": Driver()}, mode="NONE", max_seq_len=4096)
    sizes.clear()
    for computed in (1, 4000):
        batch = Batch([1], [computed], torch.arange(1024)[None], rows=[0])
        engine.runner.run(batch, x=torch.ones(1, WIDTH))
    assert sizes == [sizes[0]] * 2
    assert sizes[0] < 2048
