"""Models whose layers are not one attention each, and files that a class would misread."""

import json

import pytest
import torch
import transformers

import attnreg
from attnreg import ModelError
from attnreg.hf._configs import read_config
from tests.hf.test_config_families import SMALL, UNKNOWN, kinds_of, specs_of

LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LING = {"num_hidden_layers": 42, "layer_group_size": 6, **SMALL, "head_dim": 128, **LATENT}
LLAMA_13B = {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
}


def plan_for(config, **options):
    layers = attnreg.hf.layer_specs(config)
    return attnreg.resolve(layers, attnreg.Config(device="h100", **options))


def layers_of(plan, kind):
    return sorted(i for group in plan.groups if group.spec.kind == kind for i in group.layers)


def state_shapes(plan):
    (spec,) = (group.spec for group in plan.groups if group.spec.kind == "state")
    return [tensor.shape for tensor in spec.tensors]


@pytest.mark.parametrize("model_type", ["bailing_hybrid", "bailing_next"])
def test_ling_3_has_attention_only_in_the_last_layer_of_each_group(model_type):
    names = {"architectures": ["BailingMoeV3ForCausalLM"], "model_type": model_type}
    plan = plan_for({**names, **LING, "short_conv_kernel_size": 4})
    assert layers_of(plan, "mla") == [5, 11, 17, 23, 29, 35, 41]
    assert len(layers_of(plan, "state")) == 35
    assert state_shapes(plan) == [(3 * 4 * 128, 4), (4, 128, 128)]


def test_ling_2_is_not_given_ling_3s_convolution():
    config = {
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "model_type": "bailing_hybrid",
        **LING,
    }
    assert state_shapes(plan_for(config)) == [(4, 128, 128)]
    with pytest.raises(ModelError, match="layer_group_size=5 does not divide"):
        read_config({**config, "layer_group_size": 5})


@pytest.mark.parametrize("key", ["num_loops", "loop_num", "total_ut_steps"])
def test_each_loop_keeps_its_own_keys_and_values(key):
    config = {**UNKNOWN, "sliding_window": [8, 0, 0, 0], key: 2}
    assert kinds_of(config) == "sliding full full full sliding full full full"
    assert len(layers_of(plan_for(config), "full")) == 6
    assert any(f"{key}=2" in note for note in read_config(config).notes)
    assert len(read_config({**config, key: 1}).layers) == 4
    assert len(read_config({"model_type": "llava", "text_config": SMALL, key: 2}).layers) == 64
    with pytest.raises(ModelError, match=f"{key}=9999"):
        read_config({**config, key: 9999})


def test_a_loop_in_the_middle():
    span = {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    config = {**UNKNOWN, "sliding_window": [0, 8, 0, 0], "n_recurrent_loops": 2}
    assert kinds_of({**config, **span}) == "full sliding full sliding full full"
    assert not specs_of({**config, **span})[0].needs
    for unclear in (config, {**config, **span, "recurrent_kv_cache_mode": "last_loop"}):
        assert "n_recurrent_loops=2" in specs_of(unclear)[0].needs[0]


@pytest.mark.parametrize(
    "names",
    [
        {"architectures": ["LongcatFlashNgramForCausalLM"]},
        {"model_type": "longcat_next"},
        {"model_type": "longcat_flash"},
        {"model_type": "longcat_flash", "num_hidden_layers": 14},
    ],
)
def test_longcat_has_two_attentions_in_each_layer(names):
    config = {"num_layers": 14, "hidden_size": 3072, "num_attention_heads": 32, **LATENT, **names}
    assert len(layers_of(plan_for(config), "mla")) == 28


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["LlavaLlamaForCausalLM"], "model_type": "llava", **LLAMA_13B},
        {"model_type": "llava", "text_config": None, **LLAMA_13B},
        {"model_type": "llava", "text_config": {"model_type": "llama"}, **LLAMA_13B},
        {"model_type": "llava", "text_config": {"num_hidden_layers": 40}, **LLAMA_13B},
        {"model_type": "llava", "text_config": {"model_type": "brand_new", **LLAMA_13B}},
        {"model_type": "llava", "language_model_config": LLAMA_13B},
        {"model_type": "qwen2_vl", **LLAMA_13B},
        {"model_type": "qwen2_5_omni", "thinker_config": LLAMA_13B},
        {"model_type": "brand_new", "thinker_config": {"text_config": LLAMA_13B}},
        {"architectures": ["PhiForCausalLM"], "n_layer": 40, "n_embd": 5120, "n_head": 40},
        {"model_type": "llava", "text_config": {"n_layers": 40, "dim": 5120, "n_heads": 40}},
    ],
)
def test_class_defaults_do_not_override_what_the_file_says(config):
    (group,) = plan_for(config).groups
    spec = group.spec
    assert (len(group.layers), spec.num_heads, spec.num_kv_heads, spec.head_dim) == (
        40,
        40,
        40,
        128,
    )


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        ({"model_type": "minimax", "attn_type_list": [0, 0, 0, 1]}, "state state state full"),
        ({"model_type": "qwen3", "full_attention_interval": 2}, "state full state full"),
        ({"model_type": "qwen3", "hybrid_override_pattern": "M-**"}, "state none full full"),
        (
            {"model_type": "mimo_v2_flash", "hybrid_layer_pattern": [1, 0, 0, 1]},
            "sliding full full sliding",
        ),
        (
            {"model_type": "mistral", "interleaved_sliding_window": [None, 8, None, 8]},
            "full sliding full sliding",
        ),
        (
            {"model_type": "gemma3", "layer_types": ["full_attention", "sliding_attention"] * 2},
            "full sliding full sliding",
        ),
    ],
)
def test_a_classes_own_layout_does_not_override_the_files(config, kinds):
    assert kinds_of({**config, "num_hidden_layers": 4}) == kinds


def test_a_count_that_the_class_drops_is_refused():
    with pytest.raises(ModelError, match=r"num_hidden_layers=52, but .* makes 4 layers"):
        read_config({"model_type": "nemotron_h", "num_hidden_layers": 52})


def test_a_loaded_wrapper_that_contradicts_its_text_config_is_refused():
    config = transformers.LlavaConfig(**LLAMA_13B)
    with pytest.raises(ModelError, match="num_hidden_layers=40, but its text_config has"):
        read_config(config)
    assert len(read_config(config, probed=True).layers) == 32  # as transformers builds it


MAMBA_2 = {
    "mamba2": "num_heads head_dim n_groups state_size",
    "nemotron_h": "mamba_num_heads mamba_head_dim n_groups ssm_state_size",
    "bamba": "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state",
    "granitemoehybrid": "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state",
    "falcon_h1": "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state",
    "zamba2": "n_mamba_heads mamba_headdim mamba_ngroups mamba_d_state",
}


@pytest.mark.parametrize("model_type", MAMBA_2)
@pytest.mark.parametrize(("groups", "a_rank"), [(1, 1), (2, 1), (4, 1), (8, 2)])
def test_each_rank_holds_whole_mamba2_groups(model_type, groups, a_rank):
    """A rank has 4 of the 16 heads, and every head reads all of its group's B and C."""
    sizes = dict(zip(MAMBA_2[model_type].split(), (16, 64, groups, 128), strict=True))
    plan = plan_for({"model_type": model_type, "hidden_size": 512, **sizes}, tp=4)
    assert state_shapes(plan) == [(4 * 64 + a_rank * 2 * 128, 4), (4, 64, 128)]
    assert all(group.spec.recurrence for group in plan.groups if group.spec.kind == "state")


@pytest.mark.parametrize(("key_heads", "a_rank"), [(2, 1), (4, 1), (16, 4)])
def test_each_rank_holds_whole_key_heads_of_the_delta_rule(key_heads, a_rank):
    plan = plan_for({"model_type": "qwen3_next", "linear_num_key_heads": key_heads}, tp=4)
    assert state_shapes(plan) == [((8 + 2 * a_rank) * 128, 4), (8, 128, 128)]


@pytest.mark.skipif("dory" not in transformers.CONFIG_MAPPING, reason="needs a later transformers")
def test_loops_are_laid_out_as_the_model_runs_them():
    sizes = {"num_hidden_layers": 7, "n_input_layers": 1, "n_output_layers": 2}
    config = transformers.AutoConfig.for_model("dory", n_recurrent_loops=3, **sizes)
    windows = []

    def spy(module, query, *args, **options):
        windows.append(options.get("sliding_window"))
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("loop_spy", spy)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="loop_spy"
        )
    model(torch.zeros(1, 5, dtype=torch.long, device="meta"))
    assert len(windows) == 1 + 3 * 4 + 2
    assert [spec.window for spec in specs_of(json.loads(config.to_json_string()))] == windows
