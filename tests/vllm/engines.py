"""Small engines, the requests that they serve, and the check of their answers."""

import torch

from tests.support.models import greedy, random_prompts
from tests.support.serving import Request, one_token_hit, started

BLOCK = 16
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}


def engine(folder, backend, mode="NONE", compiled=False, warm_up=False, **options):
    compilation = {
        "mode": "VLLM_COMPILE" if compiled else "NONE",
        "cudagraph_mode": mode,
        "decode_cudagraph_capture_request_sizes": [1, 4],
        "prefill_cudagraph_capture_token_sizes": [4, 16],
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},  # these need CUDA
    }
    defaults = {
        "attention_backend": backend,
        "compilation_config": compilation,
        "kernel_config": {"enable_jit_warmup": warm_up},
        "dtype": "float32",
        "block_size": BLOCK,
        "max_model_len": 64,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 2 * BLOCK - 1,
        "kv_cache_memory_bytes": 2**20,
    }
    return started(folder, **defaults | options)


def traffic():
    """A chunked prompt, a one-token hit, a prompt among decodes, and a prompt of one token."""
    shared, middle, short = random_prompts(2 * BLOCK, 9, 1)
    return [*one_token_hit(shared), Request(3, middle, 3), Request(4, short, 2)]


def check(model, requests, results):
    """The tokens are transformers', and so are their log-probabilities."""
    for request, result in zip(requests, results, strict=True):
        assert [result.tokens] == greedy(model, [request.prompt], request.new_tokens)
        with torch.no_grad():
            logits = model(torch.tensor([request.prompt + result.tokens[:-1]])).logits[0]
        expected = logits[len(request.prompt) - 1 :].log_softmax(-1).amax(-1, keepdim=True)
        torch.testing.assert_close(torch.tensor(result.scores), expected, atol=1e-4, rtol=0)
