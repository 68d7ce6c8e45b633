"""The host's lengths are upper bounds, and the device takes the rejected drafts off them."""

import pytest
import torch

from attnreg import Batch, GraphMode, GraphSupport, Need, StepError, Support
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg_backends.reference import ReferenceBackend
from tests.support import recurrent, speculation
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine

FEW_GRAPHS = {"mode": "FULL_DECODE_ONLY", "decode_sizes": [16], "speculative_tokens": 3}


@pytest.mark.parametrize("mode", GraphMode)
def test_steps_are_queued_without_a_read(mode):
    engine = Engine([FULL, SLIDING], mode=mode, speculative_tokens=3)
    engine.step({"a": 7, "b": 1, "c": 4})
    steps = speculation.scheduled(engine, list("abc"), 10, lag=10)
    with forbid_host_reads(torch.device("cpu")):
        results = speculation.queue(engine, steps)
    speculation.judge(engine, steps, results)
    assert not [reason for reason in engine.runner.stats.reasons if "wait" in reason]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32])
def test_the_counts_are_read_when_the_step_runs(dtype):
    engine = Engine([FULL], decode_sizes=[4], mixed_sizes=[4])
    rejected = torch.tensor([9], dtype=dtype)
    engine.step({"a": 3})
    batch, x, histories = engine.schedule({"a": 1})
    step = engine.runner.prepare(Batch([1], [5], [[*batch.page_table[0], 9]], rejected=rejected))
    rejected.fill_(2)
    engine.expect(engine.runner.run(step, x=x), histories)


def test_a_backend_that_plans_on_the_host_gets_exact_lengths_and_the_wait_is_named():
    class OnHost(ReferenceBackend):
        def fill(self, metadata, step):
            assert step.host.seq_lens.tolist() == step.device.seq_lens.tolist()

    support = Support(GraphSupport.ALWAYS, needs=[Need.HOST_LENGTHS])
    registry = registry_of(make_plugin("planner", support, build=OnHost, contract=2))
    engine = Engine([FULL], registry=registry, speculative_tokens=3)
    speculation.speculate(engine)
    reason = "waited to read rejected: planner needs exact lengths on the host"
    assert engine.runner.stats.reasons == {reason: 6}
    assert "planner needs exact lengths on the host" in str(engine.plan)


@pytest.mark.parametrize(
    "rejected",
    [
        [0, 0],
        torch.zeros(3, dtype=torch.int32),
        torch.zeros(2, 1, dtype=torch.int32),
        torch.zeros(2),
        torch.zeros(2, dtype=torch.bool),
        torch.zeros(2, dtype=torch.int32, device="meta"),
    ],
    ids=["a list", "too many", "two dimensions", "floats", "flags", "another device"],
)
def test_counts_of_the_wrong_form_are_refused(rejected):
    runner = Engine([FULL], mode="NONE").runner
    with pytest.raises(StepError, match=r"rejected must be a tensor of integers on cpu.*\(2,\)"):
        runner.prepare(Batch([1, 1], [2, 2], [[0], [1]], rejected=rejected))


def check_a_bad_count_is_contained(engine, bad):
    engine.step({"a": 5, "b": 5})
    before, (batch, x, _) = engine.holdings("b"), engine.schedule({"a": 2, "b": 2})
    batch.rejected = torch.tensor([0, bad], device=engine.device)
    with pytest.raises(StepError, match=r"step 2 .* request 1, its entry in rejected is out of"):
        (engine.runner.run(batch, x=x), engine.runner.synchronize())
    torch.testing.assert_close(engine.holdings("b"), before, rtol=0, atol=0)
    engine.history = {name: history[:5] for name, history in engine.history.items()}
    engine.step({"a": 2, "b": 2})


@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_a_count_out_of_range_is_contained_and_reported(derivation, bad):
    check_a_bad_count_is_contained(Engine([FULL], **FEW_GRAPHS), bad)


def check_state_layers(engine):
    runner, layer = engine.runner, engine.layer
    device, text = layer.device, layer.draw(12)
    expected = layer.oracle(text)

    def run(computed, rejected, x):
        counts = None if rejected is None else torch.tensor([rejected], device=device)
        out = runner.run(Batch([len(x)], [computed], state_slots=[1], rejected=counts), x=x)
        runner.synchronize()
        return out.double()

    run(0, None, text[:4])
    run(4, 0, torch.cat([text[4:6], layer.draw(2)]))
    run(8, 2, torch.cat([text[6:7], layer.draw(3)]))
    before = [tensor[1].clone() for tensor in engine.cache.state[0]]
    for computed, rejected in ((12, 6), (6, None)):  # the host has lost track of the slot
        with pytest.raises(StepError, match="rejected more tokens than its state can take back"):
            run(computed, rejected, text[6:8])
    torch.testing.assert_close([t[1] for t in engine.cache.state[0]], before, rtol=0, atol=0)
    torch.testing.assert_close(run(12, 5, text[7:9]), expected[7:9], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(run(9, None, text[9:]), expected[9:], atol=1e-4, rtol=1e-4)


def test_a_state_takes_them_back_but_no_more_than_it_holds(derivation):
    check_state_layers(recurrent.Engine(recurrent.SMALL["mamba2"], **FEW_GRAPHS))


def test_a_state_that_holds_no_drafts_refuses_them():
    runner = Engine([FULL, STATE], speculative_tokens=2).runner
    batch = Batch([1], [3], [[0]], [0], rejected=torch.tensor([0]))
    with pytest.raises(StepError, match="state layers cannot take back drafts"):
        runner.run(batch, x=torch.ones(1, WIDTH))
