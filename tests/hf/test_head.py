"""The output head inside the graphs, and the cases in which it must stay outside."""

from unittest import mock

import pytest
import torch

from attnreg import Batch
from attnreg.hf import Engine
from attnreg.hf._adapter.model import AdaptedModel
from tests.support.models import VOCAB, greedy, random_prompts, tiny_model

PROMPTS = random_prompts(5, 1, 11)
SMALL = {"max_seqs": 2, "max_tokens": 4, "max_seq_len": 32}
BATCH, TOKENS = Batch([3, 1], [0, 0], [[0], [1]]), [5, 6, 7, 8]


def counting_heads():
    return mock.patch.object(AdaptedModel, "logits", autospec=True, side_effect=AdaptedModel.logits)


def heads_run_in_python(model, **options):
    expected = greedy(model, PROMPTS, 4)
    with Engine(model, **SMALL, **options) as engine, counting_heads() as head:
        assert engine.generate(PROMPTS, max_new_tokens=4).token_ids == expected
    return head.call_count


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_generation_replays_the_head(mode):
    assert heads_run_in_python(tiny_model("gemma2"), mode=mode) == 0


def test_logits_that_would_take_too_much_memory_are_not_kept(monkeypatch):
    monkeypatch.setattr("attnreg.hf._runner.MOST_CPU_LOGITS", 2 * VOCAB - 1)
    assert heads_run_in_python(tiny_model("llama")) > 0


def test_a_head_that_reads_back_costs_no_graph():
    model = tiny_model("llama")
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: forward(hidden) * (hidden.abs().max().item() >= 0)
    assert heads_run_in_python(model, mode="FULL", strict=True) > 0


def test_a_hook_on_the_head_runs_at_each_step():
    model, bias = tiny_model("llama"), [0]
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + bias[0])
    with Engine(model, **SMALL) as engine:
        bias[0] = 1e4 * (torch.arange(VOCAB) == 9)
        assert engine.generate(PROMPTS, max_new_tokens=3).token_ids == [[9, 9, 9]] * 3


@pytest.mark.parametrize("rows", [[2, 3], [3, 2], [2], [1, 3], [], None])
def test_a_step_gives_the_rows_asked_for_and_they_last(rows):
    model = tiny_model("llama")
    every = torch.cat([model(torch.tensor([ids])).logits[0] for ids in (TOKENS[:3], TOKENS[3:])])
    with Engine(model, **SMALL) as engine, counting_heads() as head:
        logits = engine.step(BATCH, TOKENS, rows=rows)
        assert head.called == (rows != [2, 3])
        engine.step(BATCH, TOKENS[::-1], rows=rows)
    torch.testing.assert_close(logits, every if rows is None else every[rows])


@pytest.mark.parametrize("drafts", [0, 1])
def test_the_runner_returns_hidden_states(drafts):
    model = tiny_model("llama")
    expected = model.model(torch.tensor([TOKENS[:3]])).last_hidden_state[0]
    with Engine(model, speculative_tokens=drafts, **SMALL) as engine:
        torch.testing.assert_close(engine.runner.run(BATCH, token_ids=TOKENS)[:3], expected)
        engine.runner.verify()
