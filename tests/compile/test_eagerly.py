"""Code that reads back to the host, in a model that is compiled."""

import pytest
import torch

from attnreg import AttnregWarning, CaptureError, StepError, eagerly
from tests.compile.support import compiled_engine
from tests.compile.test_runner import STEPS, after, run_steps
from tests.support.toy import FULL, STATE, Engine, running_mean

pytestmark = pytest.mark.filterwarnings("error::attnreg.AttnregWarning", "ignore:.* is untested")


def rescale(out, rows, *, power):
    """Returns results with one row a token, with more, and with none."""
    assert rows == len(out)
    scale = torch.tensor(2.0 ** int(out.argmax() % 3)) ** power
    return {"scaled": out * scale, "twice": torch.cat([out, out, out[:1]]), "by": (scale, "text")}


def through_the_host(out):
    found = eagerly(rescale, out, out.shape[0], power=2.0)
    return (found["scaled"] / found["by"][0] + found["twice"][out.shape[0] : -1]) / 2


def in_place(out):
    shift, shifted = 3, out + 3
    eagerly(lambda rows: [rows.sub_(shift), rows.tolist()].clear(), shifted[None])
    return shifted


@pytest.mark.parametrize("change", [through_the_host, in_place])
def test_it_runs_between_compiled_pieces(change):
    engine = compiled_engine([FULL], wrap=after(change), uncapturable=["it"], mixed_sizes=[1, 8])
    stats = run_steps(engine)
    assert (stats.compiled_steps, stats.steps["PIECEWISE"]) == (len(STEPS), len(STEPS) - 1)


def test_a_mixers_own_calls_are_not_taken_for_the_models():
    def wrap(model):
        model.mixers[0] = lambda rows, state: eagerly(running_mean, rows, state)
        return after(through_the_host)(model)

    engine = compiled_engine([STATE], wrap=wrap, uncapturable=["it"], mixed_sizes=[8])
    assert run_steps(engine).compiled_steps == len(STEPS)


def closes_over_the_size(out):
    rows = len(out)
    return eagerly(lambda x: x[:rows].clone(), out)


def grows_unevenly(out):
    return out + 0 * eagerly(lambda x: x[::4].clone(), out).sum()


@pytest.mark.parametrize("change", [closes_over_the_size, grows_unevenly])
def test_a_call_that_the_trace_would_freeze_wrongly_leaves_the_model_uncompiled(change):
    with pytest.warns(AttnregWarning, match="through eagerly changes with the token count"):
        run_steps(compiled_engine([FULL], wrap=after(change), uncapturable=["it"]))


@pytest.mark.parametrize("rule", [lambda n: n == 1, lambda n: 1.0 * torch.sym_max(2 - n, 0)])
def test_a_value_that_differs_only_for_one_token_is_not_frozen(rule):
    def add_the_difference(out):
        rows = out.shape[0]
        return eagerly(lambda x, alone: x + (alone - (len(x) == 1)), out, rule(rows))

    wrap = after(add_the_difference)
    engine = compiled_engine([FULL], wrap=wrap, uncapturable=["it"], mixed_sizes=[1, 8])
    for work in ({"a": 5}, {"a": 1}):
        engine.step(work)
    assert engine.runner.stats.compiled_steps == 2


def test_a_shape_that_the_rehearsal_did_not_show_is_refused():
    wrap = after(lambda out: out + 0 * eagerly(lambda x: x[:2].clone(), out).sum())
    engine = compiled_engine([FULL], wrap=wrap, mode="NONE")
    engine.step({"a": 2})
    with pytest.raises(StepError, match="returned other shapes"):
        engine.step({"a": 1})


def test_it_is_kept_out_of_full_graphs():
    with pytest.raises(CaptureError, match="rescale must run eagerly"):
        compiled_engine([FULL], wrap=after(through_the_host))


def test_it_works_under_an_engines_own_compile():
    def wrap(model):
        return torch.compile(after(through_the_host)(model), backend="eager", dynamic=True)

    engine = Engine([FULL], wrap=wrap, mode="NONE")
    run_steps(engine)
    assert not engine.model.calls
