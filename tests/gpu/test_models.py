"""transformers models under real graphs, against their own eager attention."""

import copy

import numpy as np
import pytest
import torch

import attnreg
from attnreg import Batch, GraphMode
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg.hf import Engine, generate
from tests.support.models import greedy, llama_1b, random_prompts, tiny_model

DEVICE = "cuda"
LIMITS = {"max_seqs": 4, "max_tokens": 128, "max_seq_len": 1024}
SIZES = {"decode_sizes": [1, 4], "mixed_sizes": [8, 128]}
# Each step's new tokens by request: 7 padded to 8, a decode, mixed steps, 3 decodes padded to 4.
STEPS = [{0: 7}, {0: 1}, {0: 1, 1: 100, 2: 1}, {1: 70, 2: 1}, *[{0: 1, 1: 1, 2: 1}] * 2]
LENGTHS = [sum(step.get(request, 0) for step in STEPS) for request in range(3)]


class Case:
    """A bf16 model, its float32 logits, and how far its own eager attention is from those."""

    def __init__(self, model):
        self.model = model
        self.prompts = random_prompts(*LENGTHS, vocab=model.config.vocab_size)
        self.exact = self._logits(copy.deepcopy(model).float())
        self.eager_errors = self.errors(self._logits(model))

    @torch.inference_mode()
    def _logits(self, model):
        ids = [torch.tensor([prompt], device=DEVICE) for prompt in self.prompts]
        return torch.cat([model(each).logits[0] for each in ids])

    def errors(self, logits):
        return (logits.float() - self.exact).norm(dim=1) / self.exact.norm(dim=1)


def run_steps(engine, prompts):
    """Every token's logits, request after request."""
    pages = -(-max(LENGTHS) // engine.plan.page_size)
    table = np.arange(3 * pages).reshape(pages, 3).T
    done, logits = [0, 0, 0], [[], [], []]
    for step in STEPS:
        requests, lens = list(step), list(step.values())
        batch = Batch(lens, [done[r] for r in requests], table[requests], requests)
        tokens = [t for r in requests for t in prompts[r][done[r] : done[r] + step[r]]]
        with forbid_host_reads(torch.device(DEVICE)):
            result = engine.step(batch, tokens)
        for request, rows in zip(requests, result.split(lens), strict=True):
            logits[request].append(rows)
            done[request] += len(rows)
    return torch.cat([rows for request in logits for rows in request])


def expected_steps(mode):
    counts = dict.fromkeys(("FULL", "PIECEWISE", "NONE"), 0)
    counts[mode.mixed_mode] += 3
    counts["FULL" if mode.has_decode_graphs else mode] += 3
    return counts


@pytest.fixture(scope="module")
def llama():
    return Case(llama_1b(DEVICE))


@pytest.mark.filterwarnings("ignore::attnreg.AttnregWarning")
@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize("backend", ["triton", "flashinfer", "trtllm"])
def test_llama_1b_is_as_exact_as_eager_attention(llama, backend, mode):
    options = {"backend": backend, "mode": mode, **LIMITS, **SIZES}
    try:
        attnreg.resolve(attnreg.hf.layer_specs(llama.model.config), attnreg.Config(**options))
    except (attnreg.PlanError, attnreg.PluginError) as error:
        if backend == "triton":
            raise
        pytest.skip(str(error))
    with Engine(llama.model, **options) as engine:
        errors = llama.errors(run_steps(engine, llama.prompts))
    assert errors.max() <= 1.5 * llama.eager_errors.max()
    assert engine.plan.mode is mode or backend != "triton"
    assert engine.runner.stats.steps == expected_steps(engine.plan.mode)


KINDS = {
    "sliding": ("gemma2", {"head_dim": 64}),
    "sinks": ("gpt_oss", {"head_dim": 64}),
    "mla": ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}),
    "hybrid": ("nemotron_h", {"head_dim": 64}),
    "moe": ("qwen3_moe", {"head_dim": 64}),
}


def small_model(kind):
    family, changes = KINDS[kind]
    return tiny_model(family, max_position_embeddings=1024, **changes).to(DEVICE)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_matches_eager_logits_in_float32(kind):
    case = Case(small_model(kind))
    with Engine(case.model, backend="triton", strict=True, **LIMITS, **SIZES) as engine:
        errors = case.errors(run_steps(engine, case.prompts))
    assert errors.max() < 1e-3
    assert engine.runner.stats.steps == expected_steps(GraphMode.FULL_AND_PIECEWISE)


@pytest.mark.parametrize("kind", ["hybrid", "moe"])
def test_experts_are_captured_in_bfloat16(kind):
    case = Case(small_model(kind).bfloat16())
    with Engine(case.model, backend="triton", strict=True, **LIMITS, **SIZES) as engine:
        errors = case.errors(run_steps(engine, case.prompts))
    # Rounding sends a few tokens to other experts, in eager attention too.
    assert errors.quantile(0.8) <= 2 * case.eager_errors.quantile(0.8)
    assert engine.runner.stats.steps == expected_steps(GraphMode.FULL_AND_PIECEWISE)


def test_speculation_gives_the_greedy_tokens_through_full_graphs():
    model, prompts = small_model("sliding"), random_prompts(1, 30, 5)
    result = generate(model, prompts, max_new_tokens=12, backend="triton", speculative_tokens=3)
    assert result.token_ids == greedy(model, prompts, 12)
    assert result.steps["FULL"]
    assert not result.steps["NONE"]


@pytest.mark.parametrize(
    "stall",
    [lambda x: x.abs().max().item(), lambda x: torch.tensor(1.0, device=x.device)],
    ids=["read", "upload"],
)
def test_a_module_that_waits_for_the_device_runs_between_graphs(stall):
    model, prompts = small_model("sliding"), random_prompts(3, 9)
    mlp = model.model.layers[1].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: (stall(hidden), forward(hidden))[1]
    with pytest.warns(attnreg.AttnregWarning, match=r"model\.layers\.1\.mlp cannot be captured"):
        result = generate(model, prompts, max_new_tokens=6, backend="triton")
    assert result.token_ids == greedy(model, prompts, 6)
    assert result.steps == {"FULL": 0, "PIECEWISE": 6, "NONE": 0}


@pytest.mark.filterwarnings("ignore:the model has changed")
def test_an_engine_follows_weights_that_are_given_new_memory():
    model, prompts = tiny_model("llama").to(DEVICE), random_prompts(7, 2)
    with Engine(model, **LIMITS, **SIZES) as engine:
        weight = model.model.layers[1].mlp.down_proj.weight
        weight.data = torch.randn_like(weight)
        with pytest.raises(attnreg.StepError, match=r"recapture\(\)"):
            engine.step(Batch([7], [0], [[0]]), prompts[0])
        assert engine.generate(prompts, max_new_tokens=5).token_ids == greedy(model, prompts, 5)


def test_phimoe_s_rotary_embedding_is_captured():
    model = tiny_model("phimoe", num_local_experts=4, num_experts_per_tok=2).to(DEVICE)
    prompts = random_prompts(7, 2)
    assert generate(model, prompts, max_new_tokens=5).token_ids == greedy(model, prompts, 5)
