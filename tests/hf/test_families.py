"""Each family against transformers' own `generate`."""

import functools

import pytest
import torch

import attnreg
from attnreg import AttnregWarning, Batch, GraphMode
from attnreg.hf import Engine, generate, layer_specs
from tests.support.models import (
    FAMILIES,
    WINDOW,
    greedy,
    random_prompts,
    tiny_model,
)

# More prompts than slots, single tokens in fresh and in reused slots, and one past the window.
PROMPTS = random_prompts(1, 3 * WINDOW + 1, 4, 9, 1)
NEW = WINDOW + 2
LIMITS = {"max_seqs": 3, "max_tokens": 8, "page_size": 4}


@functools.cache
def case(family):
    model = tiny_model(family)
    return model, greedy(model, PROMPTS, NEW)


@pytest.mark.parametrize(
    ("family", "mode"),
    [(f, mode) for f in FAMILIES for mode in GraphMode],
)
def test_greedy_tokens_in_every_mode(family, mode):
    model, expected = case(family)
    result = generate(model, PROMPTS, max_new_tokens=NEW, mode=mode, strict=True, **LIMITS)
    assert result.token_ids == expected
    used = {name for name, count in result.steps.items() if count}
    assert used == {mode.mixed_mode, "FULL" if mode.has_decode_graphs else mode}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_packed_chunks_and_decodes(family):
    model, _ = case(family)
    first, second = random_prompts(12, 12)
    table = [[5, 1, 3], [0, 4, 2]]
    with Engine(model, max_seqs=2, max_tokens=16, max_seq_len=12, page_size=4) as engine:
        one = engine.step(Batch([9, 2], [0, 0], table, [1, 0]), first[:9] + second[:2])
        two = engine.step(Batch([2, 9], [9, 2], table, [1, 0]), first[9:11] + second[2:11])
        three = engine.step(Batch([1, 1], [11, 11], table, [1, 0]), [first[11], second[11]])
    actual = torch.cat([one[:9], two[:2], three[:1], one[9:], two[2:], three[1:]])
    expected = model(torch.tensor([first, second])).logits.flatten(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_does_what_explain_says_of_its_config(family):
    model, _ = case(family)
    plan = generate(model, [[3]], max_new_tokens=1, mode="none").plan
    declared = attnreg.resolve(layer_specs(model.config), plan.config)
    assert plan.bytes_per_slot == declared.bytes_per_slot
    for found, read in zip(plan.groups, declared.groups, strict=True):
        assert found.layers == read.layers
        assert found.spec == read.spec


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "nemotron_h", "qwen3_next"])
def test_bfloat16_passes_the_guards(family):
    result = generate(tiny_model(family).bfloat16(), PROMPTS[:2], max_new_tokens=2, **LIMITS)
    assert result.steps["FULL"] == 1


def test_nemotron_h_keeps_its_piecewise_graphs_beside_layers_without_a_cache():
    model, _ = case("nemotron_h")
    blocks = [type(layer.mixer).__name__.removeprefix("NemotronH") for layer in model.model.layers]
    assert blocks == ["Mamba2Mixer", "MLP", "Attention", "MoE", "Mamba2Mixer"]
    result = generate(model, PROMPTS[:3], max_new_tokens=4)
    assert result.plan.mode is GraphMode.FULL_AND_PIECEWISE
    assert [(g.spec.kind, g.layers) for g in result.plan.groups] == [
        ("state", (0, 4)),
        ("full", (2,)),
    ]
    assert result.steps == {"FULL": 3, "PIECEWISE": 1, "NONE": 0}


@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "deepseek_v3"])
def test_speculation_changes_no_token(family):
    model, expected = case(family)
    result = generate(model, PROMPTS, max_new_tokens=NEW, speculative_tokens=3, **LIMITS)
    assert result.token_ids == expected


def test_deepseek_caches_only_the_latent():
    with Engine(case("deepseek_v3")[0], max_seq_len=16, max_seqs=1, mode="none") as engine:
        layer = engine.runner.cache.kv[0]
    assert layer.keys.shape[2:] == (1, 32 + 16)
    assert layer.values.data_ptr() == layer.keys.data_ptr()


@pytest.mark.parametrize("width", [16, 10], ids=["grouped", "too-odd-to-group"])
def test_eager_experts_give_way_to_a_form_that_graphs_can_hold(width):
    model = tiny_model("qwen3_moe", moe_intermediate_size=width)
    model.set_experts_implementation("eager")
    result = generate(model, PROMPTS, max_new_tokens=4, mode="full", strict=True, **LIMITS)
    assert result.token_ids == greedy(model, PROMPTS, 4)
    assert model.config._experts_implementation == "eager"


def test_experts_with_no_such_form_are_named(monkeypatch):
    monkeypatch.setattr("attnreg.hf._adapter.experts.MOST_COPIED_BYTES", 0)
    model = tiny_model("qwen3_moe", moe_intermediate_size=10)
    model.set_experts_implementation("eager")
    with pytest.warns(AttnregWarning, match=r"layers\.0\.mlp\.experts and 1 more cannot be"):
        result = generate(model, PROMPTS, max_new_tokens=4, **LIMITS)
    assert result.token_ids == greedy(model, PROMPTS, 4)
    assert result.plan.mode is GraphMode.PIECEWISE
