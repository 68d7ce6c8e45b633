"""Whatever drafts, the tokens are those of plain greedy decoding."""

import copy
import json

import pytest
import torch

from attnreg import AttnregWarning, ConfigError, GraphSupport, ModelError, Runner, Support
from attnreg.hf import Engine, generate
from tests.support.cli import run_command
from tests.support.models import greedy, random_prompts, tiny_model
from tests.support.plugins import make_plugin, registry_of

PROMPTS = [*random_prompts(5, 1, 11), [3, 4, 5] * 4]
NEW = 14


def sibling(model):
    """A copy that often guesses what the model will say, and often does not."""
    drafter, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    with torch.no_grad():
        weight = drafter.get_output_embeddings().weight
        weight += 0.3 * weight.std() * torch.randn(weight.shape, generator=generator)
    return drafter


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def expected(model):
    return greedy(model, PROMPTS, NEW)


@pytest.mark.parametrize(
    ("family", "mode"),
    [("llama", "NONE"), ("gemma2", "FULL"), ("nemotron_h", "FULL_DECODE_ONLY")],
)
def test_some_drafts_are_right_and_some_are_not(family, mode):
    model = tiny_model(family)
    limits = {"max_seqs": 3, "max_tokens": 12, "mode": mode}
    result = generate(model, PROMPTS, max_new_tokens=NEW, draft_model=sibling(model), **limits)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert 0.2 * result.drafted < result.accepted < 0.9 * result.drafted


def test_a_perfect_drafter_takes_one_replay_of_each_model_for_four_tokens(model, expected):
    with Engine(model, fit=(PROMPTS, 13), draft_model=model) as engine:
        result = engine.generate(PROMPTS, max_new_tokens=13)
        drafter = engine._drafter.runner.stats
        assert drafter.steps == result.steps == {"FULL": 3, "PIECEWISE": 1, "NONE": 0}
        assert not drafter.reasons
    assert result.token_ids == [tokens[:13] for tokens in expected]
    assert result.accepted == result.drafted == 36


def test_the_drafter_keeps_up_to_the_very_end_of_the_room(model, expected):
    limits = {"max_seq_len": 12 + NEW, "max_seqs": 2, "max_tokens": 16, "mode": "NONE"}
    result = generate(model, PROMPTS, max_new_tokens=NEW, draft_model=model, **limits)
    assert (result.token_ids, result.accepted) == (expected, result.drafted)


@pytest.mark.parametrize("vocab_size", [127, 129])
def test_another_family_with_another_padding_of_the_vocabulary(model, vocab_size):
    drafter, prompts = tiny_model("lfm2", vocab_size=vocab_size), [[127, 5, 127]]
    result = generate(model, prompts, max_new_tokens=6, draft_model=drafter, speculative_tokens=1)
    assert result.token_ids == greedy(model, prompts, 6)


def test_a_changed_drafter_is_captured_again(model, expected):
    drafter = sibling(model)
    with Engine(model, fit=(PROMPTS[:1], NEW), draft_model=drafter) as engine:
        drafter.lm_head = copy.deepcopy(model.lm_head)
        with pytest.warns(AttnregWarning, match="captures its graphs again"):
            result = engine.generate(PROMPTS[:1], max_new_tokens=NEW)
    assert (result.token_ids, result.accepted) == (expected[:1], result.drafted)


def test_a_drafter_that_cannot_serve_is_refused(model):
    options = {"max_new_tokens": 2, "mode": "NONE"}
    with pytest.raises(ModelError, match="64 token ids and the model 128"):
        generate(model, PROMPTS, draft_model=tiny_model("llama", vocab_size=64), **options)
    with pytest.raises(ConfigError, match="speculative_tokens of 1 or more"):
        generate(model, PROMPTS, draft_model=model, speculative_tokens=0, **options)


@pytest.mark.parametrize("level", [GraphSupport.ALWAYS, GraphSupport.UNIFORM_BATCH])
def test_short_drafts_are_filled_only_for_a_backend_that_needs_it(
    model, expected, level, monkeypatch
):
    lengths, run = set(), Runner._run

    def note(runner, batch, inputs):
        lengths.update(batch.query_lens.tolist() if min(batch.computed_lens) >= 5 else ())
        return run(runner, batch, inputs)

    monkeypatch.setattr(Runner, "_run", note)
    registry = registry_of(make_plugin("any", Support(level)))
    result = generate(
        model, PROMPTS[::3], max_new_tokens=NEW, speculative_tokens=3, registry=registry
    )
    assert (result.token_ids, result.steps["PIECEWISE"]) == (expected[::3], 1)
    assert (lengths == {4}) == (level is GraphSupport.UNIFORM_BATCH)


def test_the_command_takes_a_draft_model(model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    capsys.readouterr()
    options = ("--draft-model", tmp_path, "--max-new-tokens", 5, "--json")
    status, out, _ = run_command(capsys, "generate", tmp_path, "abc", *options)
    record = json.loads(out)
    assert (status, record["token_ids"]) == (0, greedy(model, [[97, 98, 99]], 5))
    assert record["drafted"] == record["accepted"] == 3
