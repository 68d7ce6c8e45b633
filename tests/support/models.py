"""transformers models with random weights, and transformers' own answers for them."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 128
WINDOW = 6

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED = {**_ROUTED, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {},
    "gemma2": {
        **_ALTERNATING,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 8},
    "phi3": {"sliding_window": WINDOW},
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**_ROUTED, "num_experts": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "deepseek_v3": {
        **_GROUPED,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "nemotron_h": {
        **_GROUPED,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*EM",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 4,
        "moe_shared_expert_intermediate_size": 16,
    },
    "qwen3_next": {
        **_ROUTED,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        "shared_expert_intermediate_size": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}
HYBRIDS = ("lfm2", "nemotron_h", "qwen3_next")

_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
_DELTA = {name: value for name, value in FAMILIES["qwen3_next"].items() if name.startswith("l")}
MORE_HYBRIDS = {
    "mamba2": {"num_heads": 4, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1], "mamba_n_groups": 2},
    "granitemoehybrid": {
        **_MAMBA2,
        "head_dim": 8,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    "qwen3_5_text": _DELTA,
    "kimi_linear": {
        **FAMILIES["deepseek_v3"],
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_heads": 2,
        "linear_head_dim": 8,
        "num_experts": 4,
    },
}


def tiny_config(family, **changes):
    """One of `FAMILIES`, or any other model type with the common sizes."""
    settings = copy.deepcopy({**_COMMON, **(FAMILIES | MORE_HYBRIDS).get(family, {}), **changes})
    return AutoConfig.for_model(family, **settings)


def tiny_model(family, **changes):
    """A float32 model whose weights are large enough for every layer to sway its tokens."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    return _enlarged(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def tiny_multimodal(family, text_config):
    """Likewise, for a family that has only a class which also takes images."""
    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        family, text_config=text_config, vision_config={**tower, "num_hidden_layers": 1}
    )
    return _enlarged(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def _enlarged(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            elif name.endswith(("sinks", "bias")):
                weight.normal_(std=0.5)
    return model.eval()


def lora(**changes):
    """A LoRA that changes the tokens from the start. Skips the test without peft."""
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", **settings | changes)


def with_adapter(model, config):
    return pytest.importorskip("peft").get_peft_model(model, config).eval()


def llama_1b(device="cuda", dtype=torch.bfloat16, **changes):
    """The shape of Llama-3.2-1B, made on the device. It has no end token."""
    settings = {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": None,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }
    config = AutoConfig.for_model("llama", **{**settings, **changes})
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    return model.eval()


def random_prompts(*lengths, vocab=VOCAB):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(2, vocab, (n,), generator=generator).tolist() for n in lengths]


def greedy(model, prompts, max_new_tokens):
    """The new tokens that transformers' `generate` gives each prompt on its own."""
    results = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False
        )
        results.append(output[0, len(prompt) :].tolist())
    return results
