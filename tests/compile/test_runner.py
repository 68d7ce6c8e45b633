import gc
import random
import subprocess
import sys
import weakref

import pytest
import torch

import attnreg
from attnreg import AttnregWarning, CaptureError, GraphMode, StepError
from tests.compile.support import OPS, Counting, compiled_engine, copying, dynamo_compiles
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine

pytestmark = pytest.mark.filterwarnings("error::attnreg.AttnregWarning", "ignore:.* is untested")

STEPS = ({"a": 7, "b": 1}, {"a": 1}, {"a": 1, "b": 1}, {"c": 1}, {"c": 2}, {"a": 1, "d": 9}, {})


def run_steps(engine):
    for work in STEPS:
        engine.step(work)
    return engine.runner.stats


def after(change):
    """Wraps the toy model so that `change`, which must keep its values, takes its result."""
    return lambda model: lambda **inputs: change(model(**inputs))


@pytest.mark.parametrize("mode", GraphMode)
def test_every_step_runs_the_compiled_pieces_and_never_the_model(mode):
    compiler = Counting()
    engine = compiled_engine([FULL, None, SLIDING], mode=mode, compiler=compiler, mixed_sizes=[8])
    calls, runs = engine.model.calls, compiler.runs
    assert run_steps(engine).compiled_steps == len(STEPS)
    assert (engine.model.calls - calls, compiler.runs - runs) == (0, 3 * len(STEPS))
    engine.runner.verify()


def test_nothing_compiles_or_captures_in_200_random_steps():
    engine = compiled_engine([STATE, FULL], variants=["double"], mixed_sizes=[1, 2, 8])
    stats, rng = engine.runner.stats, random.Random(0)
    before = dynamo_compiles(), stats.compilations, stats.graphs, engine.model.calls
    sizes = set()
    for _ in range(200):
        for name in [name for name, rows in engine.history.items() if len(rows) > 12]:
            engine.finish(name)
        work = {name: rng.choice([1, 1, 1, 4]) for name in rng.sample("abcd", rng.randrange(5))}
        with rng.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])():
            sizes.add(engine.step(work, variant=rng.choice([None, "double"])).num_tokens)
    assert (dynamo_compiles(), stats.compilations, stats.graphs, engine.model.calls) == before
    assert stats.compiled_steps == 200
    assert sizes > {0, 1, 2}
    assert all(stats.steps.values())


def test_it_traces_once_and_compiles_equal_layers_once():
    before = dynamo_compiles()
    stats = compiled_engine([FULL] * 6, mixed_sizes=[4], mode="PIECEWISE").runner.stats
    assert (dynamo_compiles() - before, stats.compilations, stats.graphs) == (1, 3, 7)


def test_layers_with_nothing_between_them_make_no_graph_and_keep_padding_finite():
    def adjacent(model):
        def forward(positions, x):
            return attnreg.recurrent(attnreg.recurrent(x, layer=0), layer=1)

        return forward

    def unkind(module, example_inputs):
        raise AssertionError("there is nothing to compile")

    options = {"wrap": adjacent, "mode": "PIECEWISE", "mixed_sizes": [8]}
    engines = (
        compiled_engine([STATE] * 2, compiler=unkind, **options),
        Engine([STATE] * 2, **options),
    )
    outs = []
    for engine in engines:
        for work in ({"a": 8}, {"b": 3}):
            batch, x, _ = engine.schedule(work)
            out = engine.runner.run(batch, x=x)
        outs.append(out.as_strided((8, WIDTH), (WIDTH, 1)))
    torch.testing.assert_close(*outs)
    assert not outs[0][3:].any()
    assert engines[0].runner.stats.graphs == 1  # the copy of the result


def test_full_graphs_clear_no_output():
    engine = compiled_engine(mode="FULL")
    for captured in engine.runner._model.graphs.values():
        calls = [call.function for call in captured.program[0].__self__.calls]
        assert torch.ops.aten.zero_.default not in calls


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_listed_operators_run_between_piecewise_graphs(mode):
    wrap = after(lambda out: OPS.pair(out)[0] - 1)
    engine = compiled_engine(wrap=wrap, split_ops=[OPS.pair], mode=mode, mixed_sizes=[16])
    run_steps(engine)
    program = engine.runner._model.graphs[
        attnreg.GraphKey(GraphMode[mode], 16, False, None)
    ].program
    assert len(program) == {"FULL": 1, "PIECEWISE": 7}[mode]


def test_results_keep_their_nesting():
    def nested(model):
        return lambda positions, x: {"out": model(positions, x), "rest": [positions, None, x[:, 0]]}

    engine = compiled_engine(wrap=nested, mixed_sizes=[2])
    for work in ({"a": 2}, {"b": 5}):
        batch, x, histories = engine.schedule(work)
        result = engine.runner.run(batch, x=x)
        engine.expect(result["out"], histories)
        positions = torch.arange(len(x), dtype=torch.int32)
        torch.testing.assert_close(result["rest"], [positions, None, x[:, 0]])


def test_verify_catches_a_compiler_that_is_wrong():
    def wrong(module, example_inputs):
        return lambda *args: [result * 1.5 for result in module(*args)]

    for mode in ("FULL", "NONE"):
        with pytest.raises(attnreg.VerificationError, match="differs from eager"):
            compiled_engine([FULL], compiler=wrong, mode=mode, mixed_sizes=[4]).runner.verify()


def test_a_view_that_turns_out_to_copy_is_not_left_out_of_the_replay():
    def transposing(module, example_inputs):
        return lambda *args: [result.mT.contiguous().mT for result in module(*args)]

    wrap = after(lambda out: OPS.pair(out.reshape(-1))[0].view(-1, WIDTH) - 1)
    with pytest.raises(CaptureError, match="other strides than it traced"):
        compiled_engine([STATE], wrap=wrap, split_ops=[OPS.pair], compiler=transposing)


def test_control_flow_on_the_device_is_compiled():
    wrap = after(lambda out: torch.cond(out.sum() > 0, lambda x: x + 0, lambda x: x * 1, (out,)))
    run_steps(compiled_engine([FULL], wrap=wrap, mode="NONE", strict=True))


def branching(out):
    return out + 0 if out.shape[0] > 4 else out * 1


def test_sizes_outside_the_guards_run_uncompiled_and_are_counted():
    with pytest.warns(AttnregWarning, match=r"assumes tokens > 4 at .*test_runner\.py"):
        engine = compiled_engine(wrap=after(branching), mixed_sizes=[2, 8])
    stats = run_steps(engine)
    assert stats.reasons[stats.not_compiled[0]] == 3  # the steps that are padded to two tokens
    assert stats.compiled_steps == len(STEPS) - 3


def test_a_model_that_treats_one_token_apart_is_right_at_one_token():
    wrap = after(lambda out: out + (1 if out.shape[0] == 1 else 0))
    engine = compiled_engine([FULL], wrap=wrap, strict=True)
    for work, added in (({"a": 2}, 0), ({"a": 1}, 1)):
        batch, x, histories = engine.schedule(work)
        engine.expect(engine.runner.run(batch, x=x) - added, histories)
    assert engine.runner.stats.compiled_steps == 2


def test_strict_refuses_a_graph_or_a_step_outside_the_guards():
    with pytest.raises(CaptureError, match="assumes tokens > 4"):
        compiled_engine([FULL], wrap=after(branching), strict=True)
    engine = compiled_engine([FULL], wrap=after(branching), strict=True, mode="NONE")
    engine.step({"a": 5})
    before = engine.snapshot()
    with pytest.raises(StepError, match="a step of 3 tokens is not compiled"):
        engine.step({"b": 3})
    torch.testing.assert_close(engine.snapshot(), before)


def untraceable(out):
    torch._dynamo.graph_break()
    return out


def test_an_untraceable_model_gets_uncompiled_graphs_and_its_line_is_named():
    line = rf"test_runner\.py:{untraceable.__code__.co_firstlineno + 1} \(torch._dynamo.graph_break"
    with pytest.warns(AttnregWarning, match=line):
        engine = compiled_engine(wrap=after(untraceable))
    stats = run_steps(engine)
    assert stats.steps == {"FULL": 3, "PIECEWISE": 4, "NONE": 0}
    assert (stats.compiled_steps, stats.reasons) == (0, {stats.not_compiled[0]: len(STEPS)})
    with pytest.raises(CaptureError, match=line):
        compiled_engine(wrap=after(untraceable), strict=True)


def test_a_read_on_the_host_is_named():
    wrap = after(lambda out: out + 0 * out.argmax().item())
    with pytest.warns(AttnregWarning, match=r"test_runner\.py.*argmax\(\)\.item\(\)"):
        run_steps(compiled_engine([FULL], wrap=wrap, mode="NONE"))


def test_a_compiler_that_fails_or_is_switched_off_is_reported():
    def broken(module, example_inputs):
        raise RuntimeError("no C++ compiler")

    with pytest.warns(AttnregWarning, match=r"not compiled: no C\+\+ compiler"):
        run_steps(compiled_engine([FULL], compiler=broken))
    with torch.compiler.set_stance("force_eager"), pytest.warns(AttnregWarning, match="not comp"):
        run_steps(compiled_engine([FULL]))


def test_listed_operators_are_never_captured_for_want_of_a_trace():
    with pytest.raises(attnreg.ConfigError, match="need a plan with compile=True"):
        Engine(runner={"split_ops": [OPS.pair]})
    with pytest.warns(AttnregWarning), pytest.raises(CaptureError, match="split_ops needs"):
        compiled_engine(wrap=after(untraceable), split_ops=[OPS.pair])


def test_runners_share_no_code_and_never_reach_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        layers = ([FULL], [SLIDING], [FULL, None], [FULL])
        engines = [compiled_engine(each, mode="NONE", strict=True) for each in layers]
    for engine in engines:
        assert run_steps(engine).compiled_steps == len(STEPS)


def test_nothing_outlives_the_runner():
    made = []

    def compiler(module, example_inputs):
        made.append(weakref.ref(run := copying(module, example_inputs)))
        return run

    def wrap(model):
        def forward(positions, x):
            if not torch.compiler.is_compiling() and not made:
                made.append(weakref.ref(x.untyped_storage()))
            return model(positions, x)

        return forward

    engine = compiled_engine([FULL], compiler=compiler, wrap=wrap)
    weight = weakref.ref(engine.model.mlp[0].untyped_storage())
    engine.runner.close()
    gc.collect()
    assert [each() for each in made] == [None] * 3
    del engine
    gc.collect()
    assert weight() is None


def test_dynamo_is_not_imported_unless_compiling():
    code = "import attnreg, sys; attnreg.Runner; sys.exit('torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("backend", "steps"), [("aot_eager", STEPS), ("inductor", [{"a": 1}] * 2)])
def test_the_layers_trace_under_an_engines_own_compile(backend, steps):
    torch.compiler.reset()

    def wrap(model):
        return torch.compile(model, backend=backend, fullgraph=True, dynamic=True)

    engine = Engine([FULL, STATE], wrap=wrap, mode="NONE")
    for work in steps:
        engine.step(work)
    assert not engine.model.calls
