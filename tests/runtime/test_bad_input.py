"""A refusal names its cause and changes nothing."""

import dataclasses

import numpy as np
import pytest
import torch

import attnreg
from attnreg import Batch, StepError
from tests.support.toy import FULL, STATE, WIDTH, Engine

GOOD = Batch([2, 1], [0, 3], [[0], [1]], [0, 1])


@pytest.fixture(scope="module")
def engine():
    engine = Engine([FULL, STATE], max_seq_len=1024)
    engine.step({"a": 3})
    return engine


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_lens": [3, 1]}, "x must be .* query_lens add up to 4"),
        ({"query_lens": [3, 0]}, r"query_lens\[1\] is 0"),
        ({"query_lens": [2.0, 1.0]}, "query_lens must be a flat list of integers"),
        ({"query_lens": [[2], [1, 1]]}, "query_lens must be a flat list"),
        ({"query_lens": [2**63, 1]}, "query_lens"),
        ({"query_lens": [16, 1]}, "max_tokens is 16"),
        ({"query_lens": [1] * 5, "computed_lens": [0] * 5}, "max_seqs is 4"),
        ({"query_lens": torch.ones(2, dtype=int, device="meta")}, "must be on the host"),
        ({"computed_lens": [0]}, "computed_lens has 1 entries for 2 requests"),
        ({"computed_lens": [0, -1]}, r"computed_lens\[1\] is -1"),
        ({"computed_lens": [0, 1024]}, "is 1025 for request 1; max_seq_len is 1024"),
        ({"computed_lens": [0, 4]}, r"page_table\[1\] has 1 pages; the request needs 2"),
        ({"page_table": None}, "page_table is missing for group 0"),
        ({"page_table": [[0]]}, "a row for each of the 2 requests"),
        ({"page_table": [0, 1]}, "each row of page_table"),
        ({"page_table": [[0], [1024]]}, r"page_table\[1\]\[0\] is 1024"),
        ({"page_table": np.array([[-1], [1]])}, r"page_table\[0\]\[0\] is -1"),
        ({"page_table": np.array([[0], [2**32]])}, "is 4294967296"),
        ({"page_table": np.ones((2, 1))}, "page_table must be integers"),
        ({"page_table": np.ones((2, 0), int)}, "has 0 pages"),
        ({"page_table": torch.ones(2, 1)}, "page_table must be integers"),
        ({"page_table": torch.ones(2, 1).short()}, "int32 or int64, not torch.int16"),
        ({"page_table": torch.ones(2, dtype=int)}, r"two dimensions.* shape is \(2,\)"),
        ({"page_table": torch.ones(3, 1, dtype=int)}, r"2 requests, unless `rows`.* \(3, 1\)"),
        ({"page_table": torch.ones(2, 1, dtype=int, device="meta")}, "tensor on meta"),
        ({"page_table": [[1], [1]], "computed_lens": [2, 3]}, "two new tokens in one slot"),
        ({"page_table": [[2, 0], [1, 1]], "computed_lens": [0, 4]}, r"\[1\] has page 1 twice"),
        ({"state_slots": None}, "state_slots is needed"),
        ({"state_slots": [0, 4]}, r"state_slots\[1\] is 4"),
        ({"state_slots": [1, 1]}, "same slot"),
        ({"variant": "lora"}, "variant is 'lora'"),
        ({"x": torch.zeros(3, WIDTH, dtype=torch.half)}, "x must be torch.float32"),
        ({"x": torch.zeros(3, 1)}, r"of shape \(3, 16\)"),
        ({"x": torch.zeros(3, WIDTH, device="meta")}, "x is a tensor on meta"),
        ({"x": ["a", "b", "c"]}, "x is not an array of numbers"),
    ],
)
def test_a_bad_step_is_named_and_the_next_is_right(engine, changes, message):
    changes = dict(changes)
    x = changes.pop("x", torch.ones(3, WIDTH))
    before, steps = engine.snapshot(), dict(engine.runner.stats.steps)
    with pytest.raises(StepError, match=message):
        engine.runner.run(dataclasses.replace(GOOD, **changes), x=x)
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    assert engine.runner.stats.steps == steps
    engine.step({"a": 1})


def test_missing_inputs_and_foreign_steps_are_refused(engine):
    with pytest.raises(StepError, match=r"the inputs are \['x'\]; the step has \['y'\]"):
        engine.runner.run(GOOD, y=torch.ones(3, WIDTH))
    with pytest.raises(StepError, match="not prepared by this runner"):
        engine.runner.run(Engine([FULL, STATE]).runner.prepare(GOOD), x=torch.ones(3, WIDTH))
    with pytest.raises(StepError, match=r"needs an attnreg\.Batch"):
        engine.runner.run([2, 1], x=torch.ones(3, WIDTH))
    with pytest.raises(StepError, match="step must be what prepare returns, not Batch"):
        engine.runner.accept(GOOD, [0, 0])


def test_every_call_after_close_is_refused():
    with Engine([FULL, STATE]).runner as runner:
        step = runner.prepare(GOOD)
    runner.close()
    for call in (lambda: runner.prepare(GOOD), lambda: runner.run(step), runner.verify):
        with pytest.raises(StepError, match=r"close\(\) has been called"):
            call()


def qkv(positions, heads=4):
    return torch.ones(len(positions), heads + 4, 16).split([heads, 2, 2], 1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda p: p, "did not run 1 of the plan's layers"),
        (lambda p: [attnreg.attention(*qkv(p), layer=0) for _ in "ab"], "ran twice"),
        (lambda p: attnreg.attention(qkv(p)[0], None, None, layer=0), "give key and value"),
        (lambda p: attnreg.attention(*qkv(p), layer=1), "no attention layer 1"),
        (lambda p: attnreg.attention(*qkv(p, 8), layer=0), "layer 0: query must be"),
        (lambda p: attnreg.attention(*qkv(p), layer=0, sinks=torch.ones(4)), "has no sinks"),
        (lambda p: attnreg.attention(*qkv(p), layer=0).sum(), "a row for each"),
    ],
)
def test_a_model_that_differs_from_its_plan_is_refused_at_start_up(forward, message):
    with pytest.raises(StepError, match=message):
        Engine([FULL], wrap=lambda model: lambda positions, x: forward(positions))


def test_a_plan_for_another_device_is_refused():
    plan = Engine([FULL]).plan
    config = dataclasses.replace(plan.config, device="ascend-910b")
    with pytest.raises(attnreg.ConfigError, match="no npu device"):
        attnreg.Runtime(dataclasses.replace(plan, config=config), attnreg.Cache())
