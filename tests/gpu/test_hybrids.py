"""The state kernels on a real device, at the widths of published models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from attnreg.hf import Engine, generate
from tests.gpu.test_models import LIMITS, SIZES, Case, expected_steps, run_steps
from tests.support import recurrent
from tests.support.models import HYBRIDS, MORE_HYBRIDS, greedy, random_prompts, tiny_model

DEVICE = "cuda"


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("name", recurrent.PUBLISHED)
def test_published_widths_against_float64(name, drafts):
    sizes = {"mixed_sizes": [256], "decode_sizes": [4 * (1 + drafts)], "max_tokens": 256}
    options = {"device": DEVICE, "dtype": "bfloat16", "mode": "FULL", "speculative_tokens": drafts}
    engine = recurrent.Engine(recurrent.PUBLISHED[name], **sizes, **options)
    assert engine.plan.groups[0].backend == "triton_state"
    engine.step({0: 131, 2: 5, 1: 1})
    for rejected in range(drafts + 1):
        assert engine.step({2: 1 + drafts, 1: 1 + drafts}).key.decode
        engine.reject(2, rejected)
    engine.runner.copy_state([2], [3])
    engine.history[3] = engine.history[2]
    del engine.history[0]
    engine.step({1: 1, 3: 67, 0: 2})
    engine.runner.verify()


def test_slots_past_two_billion_elements():
    options = {"device": DEVICE, "dtype": "bfloat16", "max_seqs": 1700}
    engine = recurrent.Engine(recurrent.PUBLISHED["nemotron-nano"], **options)
    assert engine.cache.state[0][1][:1699].numel() > 2**31
    engine.step({1699: 9})
    engine.step({1699: 1})


_COMMON = {"vocab_size": 4096, "intermediate_size": 1024, "eos_token_id": None}
_MAMBA2 = {"mamba_n_heads": 64, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 64}
_DENSE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "hidden_size": 2048}
REAL_WIDTHS = {
    "nemotron_h": {
        "hybrid_override_pattern": "M*",
        "hidden_size": 4480,
        "num_attention_heads": 40,
        "mamba_head_dim": 80,
    },
    "mamba2": {"chunk_size": 64},
    "bamba": {**_DENSE, **_MAMBA2, "attn_layer_indices": [1]},
    "granitemoehybrid": {
        **_DENSE,
        **_MAMBA2,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
    },
    "falcon_h1": {
        **_DENSE,
        **_MAMBA2,
        "mamba_n_heads": 24,
        "mamba_d_head": 128,
        "mamba_d_state": 256,
        "mamba_d_ssm": 3072,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "qwen3_next": {**_DELTA, "mlp_only_layers": [0, 1]},
    "qwen3_5_text": _DELTA,
    "lfm2": {**_DENSE, "layer_types": ["conv", "full_attention"]},
}


def real_widths(family):
    """Two layers with no experts, whose choice would turn on rounding."""
    config = AutoConfig.for_model(family, num_hidden_layers=2, **_COMMON, **REAL_WIDTHS[family])
    torch.manual_seed(0)
    with torch.device(DEVICE):
        options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_config(config, **options).eval()


@pytest.mark.parametrize(
    ("family", "compile"), [*((family, False) for family in REAL_WIDTHS), ("nemotron_h", True)]
)
def test_logits_are_as_exact_as_transformers_own(family, compile):
    case = Case(real_widths(family))
    with Engine(case.model, mode="FULL", strict=True, compile=compile, **LIMITS, **SIZES) as engine:
        errors = case.errors(run_steps(engine, case.prompts))
    assert errors.max() <= 1.5 * case.eager_errors.max()
    assert "triton_state" in engine.plan.workspaces
    assert engine.runner.stats.steps == expected_steps(engine.plan.mode)


@pytest.mark.parametrize(("mode", "drafts"), [("FULL_AND_PIECEWISE", 0), ("FULL", 3)])
@pytest.mark.parametrize("family", [*HYBRIDS, *MORE_HYBRIDS])
def test_greedy_tokens_in_float32(family, mode, drafts):
    model, prompts = tiny_model(family).to(DEVICE), random_prompts(1, 70, 4)
    result = generate(model, prompts, max_new_tokens=8, mode=mode, speculative_tokens=drafts)
    assert result.token_ids == greedy(model, prompts, 8)
    assert result.steps["FULL"]
