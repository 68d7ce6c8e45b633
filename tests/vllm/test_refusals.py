"""What vLLM's user is told, at start-up, of what cannot be served."""

import pytest

from attnreg import ModelError, NoBackendError
from tests.vllm.engines import NGRAM, engine


def refusal(error, folder, backend="ATTNREG", **options):
    with pytest.raises(error) as caught, engine(folder, backend, **options):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("EXAMPLE", "not example: does not support soft_cap"),
        ("FLASHINFER", "not flashinfer: runs on cuda, not on cpu"),
    ],
)
def test_a_named_backend_gives_its_reasons(saved, backend, reason):
    _, folder = saved("gemma2", tie_word_embeddings=True)
    assert reason in refusal(NoBackendError, folder, f"ATTNREG_{backend}")


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("CONTIGUOUS", {}, "vLLM's cache interleaves them"),
        ("EXAMPLE", {"speculative_config": NGRAM}, "needs exact lengths on the host"),
        ("LARGE_PAGES", {}, "none of its page sizes (128) divides 16"),
    ],
)
def test_so_does_one_that_needs_what_vllm_cannot_give(saved, backend, options, reason):
    _, folder = saved("qwen3")
    assert reason in refusal(NoBackendError, folder, f"ATTNREG_{backend}", **options)


@pytest.mark.parametrize(
    ("model", "changes", "feature"),
    [
        (("bloom", "BloomForCausalLM"), {}, "ALiBi"),
        (
            ("llama4_text", "Llama4ForCausalLM"),
            {"interleave_moe_layer_step": 0, "moe_layers": [], "attention_chunk_size": 16},
            "ChunkedLocalAttention layers",
        ),
        (
            ("gemma3n_text", "Gemma3nForCausalLM"),
            {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "vocab_size_per_layer_input": 64},
            "layers that share another's KV cache",
        ),
    ],
)
def test_a_layer_that_the_bridge_cannot_describe_is_named(configured, model, changes, feature):
    assert feature in refusal(ModelError, configured(*model, **changes), load_format="dummy")


def test_a_separate_draft_model_is_named(saved):
    _, folder = saved("qwen3")
    drafting = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    assert "by draft_model" in refusal(ModelError, folder, speculative_config=drafting)


@pytest.mark.parametrize(
    ("model", "options", "feature"),
    [
        (("deepseek_v3", "DeepseekV3ForCausalLM"), {}, "MLA"),
        (
            ("bert", "BertModel"),
            {"runner": "pooling", "max_num_batched_tokens": 64},
            "encoder_only",
        ),
        (
            ("qwen3", "Qwen3ForCausalLM"),
            {"kv_cache_dtype": "int8_per_token_head"},
            "kv_cache_dtype",
        ),
    ],
)
def test_vllm_refuses_what_the_bridge_does_not_offer(configured, model, options, feature):
    message = refusal(ValueError, configured(*model), load_format="dummy", **options)
    assert f"{feature} not supported" in message
