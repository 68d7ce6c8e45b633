"""Inductor's pieces under real graphs."""

import warnings

from attnreg import GraphMode
from attnreg.hf import Engine
from tests.compile.support import dynamo_compiles
from tests.gpu.test_models import DEVICE, LIMITS, SIZES, STEPS, Case, expected_steps, run_steps
from tests.support.models import llama_1b


def test_compiled_llama_1b_is_as_exact_as_eager_and_has_no_empty_graph(capfd):
    case = Case(llama_1b(DEVICE))
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine = Engine(case.model, backend="triton", compile=True, strict=True, **LIMITS, **SIZES)
    with engine:
        stats, traces = engine.runner.stats, dynamo_compiles()
        errors = case.errors(run_steps(engine, case.prompts))
        assert errors.max() <= 1.5 * case.eager_errors.max()
        assert stats.steps == expected_steps(GraphMode.FULL_AND_PIECEWISE)
        assert (stats.compiled_steps, dynamo_compiles()) == (len(STEPS), traces)
        engine.runner.verify()

    said = [capfd.readouterr().err, *(str(warning.message) for warning in caught)]
    assert not [text for text in said if "graph is empty" in text.lower()]
    pieces = case.model.config.num_hidden_layers + 1
    assert stats.graphs == len(SIZES["decode_sizes"]) + pieces * len(SIZES["mixed_sizes"])
    # The first piece, the middle ones and the last; twice if one token needs its own trace.
    assert stats.compilations in (3, 6)
