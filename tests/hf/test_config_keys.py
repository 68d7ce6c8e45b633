"""Keys that the reader does not know, and a checkpoint's cache setting."""

import json

import huggingface_hub
import pytest
import transformers

from attnreg import ModelError
from attnreg.hf._configs import read_config
from tests.hf.test_config_families import UNKNOWN, specs_of

NEW = {**UNKNOWN, "num_hidden_layers": 6}
LLAMA = {**NEW, "model_type": "llama"}
RELATIVE = {**LLAMA, "architectures": ["BrandNewForCausalLM"]}

RESHAPING = {
    "n_loops": 2,
    "numRecursions": 3,
    "mean_recurrence": 32,
    "layer_repeats": [1, 2, 2, 2, 2, 1],
    "block_multiplier": 2,
    "attentions_per_layer": 2,
    "loop_config": {"num_passes": 2},
    "layer_group_size": 3,
    "attention_every": 3,
    "softmax_attn_period": 2,
    "linear_layer_ids": [0],
    "mamba_interval": 1,
    "num_attention_layers": 2,
    "block_pattern": "AAB",
    "kv_share_factor": 2,
}
FEATURES = {
    "attention_type": "gdla",
    "mixer": "hyena",
    "position_scheme": "alibi",
    "use_causal": False,
    "short_conv_kernel_size": 4,
    "kv_compression_rate": 4,
    "softmax_scale": 0.5,
    "mup_scale_qk_dot_by_d": True,
    "attn_temperature": 2.0,
    "attention_kv_lora_dim": 512,
    "v_channels": 8,
    "rel_pos_bias": True,
    "attn_chunk_size": 64,
    "kv_heads": 1,
    "head_size": 32,
    "extras": {"window": 128},
    "plan": ["a", "a", "b"] * 2,
    "recipe": "AABAAB",
    "fancy_layers": [1, 4],
    "model_type": "rwkv7",
}
HARMLESS = {
    "moe_layer_freq": [0, 1, 1, 1, 1, 1],
    "dense_layer_ids": [0],
    "no_rope_layers": [1, 1, 0, 1, 1, 0],
    "layer_norm_eps": 1e-5,
    "layer_scales": [0.5, 1.0] * 3,
    "attention_dropout": 0.1,
    "attention_type": "flash_attention_2",
    "attn_implementation": "fancy",
    "attention_every": 1,
    "num_attention_layers": 6,
    "n_loops": 1,
    "loop_loss_weights": [0.5, 0.5],
    "max_iters": 600_000,
    "repetition_penalty": 1.1,
    "eos_token_id": [1, 2, 3, 4, 5, 6],
    "use_cla": False,
    "cla_share_factor": 2,
    "causal_mask": True,
    "head_size": 16,
    "v_dim": 16,
    "softmax_type": "vanilla",
    "apply_query_key_layer_scaling": True,
    "context_window": 4096,
    "vision_config": {"window_size": 8, "full_attention_layers": [1]},
    "base_model_tp_plan": {"layers.*.self_attn.q_proj": "colwise"},
    "mtp_layer_types": ["sliding_attention"],
    "favourite_colour": "green",
}


def needs_of(config):
    return " ".join(need for spec in specs_of(config) for need in spec.needs)


@pytest.mark.parametrize("base", [NEW, RELATIVE, LLAMA], ids=["new", "relative", "llama"])
@pytest.mark.parametrize("key", RESHAPING)
def test_a_key_that_may_change_the_layers_is_named_in_any_family(base, key):
    config = {**base, key: RESHAPING[key]}
    assert key in needs_of(config)
    assert key in needs_of({"model_type": "llava", "text_config": config})


@pytest.mark.parametrize("base", [NEW, RELATIVE], ids=["new", "relative"])
@pytest.mark.parametrize("key", FEATURES)
def test_an_unknown_feature_is_named_where_the_code_is_not_transformers(base, key):
    assert key in needs_of({**base, key: FEATURES[key]})


def test_transformers_own_code_ignores_stale_features():
    found = read_config({**LLAMA, **FEATURES, "model_type": "llama"})
    assert found == read_config(LLAMA)


@pytest.mark.parametrize("base", [NEW, RELATIVE, LLAMA], ids=["new", "relative", "llama"])
def test_harmless_keys_change_nothing(base):
    assert read_config({**base, **HARMLESS}).layers == read_config(base).layers


def test_other_unread_keys_get_a_note():
    (note,) = read_config({**RELATIVE, "favourite_colour": "green", "rms_norm_eps": 1e-5}).notes
    assert note.endswith("leave the layers as they are: favourite_colour")


def test_only_a_list_of_several_types_overrules_a_layout_key():
    config = {**NEW, "sliding_window": 8, "swa_period": 2}
    assert not needs_of({**config, "layer_types": ["full_attention", "sliding_attention"] * 3})
    assert "swa_period" in needs_of({**config, "layer_types": ["full_attention"] * 6})


@pytest.mark.parametrize(
    ("key", "value"),
    [("per_layer_config", {"1": {"head_dim": 32}}), ("plan", [1, 2, 1, 2, 1, 3])],
)
def test_a_list_of_types_does_not_overrule_what_it_cannot_say(key, value):
    config = {**NEW, "sliding_window": 8, "layer_types": ["global", "local"] * 3}
    assert key in needs_of({**config, key: value})
    assert not needs_of({**config, "plan": [1, 2] * 3})


def test_a_loaded_config_is_judged_too_unless_its_model_is_probed():
    class OwnConfig(transformers.PreTrainedConfig):
        model_type = "own"

    config = OwnConfig(**{**NEW, "model_type": "own"}, attention_type="gdla")
    assert read_config(config).unread == ("attention_type='gdla'",)
    assert read_config(config, probed=True).layers == read_config(NEW).layers


@pytest.mark.parametrize("key", ["attn_layer_indices", "cross_attention_layers"])
def test_a_known_key_in_an_unknown_form_is_refused(key):
    with pytest.raises(ModelError, match=f"{key}='odd' is not a list of layers"):
        read_config({**NEW, key: "odd"})


E4M3 = "float8_e4m3fn"
QUARK = {"*k_proj": {"weight": {"dtype": "fp4"}, "output_tensors": {"dtype": "fp8_e4m3"}}}
QUARK_INT8 = {"*k_proj": {"weight": {"dtype": "fp8_e4m3"}, "output_tensors": {"dtype": "int8"}}}
MODELOPT = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}, E4M3),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 4}}, None),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, None),
        ({"kv_cache_scheme": "FP8"}, E4M3),
        ({"kv_cache_scheme": "static", "quant_method": "fp8"}, E4M3),
        ({"kv_cache_quant_algo": "NVFP4", "quant_method": "fp8"}, None),
        (MODELOPT, E4M3),
        ({"kv_cache_quant_config": QUARK}, E4M3),
        ({"kv_cache_quant_config": QUARK_INT8}, None),
        ({"layer_quant_config": QUARK, "export": {"kv_cache_group": ["*k_proj"]}}, E4M3),
        ({"static_kv_dtype": "fp8"}, E4M3),
        ({"kv_cache_dtype": "fp8_e5m2"}, "float8_e5m2"),
    ],
)
def test_each_quantisers_cache_setting_is_found(settings, dtype):
    config = {**LLAMA, "quantization_config": settings}
    for source in (
        config,
        {**LLAMA, "compression_config": settings},
        {"model_type": "llava", "text_config": config},
        transformers.LlamaConfig(quantization_config=settings),
        transformers.LlavaConfig(text_config=config),
    ):
        found = read_config(source)
        assert (found.kv_cache.dtype, found.unread) == (dtype, ())


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8", "fmt": "e4m3", "kv_cache_scheme": None},
        {"kv_cache_quant_algo": "none", "kv_cache_dtype": "bfloat16"},
        {"kv_cache_quant_config": {}, "export": {"kv_cache_group": [], "min_kv_scale": 1.0}},
    ],
)
def test_quantised_weights_are_not_a_quantised_cache(settings):
    assert read_config({**LLAMA, "quantization_config": settings}).kv_cache is None


def test_modelopts_own_file_is_read(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "other.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    loaded = transformers.AutoConfig.from_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "config.json", "some/model", loaded):
        setting = read_config(source).kv_cache
        assert setting.key == "hf_quant_config.json: quantization.kv_cache_quant_algo"
    assert read_config(tmp_path / "other.json").kv_cache is None

    (tmp_path / "hf_quant_config.json").write_text("{")
    assert "hf_quant_config.json may ask" in read_config(tmp_path).notes[0]
