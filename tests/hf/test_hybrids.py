"""Hybrid models on named recurrences, and the mixers that have to run as they are."""

import functools

import pytest
import torch

from attnreg import AttnregWarning, Batch, GraphMode, ModelError, Need, Registry, Support
from attnreg.hf import Engine, generate, layer_specs
from attnreg_backends.state import StateBackend
from attnreg_plugins import reference, state
from tests.support.models import HYBRIDS, MORE_HYBRIDS, greedy, random_prompts, tiny_model
from tests.support.plugins import IF_INTERPRETED, make_plugin

# The last one repeats itself, so that some of its drafts are accepted.
PROMPTS = [*random_prompts(1, 19, 4), [5, 6, 7] * 3]
NEW = 8
LIMITS = {"max_seqs": 3, "max_tokens": 12, "page_size": 4}
FAMILIES = [*HYBRIDS, *MORE_HYBRIDS]


@functools.cache
def case(family):
    model = tiny_model(family)
    return model, greedy(model, PROMPTS, NEW)


def run(model, **options):
    return generate(model, PROMPTS, max_new_tokens=NEW, **LIMITS | options)


def state_specs(layers):
    specs = (spec for layer in layers for spec in (layer if type(layer) is tuple else [layer]))
    return {spec for spec in specs if spec and spec.kind == "state"}


@pytest.mark.filterwarnings("error::attnreg.AttnregWarning")
@pytest.mark.parametrize(
    ("mode", "drafts"), [("FULL_AND_PIECEWISE", 0), ("FULL", 3), ("PIECEWISE", 2), ("NONE", 1)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_on_the_recurrence_that_the_config_names(family, mode, drafts):
    model, expected = case(family)
    result = run(model, mode=mode, speculative_tokens=drafts, strict=True)
    assert result.token_ids == expected
    assert result.steps[GraphMode(mode).mixed_mode]
    (found,) = state_specs(group.spec for group in result.plan.groups)
    assert found.recurrence
    assert {found.with_drafts(0)} == state_specs(layer_specs(model.config))


@pytest.mark.parametrize("family", ["nemotron_h", "jamba", "qwen3_next"])
def test_drafts_that_are_right_are_kept(family, monkeypatch):
    model, expected = case(family)
    text = PROMPTS[2] + expected[2] + [0] * 3

    def two_right_and_one_wrong(tokens, count):
        first, second, third = text[len(tokens) :][:count]
        return [first, second, (third + 1) % model.config.vocab_size]

    monkeypatch.setattr("attnreg.hf._scheduler.draft", two_right_and_one_wrong)
    result = generate(model, [PROMPTS[2]], max_new_tokens=NEW, speculative_tokens=3)
    assert (result.token_ids, result.steps["FULL"]) == ([expected[2]], 3)


@IF_INTERPRETED
@pytest.mark.parametrize("family", ["falcon_h1", "jamba", "qwen3_5_text"])
def test_the_triton_kernels_take_a_model_s_strides(family):
    model, expected = case(family)
    result = generate(model, PROMPTS[2:3], max_new_tokens=2, backend="triton_state", mode="NONE")
    assert result.token_ids == [expected[2][:2]]


def test_jamba_s_prompt_goes_through_its_projections_at_once():
    model, rows = tiny_model("jamba"), []
    model.model.layers[0].mamba.in_proj.register_forward_pre_hook(
        lambda _, inputs: rows.append(inputs[0].shape[1])
    )
    with Engine(model, mode="NONE", max_seqs=1, max_seq_len=32) as engine:
        rows.clear()
        engine.generate(PROMPTS[1:2], max_new_tokens=1)
    assert rows == [19]


def test_a_limit_on_the_step_holds_for_every_token():
    model = tiny_model("mamba2", time_step_limit=(0.3, 0.6))
    (tokens,) = generate(model, PROMPTS[1:2], max_new_tokens=NEW).token_ids
    logits = model(torch.tensor([PROMPTS[1] + tokens[:-1]]), use_cache=False).logits
    assert logits[0, -NEW:].argmax(1).tolist() == tokens


def unknown_mixer():
    return tiny_model("mamba2", hidden_act="gelu")


def test_an_unknown_mixer_runs_as_it_is_and_is_said_to_be_slow():
    model = unknown_mixer()
    with pytest.warns(AttnregWarning, match="Mamba2Mixer is no recurrence .* will be slow"):
        result = run(model)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert "slow: it names no recurrence" in str(result.plan)
    assert [spec.recurrence for spec in state_specs(layer_specs(model.config))] == [None]


@pytest.mark.filterwarnings("ignore::attnreg.AttnregWarning")
def test_an_unknown_mixer_is_not_speculated_on():
    with pytest.raises(ModelError, match="cannot take back a rejected draft"):
        run(unknown_mixer(), speculative_tokens=2)


def test_a_mixer_whose_tokens_meet_elsewhere_is_not_taken_for_its_recurrence():
    model = tiny_model("lfm2")
    for layer in model.model.layers[::2]:
        layer.conv.in_proj.register_forward_hook(lambda _, inputs, out: out.cumsum(1))
    with pytest.warns(AttnregWarning, match="also meet outside"), pytest.raises(ModelError):
        run(model)


@pytest.mark.filterwarnings("ignore:.*prompts will be slow")
@pytest.mark.parametrize("family", ["nemotron_h", "jamba"])
def test_a_state_backend_of_contract_1_still_gets_a_mixer(family):
    calls = []

    class Older(StateBackend):
        def forward(self, metadata, step, call):
            calls.append(call.mixer)
            super().forward(metadata, step, call)

    report = Support("UNIFORM_SINGLE_TOKEN_DECODE", "a test", priority=50, needs=[*Need])
    registry = Registry(
        [reference, state, make_plugin("older", report, build=Older, kinds=["state"])]
    )
    model, expected = case(family)
    with pytest.warns(AttnregWarning, match="older is given the model's own mixer"):
        assert run(model, registry=registry).token_ids == expected
    assert calls


def test_a_bfloat16_model_with_a_float32_residual_stream():
    model, prompt = tiny_model("mamba2", residual_in_fp32=True).bfloat16(), [5, 9, 33]
    with Engine(model, mode="NONE", max_seqs=1, max_tokens=8, max_seq_len=16) as engine:
        assert engine.plan.groups[0].spec.recurrence.name == "mamba2"
        logits = engine.step(Batch([3], [0], state_slots=[0]), prompt)
    expected = model(torch.tensor([prompt])).logits[0]
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05
