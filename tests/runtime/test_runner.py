"""Inputs and outputs, faults, and `verify`."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import attnreg
from attnreg import Batch, GraphMode, TokenInput
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, STATE, WIDTH, Engine, Toy, plan_for


@pytest.mark.parametrize("mode", GraphMode)
def test_several_inputs_and_outputs(mode):
    plan, model = plan_for([FULL], mode=mode), Toy([FULL])

    def forward(positions, x, gain):
        return {"hidden": model(positions, x), "extra": (gain * positions, None)}

    inputs = {"x": TokenInput(torch.float32, (WIDTH,)), "gain": TokenInput(torch.int8)}
    runner = attnreg.Runner(plan, forward, attnreg.Cache.allocate(plan, 4), inputs=inputs)
    x, batch = torch.randn(3, WIDTH, requires_grad=True), Batch([3], [0], [[2]])
    result = runner.run(batch, x=x, gain=[5, 6, 7])
    torch.testing.assert_close(result["hidden"], model.oracle(x.detach()).float())
    result["hidden"].div_(2)  # the caller's to write to, in any mode
    assert (result["extra"][0].tolist(), result["extra"][1]) == ([0, 6, 14], None)
    with pytest.raises(attnreg.StepError, match=r"gain has values that torch\.int8 cannot hold"):
        runner.run(batch, x=x, gain=[5, 6, 300])


def test_two_runners_do_not_disturb_each_others_results():
    target, drafter = Engine([FULL, FULL]), Engine([FULL], speculative_tokens=1)
    for count in (3, 1, 1):
        batch, x, histories = target.schedule({"a": count})
        out = target.runner.run(batch, x=x)
        drafter.step({"a": 2})
        target.expect(out, histories)


def test_code_that_reads_back_is_refused_or_runs_between_graphs():
    def reads(x):
        return x * 2 + 0 * x.sum().item()

    def plain(model):
        return lambda positions, x: model(positions, reads(x) / 2)

    def declared(model):
        return lambda positions, x: model(positions, attnreg.eagerly(reads, x) / 2)

    with pytest.raises(attnreg.HostReadError, match="PIECEWISE mixed graph of 16 tokens"):
        Engine(wrap=plain)
    with pytest.raises(attnreg.CaptureError, match=r"name it in Config\.uncapturable"):
        Engine(wrap=declared)
    engine = Engine(wrap=declared, uncapturable=["reads"])
    assert [engine.step({"a": count}).mode for count in (3, 1)] == ["PIECEWISE"] * 2


def test_a_hook_that_raises_leaves_the_runner_usable():
    faults = []

    class Flaky(ReferenceBackend):
        def replay(self, metadata, step):
            if faults:
                raise faults.pop()

    engine = Engine(registry=registry_of(make_plugin("flaky", build=Flaky)), mode="FULL")
    batch, x, histories = engine.schedule({"a": 3})
    faults.append(OSError("lost"))
    with pytest.raises(attnreg.PluginError, match=r"flaky on group 0.*replay raised OSError: lost"):
        engine.runner.run(batch, x=x)
    engine.expect(engine.runner.run(batch, x=x), histories)


def test_running_out_of_memory_names_the_graph_and_closes_everything():
    closed = []

    class Hungry(attnreg.RecordedDriver):
        begun = 0

        def end(self, *, run=False):
            graph, self.begun = super().end(), self.begun + 1
            if self.begun == 3:
                raise torch.OutOfMemoryError("no room")
            return graph

        def close(self):
            closed.append(self)

    with pytest.raises(attnreg.CaptureError, match=r"FULL decode graph of 1 tokens.*no room"):
        Engine(mode="FULL_DECODE_ONLY", runner={"driver": Hungry()})
    assert len(closed) == 1
    assert Engine().step({"a": 2}).mode == "PIECEWISE"


def test_a_failed_start_closes_what_it_had_built():
    built, closed = [], []

    class Backend(ReferenceBackend):
        def close(self):
            closed.append(self)

    class Driver(attnreg.RecordedDriver):
        def close(self):
            closed.append(self)

    def build(context):
        if built:
            raise RuntimeError("no memory for a second workspace")
        built.append(Backend(context))
        return built[0]

    registry, driver = registry_of(make_plugin("once", build=build)), Driver()
    with pytest.raises(attnreg.PluginError, match="second workspace"):
        Engine([FULL, replace(FULL, scale=0.5)], registry=registry, runner={"driver": driver})
    assert closed == [built[0], driver]


def test_close_releases_the_backends_while_steps_are_still_held():
    built = []

    def build(context):
        built.append(weakref.ref(backend := ReferenceBackend(context)))
        return backend

    engine = Engine(registry=registry_of(make_plugin("watched", build=build)))
    step = engine.step({"a": 2})
    engine.runner.close()
    gc.collect()
    assert step.key
    assert [backend() for backend in built] == [None]


@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize(
    "options", [{}, {"speculative_tokens": 5}, {"max_seqs": 1, "page_size": 1}]
)
def test_verify_passes_and_touches_only_scratch(mode, options):
    engine = Engine([FULL, STATE], mode=mode, **options)
    engine.step({"a": 5})
    before = engine.snapshot()
    engine.runner.verify()
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)


def noisy(generator=None, keep_logits=False):
    def wrap(model):
        def forward(**inputs):
            out = model(**inputs)
            sampled = out + torch.randn(out.shape, generator=generator)
            return (out, sampled) if keep_logits else sampled

        return forward

    return Engine([FULL], wrap=wrap, decode_sizes=[1], mixed_sizes=[4]).runner


def test_verify_gives_both_runs_the_same_random_numbers_and_takes_none_of_the_callers():
    runner, before = noisy(), torch.get_rng_state()
    runner.verify()
    assert torch.equal(torch.get_rng_state(), before)


def test_verify_names_random_numbers_that_it_cannot_repeat():
    with pytest.raises(attnreg.VerificationError, match="depend on random numbers"):
        noisy(torch.Generator()).verify()
    with pytest.warns(attnreg.AttnregWarning, match=r"outputs \[1\] depend on random numbers"):
        noisy(torch.Generator(), keep_logits=True).verify()


def test_verify_catches_a_frozen_python_value():
    gain = [1.0]
    engine = Engine(wrap=lambda model: lambda positions, x: model(positions, x * gain[0]))
    gain[0] = 1.1
    with pytest.raises(attnreg.VerificationError, match="graph of 16 tokens differs from eager"):
        engine.runner.verify()


def test_verify_catches_lengths_frozen_at_capture():
    class Stale(ReferenceBackend):
        def attend(self, metadata, step, call):
            device = step.device._replace(seq_lens=torch.tensor(step.host.seq_lens))
            super().attend(None, replace(step, device=device), call)

    engine = Engine(registry=registry_of(make_plugin("stale", build=Stale)))
    with pytest.raises(attnreg.VerificationError, match="FULL decode graph"):
        engine.runner.verify()


def test_a_failed_capture_frees_its_graphs_while_the_error_is_still_held():
    graphs = []

    class Driver(attnreg.RecordedDriver):
        def end(self, *, run=False):
            graphs.append(weakref.ref(graph := super().end(run=run)))
            return graph

    def failing(model):
        return lambda positions, x: 1 / 0 if len(x) == 2 else model(positions, x)

    with pytest.raises(attnreg.CaptureError, match="of 2 tokens") as held:
        Engine(wrap=failing, runner={"driver": Driver()})
    gc.collect()
    assert held.value.__traceback__
    assert {graph() for graph in graphs} == {None}
