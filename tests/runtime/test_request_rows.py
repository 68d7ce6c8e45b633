"""Inputs and results with a row for each request."""

import pytest
import torch

import attnreg
from attnreg import GraphMode, RequestInput, StepError, TokenInput, last_tokens, per_request
from tests.support.toy import FULL, WIDTH, Engine

WORK = ({"a": 7, "b": 1, "c": 3}, {"c": 1, "a": 1, "b": 1}, {"a": 3, "d": 3}, {"d": 1}, {})
INPUTS = {"x": TokenInput(torch.float32, (WIDTH,)), "scale": RequestInput(torch.float32, padding=1)}


def with_head(model, between=lambda function, x: function(x)):
    def forward(positions, x, scale):
        hidden = model(positions, x)
        logits = between(torch.neg, last_tokens(hidden)) / scale[:, None]
        return {
            "hidden": hidden,
            "logits": per_request(logits),
            "ids": per_request(logits.argmax(1)),
        }

    return forward


def check_steps(engine):
    for work in WORK:
        batch, x, histories = engine.schedule(work)
        scale = [2.0 + request for request in range(len(work))]
        out = engine.runner.run(batch, x=x, scale=scale)
        engine.expect(out["hidden"], histories)
        last = torch.tensor(batch.query_lens, dtype=int).cumsum(0) - 1
        logits = -out["hidden"].cpu()[last] / torch.tensor(scale)[:, None]
        torch.testing.assert_close(out["logits"].cpu(), logits)
        assert out["ids"].tolist() == logits.argmax(1).tolist()
    engine.runner.verify()


@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize("drafts", [0, 2])
def test_each_request_gets_its_own_rows_in_every_mode(mode, drafts):
    options = {"mode": mode, "speculative_tokens": drafts}
    check_steps(Engine([FULL], wrap=with_head, runner={"inputs": INPUTS}, **options))


@pytest.mark.parametrize(
    ("mode", "eager"), [("FULL_AND_PIECEWISE", False), ("NONE", False), ("PIECEWISE", True)]
)
def test_one_trace_serves_all_numbers_of_tokens_and_requests(mode, eager):
    engine = Engine(
        [FULL],
        wrap=(lambda model: with_head(model, attnreg.eagerly)) if eager else with_head,
        runner={"inputs": INPUTS, "compiler": lambda module, inputs: module.forward},
        uncapturable=["neg"] * eager,
        mode=mode,
        compile=True,
        strict=True,
    )
    check_steps(engine)
    assert engine.runner.stats.compiled_steps == len(WORK)


def test_a_graph_has_no_more_request_rows_than_it_can_have_requests():
    engine = Engine([FULL], speculative_tokens=1)
    steps = [engine.step(work) for work in ({"a": 13, "b": 2}, {"a": 2, "b": 2}, {"a": 1})]
    assert [(each.padded_tokens, each.padded_requests) for each in steps] == [
        (16, 4),
        (4, 2),
        (1, 1),
    ]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda hidden: last_tokens(hidden) * 2, "if marked with attnreg.per_request"),
        (lambda hidden: per_request(hidden) if last_tokens(hidden) is not None else 0, "marked$"),
        (lambda hidden: per_request(last_tokens(hidden).max(1)), "takes one tensor, not max"),
        (lambda hidden: last_tokens(hidden.T), "last_tokens needs a row for each"),
    ],
)
def test_rows_of_the_wrong_kind_are_refused_at_start_up(head, message):
    with pytest.raises(StepError, match=message):
        Engine([FULL], wrap=lambda model: lambda **inputs: head(model(**inputs)), mode="NONE")


def test_an_input_with_a_row_a_token_is_refused_where_one_a_request_was_declared():
    engine = Engine([FULL], wrap=with_head, runner={"inputs": INPUTS}, mode="NONE")
    batch, x, _ = engine.schedule({"a": 3})
    with pytest.raises(StepError, match=r"scale must be .* shape \(1,\), as query_lens has 1"):
        engine.runner.run(batch, x=x, scale=torch.ones(3))


def test_without_a_cache_there_are_as_many_requests_as_asked():
    with attnreg.without_cache(requests=2):
        assert per_request(last_tokens(torch.ones(5, 3))).shape == (2, 3)
