"""The reader against published configs, and against what transformers' models really do."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attnreg import AttentionSpec, Latent, ModelError, StateSpec
from attnreg._specs.layers import group_layers
from attnreg.hf._configs import read_config

CASES = Path(__file__).parents[3] / "shared" / "cases"
ANSWERS = json.loads((CASES / "layers.json").read_text()) if CASES.exists() else {}
published = pytest.mark.skipif(not ANSWERS, reason="the published configs are not at hand")
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32}
UNKNOWN = {"model_type": "brand_new", "num_hidden_layers": 4, **SMALL}


def read_published(name):
    return read_config(CASES / "configs" / f"{name}.json")


def specs_of(config, kind=AttentionSpec):
    layers = read_config(config).layers
    specs = [spec for layer in layers for spec in (layer if isinstance(layer, tuple) else [layer])]
    return [spec for spec in specs if isinstance(spec, kind)]


def kinds_of(config):
    return " ".join(layer.kind if layer else "none" for layer in read_config(config).layers)


@pytest.mark.parametrize("name", ANSWERS)
def test_published_layers(name):
    answer, path = ANSWERS[name], CASES / "configs" / name
    local = "chunked" if name.startswith("Llama-4") else "sliding"
    assert kinds_of(path) == answer["layer_kinds"].replace("sliding", local)
    for spec in set(specs_of(path)):
        shape = [answer[key] for key in ("num_heads", "num_kv_heads", "head_dim")]
        assert [spec.num_heads, spec.num_kv_heads, spec.head_dim] == shape
        assert spec.window == (answer["window"] if spec.kind == local else None)
        assert spec.latent == (Latent(512, 64) if "mla" in answer else None)
        assert spec.sinks == name.startswith("gpt-oss")
        assert bool(spec.indexer) == (name == "DeepSeek-V3.2.json")
        assert not spec.needs


@published
def test_published_details():
    grok = read_published("grok-2").layers[0]
    assert (grok.soft_cap, grok.temperature_len) == (30, 1024)
    assert read_published("gemma-2-9b").layers[0].soft_cap == 50
    gemma = read_published("gemma-3-27b-it")
    assert (gemma.layers[0].scale, gemma.dtype, gemma.max_seq_len) == (168**-0.5, "bfloat16", 2**17)
    assert read_published("DeepSeek-V3").layers[0].scale == pytest.approx(0.135234, rel=1e-5)
    assert read_published("DeepSeek-V3.2").layers[0].indexer.top_k == 2048


def test_every_causal_family_reads_the_same_from_json_as_loaded():
    refused = set()
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.CONFIG_MAPPING[model_type]()
        except Exception:
            continue  # it has no default shape
        try:
            from_json = read_config(json.loads(config.to_json_string()))
        except ModelError:
            refused.add(model_type)
            continue
        assert from_json == read_config(config), model_type
        assert group_layers(from_json.layers), model_type
    # BLT has three stacks of layers, and the assistants' defaults may have none.
    assert refused <= {"blt", "gemma4_assistant", "gemma4_unified_assistant"}


def run_on_meta(config):
    """What the model passes to attention, and the shapes of the state that it keeps."""
    calls = []

    def spy(module, query, key, value, mask, scaling=None, **options):
        shape = (query.shape[1], key.shape[1], query.shape[3], pytest.approx(scaling))
        features = (options.get("sliding_window"), options.get("softcap"))
        calls.append((*shape, *features, options.get("s_aux") is not None))
        return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None

    transformers.AttentionInterface.register("config_spy", spy)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="config_spy", dtype=torch.bfloat16
        )
    output = model.eval()(torch.zeros(1, 5, dtype=torch.long, device="meta"), use_cache=True)
    states = [
        [
            tuple(tensor.shape[1:])
            for name in ("conv_states", "recurrent_states")
            for tensor in getattr(layer, name, {}).values()
            if tensor is not None
        ]
        for layer in output.past_key_values.layers
    ]
    return calls, [shapes for shapes in states if shapes]


YARN = {"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 0.7, "rope_theta": 1e4}
MODELS = {
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "gemma2": {"query_pre_attn_scalar": 100},
    "gemma4_text": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {},
    "gpt_oss": {},
    "granite": {"attention_multiplier": 0.02},
    "mimo_v2_flash": {},
    "laguna": {"num_attention_heads_per_layer": [48, 64, 48, 64]},
    "deepseek_v3": {"rope_parameters": YARN, "first_k_dense_replace": 4},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_next": {},
    "nemotron_h": {"hybrid_override_pattern": "M-*M"},
    "falcon_h1": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_specs_are_what_the_model_does(model_type):
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=4, **MODELS[model_type]
    )
    record = json.loads(config.to_json_string())
    calls, states = run_on_meta(config)
    assert calls == [
        (s.num_heads, s.num_kv_heads, s.head_dim, s.softmax_scale, s.window, s.soft_cap, s.sinks)
        for s in specs_of(record)
    ]
    assert states == [[each.shape for each in spec.tensors] for spec in specs_of(record, StateSpec)]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "bert"}, "is_decoder"),
        ({"model_type": "bart"}, "is_encoder_decoder"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "cross attention"),
        ({"model_type": "mllama"}, "cross_attention_layers"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "glm5_next_text"}, "index_topk"),
        ({"model_type": "deepseek_v3", "index_topk": 64}, "index_topk"),
        ({"model_type": "deepseek_v3", "sliding_window": 64}, "kv_lora_rank"),
        ({"model_type": "deepseek_v4"}, "'compressed_sparse_attention' (layer_types)"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({**UNKNOWN, "use_cla": True}, "use_cla"),
        ({**UNKNOWN, "mamba_d_state": 16}, "mamba_d_state"),
        ({**UNKNOWN, "local_attention_span": 16}, "local_attention_span"),
    ],
)
def test_what_no_field_can_say_is_named_with_its_key(config, key):
    assert any(key in need for spec in specs_of(config) for need in spec.needs)


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        ({"model_type": "bloom"}, "alibi"),
        ({"model_type": "mpt"}, "alibi"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({**UNKNOWN, "model_type": "baichuan"}, "alibi"),
        ({"model_type": "mimo_v2_flash"}, "value_width"),
        ({"model_type": "deepseek_v32"}, "indexer"),
    ],
)
def test_what_a_field_says_is_a_feature(config, feature):
    assert all(feature in spec.features and not spec.needs for spec in specs_of(config))


@pytest.mark.parametrize(
    ("model_type", "key", "types"),
    [
        ("qwen3", "layer_types", ["full_attention", "X"]),
        ("brand_new", "layer_types", ["full_attention", "X"]),
        ("nemotron_h", "hybrid_override_pattern", "*X"),
    ],
)
def test_an_unknown_layer_type_marks_only_its_layer(model_type, key, types):
    config = {**SMALL, "model_type": model_type, "num_hidden_layers": 2, key: types}
    assert [spec.needs for spec in specs_of(config)] == [(), (f"layers of type 'X' ({key})",)]


@pytest.mark.parametrize(
    ("keys", "kinds"),
    [
        ({}, "full full full full"),
        ({"sliding_window": 8}, "sliding sliding sliding sliding"),
        ({"sliding_window": 8, "use_sliding_window": False}, "full full full full"),
        ({"sliding_window": 8, "max_window_layers": 3}, "full full full sliding"),
        ({"sliding_window": 8, "sliding_window_pattern": 2}, "sliding full sliding full"),
        ({"sliding_window": 8, "sliding_window_pattern": "GLL"}, "full sliding sliding full"),
        ({"sliding_window": [8, None, 0, 4]}, "sliding full full sliding"),
        ({"sliding_window": 8, "layer_types": ["attention"] * 4}, "full full full full"),
        ({"attention_chunk_size": 8, "context_window": 99}, "chunked chunked chunked chunked"),
        ({"full_attention_interval": 2}, "state full state full"),
        ({"attn_layer_indices": [0], "mamba_chunk_size": 8}, "full state state state"),
        ({"hybrid_override_pattern": "M-*E"}, "state none full none"),
        ({"architectures": ["Gemma2ForCausalLM"]}, "sliding full sliding full"),
        ({"model_type": "llama", "is_decoder": False}, "full full full full"),
    ],
)
def test_layer_types_follow_from_declared_keys(keys, kinds):
    assert kinds_of({**UNKNOWN, **keys}) == kinds
    assert not any(spec.needs for spec in specs_of({**UNKNOWN, **keys}))


def test_windows_that_live_only_in_the_mask():
    neo = specs_of({"model_type": "gpt_neo"})
    assert [(spec.window, spec.scale) for spec in neo[:2]] == [(None, 1), (256, 1)]
    assert specs_of({"model_type": "recurrent_gemma"})[0].window == 2048
    assert specs_of({"model_type": "phimoe", "sliding_window": 9})[0].window == 9
    assert specs_of({"model_type": "minimax", "sliding_window": 9})[0].window == 9


@pytest.mark.parametrize(
    ("config", "kv_heads"),
    [
        ({"model_type": "falcon"}, 1),
        ({"model_type": "falcon", "multi_query": False}, 71),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 8}}, 8),
        ({**UNKNOWN, "multi_query_attention": True, "multi_query_group_num": 1}, 1),
    ],
)
def test_kv_heads_under_other_names(config, kv_heads):
    assert specs_of(config)[0].num_kv_heads == kv_heads


@pytest.mark.parametrize("section", ["text_config", "llm_config", "language_config"])
def test_an_unknown_wrapper_leads_to_its_language_model(section):
    inner = {"model_type": "gemma2", "num_hidden_layers": 2}
    config = {**UNKNOWN, "torch_dtype": "float16", section: inner}
    assert (kinds_of(config), read_config(config).dtype) == ("sliding full", "float16")


def test_notes_say_what_the_layers_cannot():
    assert read_config({"model_type": "llama"}).notes == ()
    assert read_config({"model_type": "gemma3n_text"}).layers[-1].kv_source == 19
    no_class, no_shape = read_config({**UNKNOWN, "full_attention_interval": 2}).notes
    assert "no class" in no_class
    assert "shape of its state" in no_shape
