"""Families with an indexer, shared caches, ALiBi or narrow values, against transformers."""

import pytest
import torch
from transformers import CONFIG_MAPPING

import attnreg
from attnreg import Indexer, ModelError
from attnreg.hf import generate, layer_specs
from tests.hf.test_guards import GEMMA_4
from tests.support.models import (
    FAMILIES,
    WINDOW,
    greedy,
    random_prompts,
    tiny_config,
    tiny_model,
    tiny_multimodal,
)

PROMPTS, NEW = random_prompts(19, 4, 11), 5
SPARSE = {**FAMILIES["deepseek_v3"], "index_topk": 6, "index_n_heads": 16, "index_head_dim": 24}
SHARED_INDICES = {**SPARSE, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
GEMMA_3N = {**GEMMA_4, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}
MODELS = {
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SHARED_INDICES,
    "hy_v4": SHARED_INDICES,
    "axk2": SPARSE,
    "gemma4_text": GEMMA_4,
    "gemma3n_text": GEMMA_3N,
    "mimo_v2_flash": {"v_head_dim": 8, "head_dim": 24, "sliding_window": WINDOW},
    "bloom": {"num_attention_heads": 2},
    "mpt": {"hidden_size": 48, "num_attention_heads": 3},
}
for _family in ("bloom", "mpt"):
    MODELS[_family] |= {"num_key_value_heads": None, "head_dim": None}
MODELS["mimo_v2_flash"] |= {"n_routed_experts": 4, "num_experts_per_tok": 2}


def run(model, **options):
    return generate(model, PROMPTS, max_new_tokens=NEW, max_seqs=2, max_tokens=8, **options)


@pytest.mark.parametrize("family", MODELS)
def test_greedy_tokens_with_chunked_prompts_and_full_decode_graphs(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = tiny_model(family, **MODELS[family])
    result = run(model, strict=True)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert result.steps["FULL"]
    declared = attnreg.resolve(layer_specs(model.config), result.plan.config)
    assert result.plan.groups == declared.groups


@pytest.mark.skipif("dots3_note_text" not in CONFIG_MAPPING, reason="a newer transformers has it")
def test_a_latent_under_a_window_is_cached_as_its_heads():
    sizes = "num_attention_heads num_key_value_heads kv_lora_rank q_lora_rank qk_nope_head_dim"
    own = {f"swa_{name}": 2 if "heads" in name else 16 for name in sizes.split()}
    kinds = {"layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": WINDOW}
    model = tiny_model("dots3_note_text", **SPARSE, **own, **kinds, head_dim=24, swa_head_dim=32)
    result = run(model, strict=True)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert [group.spec.kind for group in result.plan.groups] == ["mla", "sliding"]


@pytest.mark.skipif("mistral_large4" not in CONFIG_MAPPING, reason="a newer transformers has it")
def test_an_indexer_that_scales_its_heads_and_a_layer_with_no_rotary_part():
    text = tiny_config("mistral_large4_text", **SPARSE, no_rope_layers=[1, 0])
    model = tiny_multimodal("mistral_large4", text)
    assert run(model, strict=True).token_ids == greedy(model, PROMPTS, NEW)


def test_an_indexer_with_a_weight_of_unknown_use_is_refused():
    model = tiny_model("deepseek_v32", **SPARSE)
    model.model.layers[1].self_attn.indexer.gain = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ModelError, match="Indexer does not choose tokens as DeepSeek"):
        run(model)


def test_an_indexer_with_drafts():
    model = tiny_model("glm_moe_dsa", **SHARED_INDICES)
    options = {"speculative_tokens": 2, "mode": "FULL_DECODE_ONLY"}
    assert run(model, **options).token_ids == greedy(model, PROMPTS, NEW)


def test_ties_go_to_the_earlier_token(monkeypatch):
    """With two heads a quarter of the scores are 0, and torch's top-k picks any of those."""

    def stable_topk(scores, k, dim):
        ordered = scores.sort(dim=dim, descending=True, stable=True)
        return torch.return_types.topk([each[..., :k] for each in ordered])

    model = tiny_model("deepseek_v32", **{**SPARSE, "index_n_heads": 2})
    tokens = run(model).token_ids
    monkeypatch.setattr(torch.Tensor, "topk", stable_topk)
    assert tokens == greedy(model, PROMPTS, NEW)


def test_a_long_prompt_runs_expanded():
    model, prompts = tiny_model("deepseek_v3"), random_prompts(100, 3)
    assert generate(model, prompts, max_new_tokens=2).token_ids == greedy(model, prompts, 2)


def test_an_indexer_that_scores_otherwise_is_refused():
    model = tiny_model("deepseek_v32", **SPARSE)
    model.model.layers[1].self_attn.indexer.softmax_scale *= -1
    with pytest.raises(ModelError, match="Indexer does not choose tokens as DeepSeek"):
        run(model)


def test_the_config_says_which_layers_share_indices_or_caches():
    own = Indexer(num_heads=16, head_dim=24, top_k=6)
    specs = layer_specs(tiny_config("glm_moe_dsa", **SHARED_INDICES))
    assert [(spec.indexer == own, spec.index_dim) for spec in specs] == [(1, 24), (0, 0), (1, 24)]
    specs = layer_specs(tiny_config("gemma4_text", **GEMMA_4))
    assert [spec.kv_source for spec in specs] == [None, None, 0, 1]


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("gemma3_text", {}, [True, True]),
        ("gemma4_text", {**GEMMA_4, "use_bidirectional_attention": "vision"}, [True, False] * 2),
        ("gemma4_text", GEMMA_4, [False] * 4),
    ],
)
def test_spans_are_planned_only_when_asked_for(family, changes, expected):
    config = tiny_config(family, **changes)
    assert not any(spec.spans for spec in layer_specs(config))
    assert [spec.spans for spec in layer_specs(config, spans=True)] == expected
