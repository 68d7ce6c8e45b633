"""vLLM's logits on attnreg's backends, against those on its own, under CUDA graphs.

Each engine has a process of its own, and all that the selected cases need start at once.
"""

import collections
import contextlib
import importlib.util
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

import pytest
import torch

from attnreg_plugins._flashinfer import why_unavailable
from tests.support.models import tiny_model
from tests.support.remote import RemoteEngine
from tests.support.serving import (
    Request,
    install_plugins,
    one_token_hit,
    save_eagle,
    serve,
    watch_compiles,
    watch_steps,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

VOCAB, STEP_TOKENS, LONGEST_PROMPT, REQUESTS = 256, 511, 1500, 48
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 16,
    "max_num_batched_tokens": STEP_TOKENS,
    "kv_cache_memory_bytes": 2**28,
    "gpu_memory_utilization": 0.04,
    "logprobs_mode": "raw_logits",
    "max_logprobs": VOCAB,
}
PATIENCE_SECONDS = 420
ALTERNATING = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}


@dataclass(frozen=True, eq=False)
class Model:
    """`tolerance` bounds the mean error of a token's logits, relative to their norm.

    Three times as much bounds the worst. In transformers, this Llama's are 0.025 and 0.056 between
    bfloat16 and float32. One wrong token in a short context makes them 0.29 and 0.89.
    """

    family: str
    peer: str
    changes: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    tolerance: float = 0.04


LLAMA = Model("llama", "FLASH_ATTN")
FP8 = Model("llama", "TRITON_ATTN", {}, {"kv_cache_dtype": "fp8", "scales": (0.013, 0.021)}, 0.08)
GEMMA = Model(
    "gemma2",
    "TRITON_ATTN",
    {
        **ALTERNATING,
        "query_pre_attn_scalar": 128,
        "attn_logit_softcapping": 5.0,
        "final_logit_softcapping": None,
        "tie_word_embeddings": True,
    },
    tolerance=0.02,
)
GRANITE = Model("granite_swa", "TRITON_ATTN", {**ALTERNATING, "attention_multiplier": 128**-0.5})
NEMOTRON = Model(
    "nemotron_h",
    "FLASH_ATTN",
    {
        "hybrid_override_pattern": "M*-*",
        "num_hidden_layers": 4,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "chunk_size": 64,
    },
    {"enable_prefix_caching": False},
)


@dataclass(frozen=True)
class Case:
    """`modes` are those in which some step must run."""

    model: Model
    backend: str = "ATTNREG_TRITON"
    mode: str = "FULL_DECODE_ONLY"
    modes: tuple = ("FULL", "NONE")
    compiled: bool = False
    drafts: str | None = None
    options: dict = field(default_factory=dict)


BOTH = {"mode": "FULL_AND_PIECEWISE", "modes": ("FULL", "PIECEWISE")}
CASES = {
    "compiled": Case(LLAMA, "ATTNREG", **BOTH, compiled=True),
    "mixed_graphs": Case(LLAMA, mode="FULL", modes=("FULL",), options={"async_scheduling": False}),
    "no_sync": Case(LLAMA, options={"environment": {"VLLM_GPU_SYNC_CHECK": "error"}}),
    "window_soft_cap": Case(
        GEMMA, **BOTH, options={"environment": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}
    ),
    "sinks": Case(GRANITE),
    "fp8": Case(FP8),
    "hybrid": Case(NEMOTRON),
    "ngram": Case(GEMMA, drafts="ngram"),
    "eagle": Case(LLAMA, drafts="eagle"),
    "contract_1": Case(LLAMA, "ATTNREG_EXAMPLE"),
    "flashinfer": Case(LLAMA, "ATTNREG_FLASHINFER"),
    # vLLM sizes this cache by the GPU's free memory, so it starts when the others are done.
    "measured_cache": Case(
        LLAMA, options={"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1, "held": True}
    ),
}


def traffic():
    """Prompts of every length, a third of which start as an earlier one does."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(2, VOCAB), k=count)

    requests = one_token_hit(tokens(STEP_TOKENS + 1))
    for _ in range(REQUESTS):
        prompt = tokens(int(LONGEST_PROMPT ** rng.random()))
        if rng.random() < 1 / 3:
            prompt = (rng.choice(requests).prompt + prompt)[:LONGEST_PROMPT]
        requests.append(Request(rng.randrange(4, 4 * REQUESTS), prompt, rng.randrange(1, 80)))
    return [replace(each, forced=tokens(each.new_tokens)) for each in requests]


def save(model, folder):
    """With sharper attention than random weights give, so that every page sways the logits."""
    weights = tiny_model(model.family, **SIZES, **model.changes)
    with torch.no_grad():
        for name, weight in weights.named_parameters():
            weight *= 2 if "q_proj" in name else 1
            weight += 4 if name.endswith("sinks") else 0
    weights.bfloat16().save_pretrained(folder)
    return weights, folder


def start(case, weights, folder):
    options = OPTIONS | case.model.options | case.options
    options["compilation_config"] = {
        "mode": "VLLM_COMPILE" if case.compiled else "NONE",
        "cudagraph_mode": case.mode,
        "decode_cudagraph_capture_request_sizes": [1, 4, 8, 16],
        "prefill_cudagraph_capture_token_sizes": [4, 16, 64, 256],
    }
    if case.drafts == "eagle":
        options["speculative_config"] = save_eagle(weights, folder, case.backend)
    elif case.drafts:
        ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
        options["speculative_config"] = ngram
    else:
        options["enable_trace_replay"] = True
    return RemoteEngine(folder, attention_backend=case.backend, **options)


def run(llm, requests):
    steps, compiled = watch_steps(llm), watch_compiles()
    return serve(llm, requests, VOCAB), steps, compiled


def compare(case, ours, peer, expected, after):
    """Both generate the same tokens: random ones, or when drafting, those that ours chooses."""
    wait(after)
    requests = [replace(each, forced=None) if case.drafts else each for each in traffic()]
    results, steps, compiled = ours.call(run, requests)
    if not case.drafts:
        return results, expected.result(), steps, compiled
    requests = [
        replace(each, forced=got.tokens) for each, got in zip(requests, results, strict=True)
    ]
    return results, peer.call(serve, requests, VOCAB), steps, compiled


@pytest.fixture(scope="module")
def comparisons(request, tmp_path_factory):
    """For each selected case, a call that waits for it. An engine that hangs fails only its own."""
    selected = {
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    }
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        install_plugins(patch, tmp_path_factory.mktemp("site"))
        patch.setenv("OMP_NUM_THREADS", "1")  # the engines already fill the cores
        threads = stack.enter_context(ThreadPoolExecutor(2 * len(CASES)))
        saved, peers, expected, futures = {}, {}, {}, {}
        deadline = time.monotonic() + PATIENCE_SECONDS

        def engine(case):
            if case.model not in saved:
                saved[case.model] = save(case.model, tmp_path_factory.mktemp("model") / "model")
            return stack.enter_context(start(case, *saved[case.model]))

        for name in filter(selected.__contains__, CASES):
            case, model = CASES[name], CASES[name].model
            if name == "flashinfer" and why_unavailable(needs_cubins=False):
                continue
            if model not in peers:
                peers[model] = engine(Case(model, model.peer))
                expected[model] = threads.submit(peers[model].call, serve, traffic(), VOCAB)
            after = [*futures.values(), *expected.values()] if case.options.get("held") else []
            sides = (engine(case), peers[model], expected[model])
            futures[name] = threads.submit(compare, case, *sides, after)
        yield {
            name: lambda future=future: future.result(max(0, deadline - time.monotonic()))
            for name, future in futures.items()
        }


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_those_of_vllm_s_own_backend(comparisons, name):
    if name not in comparisons:
        pytest.skip("needs FlashInfer")
    case, (results, expected, steps, compiled) = CASES[name], comparisons[name]()
    assert [each.tokens for each in results] == [each.tokens for each in expected]
    ours, theirs = (
        torch.tensor([row for each in side for row in each.scores]) for side in (results, expected)
    )
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    modes = collections.Counter(mode for mode, _, _ in steps)
    print(f"{name}: mean error {errors.mean():.4f}, worst {errors.max():.4f}, steps {dict(modes)}")
    assert errors.mean() < case.model.tolerance
    assert errors.max() < 3 * case.model.tolerance
    assert set(case.modes) <= set(modes)
    assert modes["FULL"] > REQUESTS
    if case.drafts:
        assert any(mode == "FULL" and tokens == 4 * requests for mode, requests, tokens in steps)
    elif case.model is not NEMOTRON:
        assert (steps[1], results[1].cached_tokens) == (("FULL", 2, 2), STEP_TOKENS + 1)
    assert [kernel for kernel in compiled if kernel.startswith("attnreg")] == []
