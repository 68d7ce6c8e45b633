"""Models that nobody listed, and models changed on purpose: right tokens, or the cause."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, T5Config
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

from attnreg import AttnregWarning, GraphMode, ModelError, PlanError, StepError
from attnreg.hf import Engine, generate
from attnreg_backends.reference import ReferenceBackend
from tests.support.models import VOCAB, WINDOW, greedy, random_prompts, tiny_config, tiny_model
from tests.support.plugins import make_plugin, registry_of

PROMPTS = random_prompts(1, 14, 4)
NEW = 4
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA_4 = {**EXPERTS, "num_hidden_layers": 4, "attention_chunk_size": WINDOW, "floor_scale": 20}
MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 4, "mamba_d_ssm": 64, "mamba_chunk_size": 4}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "rope_theta": 100.0,
    "short_factor": [2.0] * 4,
    "long_factor": [5.0] * 4,
    "original_max_position_embeddings": 19,
}
PHI_3 = {"head_dim": 8, "original_max_position_embeddings": 19}
PHIMOE = {
    **EXPERTS,
    "head_dim": 8,
    "rope_parameters": {**LONGROPE, "short_mscale": 1.4, "long_mscale": 0.5},
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}


def run(model, **options):
    return generate(model, PROMPTS, max_new_tokens=NEW, max_seqs=2, max_tokens=7, **options)


def around(module, change):
    """Pass a module's output through `change`."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("opt", {"ffn_dim": 48}),
        ("gemma", {}),
        ("gemma4_text", GEMMA_4),
        ("phimoe", EXPERTS),
        ("granite", {"attention_multiplier": 0.5, "logits_scaling": 4.0}),
        ("cohere", {}),
        ("falcon_h1", MAMBA),
        ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 4}),
    ],
)
def test_other_families_keep_all_their_graphs(family, changes):
    model = tiny_model(family, **changes)
    assert run(model, strict=True).token_ids == greedy(model, PROMPTS, NEW)


def test_a_mixer_that_resumes_only_for_one_token_gets_them_one_by_one():
    model = tiny_model("lfm2")
    mixer = model.model.layers[2].conv
    forward = mixer.forward

    def forgetful(hidden_states, **kwargs):
        for cache in filter(lambda value: hasattr(value, "layers"), kwargs.values()):
            state = cache.layers[2].conv_states[0]
            if state is not None and hidden_states.shape[1] > 1:
                state.zero_()
        return forward(hidden_states, **kwargs)

    mixer.forward = forgetful
    with pytest.warns(AttnregWarning, match="prompts will be slow"):
        assert run(model).token_ids == greedy(model, PROMPTS, NEW)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 19}, "dynamic RoPE"),
        ("llama", {"sliding_window": 19}, "its cache heeds sliding_window"),
        ("phi3", {**PHI_3, "rope_parameters": LONGROPE}, "longrope"),
        ("phimoe", PHIMOE, "longrope"),
        ("llama4_text", {**LLAMA_4, "intermediate_size_mlp": 48}, "attn_temperature_tuning"),
        ("gpt2", {"max_position_embeddings": 19}, "no positions past that"),
    ],
)
def test_positions_are_right_up_to_their_limit_and_refused_past_it(family, changes, cause):
    model = tiny_model(family, **changes)
    assert run(model, strict=True, speculative_tokens=2).token_ids == greedy(model, PROMPTS, NEW)
    with pytest.raises(StepError, match=f"runs up to 19 tokens.*{cause}"):
        generate(model, PROMPTS, max_new_tokens=6)
    with pytest.raises(ModelError, match=cause):
        Engine(model, max_seq_len=20)


def test_plain_rope_runs_past_the_declared_length():
    model = tiny_model("llama", max_position_embeddings=8)
    assert run(model).token_ids == greedy(model, PROMPTS, NEW)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("cpmant", {}, "a relative position bias"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("xglm", {"ffn_dim": 48}, "0 calls to transformers' attention interface"),
        ("rwkv", {}, "declares a state in layers"),
        ("zaya", {"num_experts": 4}, "ZayaCCAProjection keeps a state and returns several values"),
        ("roberta", {"is_decoder": True}, "differ from those of its own eager attention"),
    ],
)
def test_other_families_are_refused_with_the_cause(family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        run(tiny_model(family, **changes))


def test_shifted_positions_are_refused_where_rounding_would_hide_them():
    model = tiny_model("roberta", is_decoder=True).bfloat16()
    with pytest.raises(ModelError, match="its positions do not start at 0"):
        run(model)


def test_what_is_no_causal_language_model_on_one_device_is_refused():
    t5 = T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    split = tiny_model("llama")
    split.lm_head.to("meta")
    for model, cause in [
        (AutoModelForSeq2SeqLM.from_config(t5), "encoder-decoder"),
        (AutoModel.from_config(tiny_config("llama")), "language-modelling head"),
        (split, "one real device"),
        (tiny_model("llama").double(), "its dtype is torch.float64"),
    ]:
        with pytest.raises(ModelError, match=cause):
            run(model)


def test_a_window_that_the_model_does_not_use_is_refused():
    model = tiny_model("qwen2")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "attention_mask": None}), with_kwargs=True
    )
    model.model.layers[1].self_attn.sliding_window = None
    with pytest.raises(ModelError, match="no window, and the config declares a window of 6"):
        run(model)


@pytest.mark.parametrize(
    ("make_mask", "cause"),
    [
        (
            lambda **given: create_causal_mask(
                **given, and_mask_function=lambda batch, head, query, key: query - key < 4096
            ),
            "neither full, sliding nor chunked",
        ),
        (lambda **given: create_causal_mask(**given) - 1, "a mask or a bias of its own"),
        (lambda **given: create_causal_mask(**given).sub_(1), "a mask or a bias of its own"),
        (lambda **given: create_causal_mask(**given).mT, "a mask or a bias of its own"),
    ],
    ids=["far-window", "bias", "bias-in-place", "transposed"],
)
def test_a_mask_that_no_spec_describes_is_refused(monkeypatch, make_mask, cause):
    monkeypatch.setattr(modeling_llama, "create_causal_mask", make_mask)
    with pytest.raises(ModelError, match=cause):
        run(tiny_model("llama"))


def test_a_full_slice_of_a_mask_is_still_that_mask_in_inference_mode():
    model = tiny_model("gemma4_text", **GEMMA_4)
    with torch.inference_mode():
        assert run(model).token_ids == greedy(model, PROMPTS, NEW)


def test_an_unknown_argument_to_attention_is_refused():
    model = tiny_model("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "indices": torch.ones(1)}), with_kwargs=True
    )
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn passes indices"):
        run(model)


@pytest.mark.parametrize("change", [torch.tanh, lambda out: out + 1e-6], ids=["bent", "biased"])
def test_a_latent_projection_that_cannot_be_absorbed_is_refused(change):
    model = tiny_model("deepseek_v3")
    projection = model.model.layers[0].self_attn.kv_b_proj
    projection.register_forward_hook(lambda module, args, out: change(out))
    with pytest.raises(ModelError, match="plain kv_b_proj"):
        run(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "leak",
    [
        lambda out: out + 0.1 * out.cumsum(dim=1),
        lambda out: out + 0.1 * torch.arange(out.shape[1], dtype=out.dtype)[:, None],
    ],
    ids=["neighbours", "row"],
)
def test_tokens_that_meet_outside_attention_are_refused(leak, dtype):
    model = tiny_model("llama").to(dtype)
    around(model.model.layers[0].mlp, leak)
    with pytest.raises(ModelError, match=r"leak into each other: before model\.layers\.1\.self_"):
        run(model)


def test_a_head_that_needs_the_token_ids_is_refused():
    model = tiny_model("llama")
    model.register_forward_hook(
        lambda _, args, kwargs, out: kwargs["input_ids"].shape and out, with_kwargs=True
    )
    with pytest.raises(ModelError, match=r"given only the hidden states \(KeyError: 'input_ids'"):
        run(model)


def test_a_model_that_fails_by_itself_is_refused_with_the_module_at_fault():
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj = torch.nn.Linear(3, 48)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj failed .* own eager attention"):
        run(model)


def test_gpu_kernels_that_transformers_has_found_are_not_called_on_the_cpu(monkeypatch):
    def kernel(*args, **kwargs):
        raise RuntimeError("0 active drivers")

    model = tiny_model("qwen3_next")
    expected, code = greedy(model, PROMPTS, NEW), sys.modules[type(model).__module__]
    monkeypatch.setitem(sys.modules, "gpu_kernels", SimpleNamespace(rule=kernel))
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        bind = use_kernel_func_from_hub_with_fallback("rule", "gpu_kernels")
        monkeypatch.setattr(code, name, bind(inspect.unwrap(getattr(code, name))))
    assert run(model).token_ids == expected
    with pytest.raises(RuntimeError, match="0 active drivers"):
        greedy(model, PROMPTS, NEW)


def test_a_backend_that_computes_something_else_is_caught():
    class Halving(ReferenceBackend):
        def attend(self, metadata, step, call):
            super().attend(metadata, step, call)
            call.out.mul_(0.5)

    with pytest.raises(ModelError, match="through halving, its logits"):
        run(tiny_model("llama"), registry=registry_of(make_plugin("halving", build=Halving)))


def reading(out):
    out.sum().item()
    return out


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "model.layers.1.mlp"), ("lfm2", "model.layers.2.conv")]
)
def test_a_module_that_reads_back_is_named_and_keeps_piecewise_graphs(family, name):
    model = tiny_model(family)
    around(model.get_submodule(name), reading)
    with pytest.warns(AttnregWarning, match=f"{name} cannot be captured"):
        result = run(model)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert (result.plan.mode, result.plan.config.uncapturable) == (GraphMode.PIECEWISE, (name,))
    assert result.steps["PIECEWISE"] == sum(result.steps.values())
    with pytest.raises(PlanError, match=name):
        run(model, strict=True)


def test_a_module_that_returns_host_values_takes_its_parent_out_of_the_graphs():
    model = tiny_model("jetmoe", kv_channels=16, num_attention_heads=4, **EXPERTS)
    with pytest.warns(AttnregWarning, match="cannot be captured"):
        result = run(model)
    assert result.token_ids == greedy(model, PROMPTS, NEW)
    assert "model.layers.0.mlp" in result.plan.config.uncapturable


def test_a_rotary_embedding_that_reads_the_positions_is_refused():
    model = tiny_model("llama")
    around(model.model.rotary_emb, lambda pair: tuple(map(reading, pair)))
    with pytest.raises(ModelError, match="rotary_emb follows the batch's longest request"):
        run(model)
