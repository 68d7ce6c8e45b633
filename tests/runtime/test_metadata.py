"""Metadata is never stale, never another graph's, and never overtaken."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import attnreg
from attnreg import Batch, GraphSupport, RecordedDriver, Support
from attnreg._metadata.buffers import split_message
from attnreg._metadata.pinned import BANK_STEPS
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin, registry_of
from tests.support.spy import spy_plugin
from tests.support.toy import FULL, SLIDING, WIDTH, Engine


class HostLengths(ReferenceBackend):
    """Takes its lengths as a host argument, which only the replay hook keeps current."""

    def allocate(self, step):
        return lambda: None

    def fill(self, task, step):
        task.seq_lens = step.host.seq_lens.tolist()

    def attend(self, task, step, call):
        seq_lens = attnreg.opaque(lambda: torch.tensor(task.seq_lens))
        device = step.device._replace(seq_lens=seq_lens)
        super().attend(None, replace(step, device=device), call)


def test_host_lengths_are_rebound_at_each_replay():
    registry = registry_of(make_plugin("host", build=HostLengths))
    engine = Engine([FULL], registry=registry, max_seq_len=130, max_tokens=126, mixed_sizes=[1])
    engine.step({"a": 126})
    assert [engine.step({"a": 1}).mode for _ in range(3)] == ["FULL"] * 3


def test_a_graphs_shape_is_the_upper_bound_whatever_the_lengths():
    log = []
    limits = {"max_seq_len": 131_073, "max_seqs": 2, "page_size": 1024, "decode_sizes": [2]}
    engine = Engine([FULL], registry=registry_of(spy_plugin(log)), **limits)
    for computed in ([1023, 1023], [2039, 7], [9]):
        batch = Batch([1] * len(computed), computed, [[0, 1], [2]][: len(computed)])
        engine.runner.run(batch, x=torch.zeros(len(computed), WIDTH))
    (shape,) = {step.shape for _, hook, step, _ in log if hook != "eager"}
    assert shape.max_seq_len == 131_073


def test_each_group_reads_its_own_page_table():
    engine, x = Engine([FULL, SLIDING]), torch.randn(3, WIDTH)
    tables = {0: [[1]], 1: [[7]]}
    engine.runner.run(Batch([2], [0], tables), x=x[:2])
    engine.expect(engine.runner.run(Batch([1], [2], tables), x=x[2:]), [(x, 1)])
    used = [kv.keys[:8].flatten(1).any(1).nonzero().item() for kv in engine.cache.kv.values()]
    assert used == [1, 7]


def test_each_variant_has_its_own_graphs_and_metadata():
    log = []
    engine = Engine([FULL], registry=registry_of(spy_plugin(log)), mode="FULL", variants=["lora"])
    for variant in (None, "lora", None):
        assert engine.step({"a": 2}, variant=variant).key.variant == variant
    plain, adapted, plain_again = (metadata for *_, metadata in log[-3:])
    assert plain is plain_again
    assert plain is not adapted


def test_a_pair_splits_the_steps_between_its_backends():
    log = []
    registry = registry_of(spy_plugin(log, "d"), spy_plugin(log, "p", page_sizes=(2,)))
    for mode in ("FULL", "PIECEWISE"):
        engine = Engine([FULL], registry=registry, backend="d", prefill_backend="p", mode=mode)
        for work in ({"a": 5}, {"a": 1}, {"a": 1, "b": 2}):
            engine.step(work)
        assert [name for name, *_ in log[-3:]] == ["p", "d", "p"]


def test_nothing_moves_after_a_large_eager_step():
    log = []
    registry = registry_of(spy_plugin(log, workspace_bytes=64))
    engine = Engine([FULL], registry=registry, mode="FULL_DECODE_ONLY", max_seqs=8, max_tokens=60)
    assert [engine.step(work).mode for work in ({"a": 60}, {"a": 1})] == ["NONE", "FULL"]
    assert len({each.data_ptr() for _, hook, _, each in log if hook == "eager"}) == 1
    assert len({step.device.positions.data_ptr() for _, _, step, _ in log}) == 1


def test_each_backend_has_a_zeroed_workspace_of_its_own():
    seen = []

    def build(context):
        seen.append(context.workspace.tolist())
        context.workspace.fill_(0xFF)
        return ReferenceBackend(context)

    support = Support(GraphSupport.ALWAYS, workspace_bytes=4)
    registry = registry_of(*(make_plugin(name, support, build=build) for name in "ab"))
    Engine([FULL, SLIDING], registry=registry, backend={0: "a", 1: "b"})
    assert seen == [[0] * 4] * 2


class LaggingDriver(RecordedDriver):
    """Queues uploads, and makes each only when the host waits for an event behind it."""

    def __init__(self):
        super().__init__()
        self.queue, self.arrived = [], []

    def upload(self, target, source, copied):
        self.queue.append(lambda: self.arrived.append(source.clone()))
        target.copy_(source)

    def record(self, event):
        event.pending = self.queue[-1]

    def event(self):
        class Event:
            pending = None

            def synchronize(event):
                while event.pending in self.queue:
                    self.queue.pop(0)()

        return Event()


def test_a_later_step_cannot_overtake_a_copy_that_has_not_run():
    plan, driver = Engine([FULL]).plan, LaggingDriver()
    runtime = attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 16), driver=driver)
    for computed in range(4, 64):
        runtime.load(runtime.prepare(Batch([1], [computed], torch.arange(16)[None], rows=[0])))
        assert 1 <= len(driver.queue) <= 2 * BANK_STEPS
    runtime.synchronize()
    sent = [split_message(each, groups=1).seq_lens[0].item() for each in driver.arrived]
    assert sent == list(range(5, 65))


@pytest.mark.parametrize("table", ["lists", "array", "tensor"])
def test_a_prepared_step_outlives_the_engines_own_arrays(table):
    engine = Engine()
    scheduled = [engine.schedule(work, table) for work in ({"a": 5}, {"a": 1})]
    steps = [engine.runner.prepare(batch) for batch, _, _ in scheduled]
    for step, (batch, x, histories) in zip(steps, scheduled, strict=True):
        batch.page_table[0][0], batch.computed_lens[0] = 0, 9
        engine.expect(engine.runner.run(step, x=x), histories)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_arrays_of_any_integer_type_give_the_same_step(dtype):
    engine = Engine([FULL], max_seqs=8)
    engine.free_pages.sort()  # the ids fit every type, and their slots do not
    for work in ({"a": 7, "b": 4}, {"a": 1, "b": 1}):
        batch, x, histories = engine.schedule(work, "array")
        fields = (batch.query_lens, batch.computed_lens, batch.page_table)
        batch = Batch(*(np.asarray(each).astype(dtype) for each in fields))
        engine.expect(engine.runner.run(batch, x=x), histories)


def test_a_hook_that_is_set_on_the_backend_object_is_called():
    seen = []

    class Late(ReferenceBackend):
        def allocate(self, step):
            self.fill = lambda metadata, step: seen.append(step.host.seq_lens[0])

    engine = Engine([FULL], registry=registry_of(make_plugin("late", build=Late)))
    for work in ({"a": 5}, {"a": 1}, {"a": 1}):
        engine.step(work)
    assert seen[-3:] == [5, 6, 7]


def test_reshaping_a_result_in_place_does_not_change_the_next():
    engine = Engine([FULL])
    engine.step({"a": 3})
    for _ in range(2):
        batch, x, histories = engine.schedule({"a": 1})
        engine.expect(out := engine.runner.run(batch, x=x), histories)
        out.t_()


def test_host_inputs_work_in_and_out_of_inference_mode():
    engine = Engine([FULL])
    for inference in (True, False, True):
        batch, x, histories = engine.schedule({"a": 3})
        with torch.inference_mode(inference):
            engine.expect(engine.runner.run(batch, x=x.tolist()), histories)


def test_a_graph_that_is_not_the_plans_is_refused():
    plan = Engine([FULL]).plan
    runtime = attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 8))
    with pytest.raises(attnreg.StepError, match="not one of the plan's"):
        runtime.prepare_capture(attnreg.GraphKey(attnreg.GraphMode.FULL, 16, True, None))
