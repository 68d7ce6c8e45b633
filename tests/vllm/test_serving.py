"""Real vLLM on the CPU, on attnreg's backends, against transformers."""

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from attnreg import AttnregWarning, GroupRuntime
from tests.support.models import SMOLLM2, WINDOW, random_prompts
from tests.support.serving import (
    Request,
    attention_layers,
    save_eagle,
    serve,
    watch_drafts,
    watch_steps,
    with_scales,
)
from tests.vllm.engines import BLOCK, NGRAM, check, engine, traffic

HYBRID = {
    "hybrid_override_pattern": "M*",
    "num_hidden_layers": 2,
    "ssm_state_size": 32,
    "chunk_size": 32,
}
SINKS = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_multiplier": 0.3,
}


def serve_traffic(model, llm):
    """Returns the graph mode of each step."""
    steps = watch_steps(llm)
    results = serve(llm, requests := traffic())
    check(model, requests, results)
    assert results[1].cached_tokens == 2 * BLOCK
    sizes = [(1, 31), (2, 2), (2, 2), (3, 11), (4, 4), (3, 3), (1, 1)]
    assert [step[1:] for step in steps] == sizes
    return " ".join(step[0] for step in steps)


def test_compiled_in_full_and_piecewise_graphs_with_a_window_and_a_soft_cap(saved):
    model, folder = saved("gemma2", tie_word_embeddings=True)
    with engine(folder, "ATTNREG_TRITON", "FULL_AND_PIECEWISE", compiled=True) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        # The fifth step has a decode graph's shape, and a request with no context.
        assert serve_traffic(model, llm) == "NONE FULL FULL PIECEWISE PIECEWISE FULL FULL"


def test_mixed_graphs_with_sinks_and_two_kinds_of_layer_in_one_group(saved):
    model, folder = saved("granite_swa", **SINKS)
    with engine(folder, "ATTNREG_TRITON", "FULL", disable_hybrid_kv_cache_manager=True) as llm:
        assert serve_traffic(model, llm) == "NONE FULL FULL FULL FULL FULL FULL"


def test_the_released_tutorial_s_backend_gets_the_graphs_that_it_reports(saved, recwarn):
    model, folder = saved("mistral")
    with engine(folder, "ATTNREG_EXAMPLE", "FULL") as llm:
        downgrade = str(recwarn.pop(AttnregWarning).message)
        assert "example, which reports UNIFORM_BATCH: it pads queries" in downgrade
        assert serve_traffic(model, llm) == "NONE FULL FULL NONE NONE FULL FULL"
        # An idle rank runs such steps. This backend stores padding, and does so in block 0 alone.
        cache = attention_layers(llm)[0].kv_cache
        before = cache.normal_().clone()
        llm.collective_rpc(lambda worker: [worker.model_runner._dummy_run(n) for n in (4, 16)])
        assert (cache != before).flatten(1).any(1).nonzero().tolist() == [[0]]


def test_a_one_token_hit_reaches_a_backend_that_writes_as_it_attends(saved):
    model, folder = saved("qwen3")
    with engine(folder, "ATTNREG_FUSED", "FULL_DECODE_ONLY", async_scheduling=False) as llm:
        assert llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        steps = watch_steps(llm)
        check(model, requests := traffic()[:2], serve(llm, requests))
        assert steps[1] == ("FULL", 2, 2)


@pytest.mark.parametrize(("backend", "block_size"), [("TRITON", 64), ("LARGE_PAGES", 128)])
def test_an_fp8_cache_with_scales_in_blocks_that_suit_the_backend(saved, backend, block_size):
    model, folder = saved("qwen3")
    key_scale, value_scale = 0.013, 0.021

    def on_fp8(module, query, key, value, *args, **kwargs):
        key, value = (
            (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for each, scale in ((key, key_scale), (value, value_scale))
        )
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("on_fp8", on_fp8)
    model.set_attn_implementation("on_fp8")
    options = {"kv_cache_dtype": "fp8", "block_size": None}
    with (
        with_scales(key_scale, value_scale),
        engine(folder, f"ATTNREG_{backend}", **options) as llm,
    ):
        assert {layer.kv_cache.shape[2] for layer in attention_layers(llm)} == {block_size}
        check(model, requests := traffic()[2:], serve(llm, requests))


def test_a_hybrid_s_attention_layer_in_blocks_that_are_as_large_as_its_state(saved):
    model, folder = saved("nemotron_h", **HYBRID)
    with engine(folder, "ATTNREG_TRITON", "FULL_DECODE_ONLY", enable_prefix_caching=False) as llm:
        assert attention_layers(llm)[0].kv_cache.shape[2] == 3 * BLOCK
        requests = [Request(0, *random_prompts(47), 4), *traffic()[3:]]
        check(model, requests, serve(llm, requests))


def test_ngram_speculation_after_vllm_s_own_warm_up(saved):
    model, folder = saved("gemma2", tie_word_embeddings=True)  # it tends to repeat itself
    requests = [Request(0, *random_prompts(7), 9), Request(0, *random_prompts(10), 9)]
    options = {"speculative_config": NGRAM, "warm_up": True}
    with engine(folder, "ATTNREG_TRITON", "FULL_DECODE_ONLY", **options) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        steps = watch_steps(llm)
        check(model, requests, results := serve(llm, requests))
    assert len(set(results[1].tokens)) > 1  # so a draft was rejected
    assert ("FULL", 2, 6) in steps
    assert len(steps) < 9


@pytest.mark.filterwarnings("ignore:invalid value")  # TRITON_ATTN's masked lanes
def test_an_eagle_head_drafts_what_it_does_on_vllm_s_own_backend(saved, monkeypatch):
    model, folder = saved("llama", head_dim=32)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    requests, drafts = [Request(0, prompt, 3) for prompt in random_prompts(15, 5)], {}
    for backend, mode in (("ATTNREG_TRITON", "FULL_DECODE_ONLY"), ("TRITON_ATTN", "NONE")):
        head = save_eagle(model, folder, backend)
        with engine(folder, backend, mode, speculative_config=head) as llm:
            drafts[backend] = watch_drafts(llm)
            check(model, requests, serve(llm, requests))
    assert drafts["ATTNREG_TRITON"] == drafts["TRITON_ATTN"] != []


def test_a_step_shorter_than_a_decode_runs_as_a_ragged_one(saved, monkeypatch):
    model, folder = saved("gemma2", tie_word_embeddings=True)
    requests = [Request(0, *random_prompts(2 * BLOCK + 1), 3)]  # its last chunk has two tokens
    load, ragged = GroupRuntime.load, set()

    def note(runtime, batch, **options):
        ragged.add(int(batch.query_starts[-1]) * batch.ragged_decode)
        load(runtime, batch, **options)

    monkeypatch.setattr(GroupRuntime, "load", note)
    with engine(folder, "ATTNREG_TRITON", speculative_config=NGRAM) as llm:
        check(model, requests, serve(llm, requests))
    assert 2 in ragged


def test_dynamic_draft_counts_have_graphs_of_each_length(saved):
    model, folder = saved("gemma2", tie_word_embeddings=True)
    requests = [Request(0, *random_prompts(7), 3), Request(0, *random_prompts(10), 8)]
    drafts = {**NGRAM, "num_speculative_tokens_per_batch_size": [(1, 1, 2), (2, 4, 1)]}
    with engine(folder, "ATTNREG", "FULL_DECODE_ONLY", speculative_config=drafts) as llm:
        steps = watch_steps(llm)
        check(model, requests, serve(llm, requests))
    assert {("FULL", 2, 4), ("FULL", 1, 3)} <= set(steps)


def test_each_of_two_spawned_ranks_has_its_share_of_the_heads(saved, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    model, folder = saved("granite_swa", **SINKS)
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    with engine(folder, "ATTNREG_TRITON", enforce_eager=True, **options) as llm:
        check(model, requests := traffic()[2:], serve(llm, requests))


def test_smollm2_on_the_resolver_s_choice():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    encode = AutoTokenizer.from_pretrained(SMOLLM2).encode
    requests = [Request(0, encode("The capital of France is"), 4), Request(1, encode("def"), 3)]
    with engine(SMOLLM2, "ATTNREG", enforce_eager=True, kv_cache_memory_bytes=2**24) as llm:
        check(model, requests, serve(llm, requests))
