"""vLLM on attnreg's default backend, against vLLM on its FLASH_ATTN.

The model has Qwen3-8B's shape and random weights. Both engines have vLLM's defaults, which include
compiling, graphs, asynchronous scheduling and prefix caching. They start at once, and are timed in
turn, each time from an empty prefix cache.
"""

import itertools
import random
import statistics
import tempfile
import time

import torch
from transformers import AutoConfig

from tests.benchmarks import kept
from tests.benchmarks.timing import check_close
from tests.support.remote import RemoteEngine

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
OPTIONS = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "max_model_len": 33_792,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 16_384,
    "kv_cache_memory_bytes": 12 * 2**30,
    "gpu_memory_utilization": 0.1,
}
BACKENDS = ("ATTNREG", "FLASH_ATTN")
ROUNDS, DECODE_STEPS = 3, 48
_ids = itertools.count()


@kept.once
def engines():
    keep = kept.lifetime.enter_context
    folder = keep(tempfile.TemporaryDirectory())
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(folder)
    both = [keep(RemoteEngine(folder, attention_backend=each, **OPTIONS)) for each in BACKENDS]
    for engine in both:
        engine.call(randomize)
    return both


def randomize(llm):
    """vLLM's dummy weights are so small that the logits would not depend on attention."""
    (model,) = llm.apply_model(lambda model: model)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.data.fill_(1)


def submit(llm, prompts, new_tokens, **settings):
    """Returns the time at which the first request was added."""
    import vllm

    drain(llm)  # a case that failed has left its requests
    assert llm.reset_prefix_cache()
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **settings
    )
    start = time.perf_counter()
    for prompt in prompts:
        llm.llm_engine.add_request(str(next(_ids)), {"prompt_token_ids": prompt}, settings)
    return start


def step_until_all_decode(llm, prompts):
    decoding = set()
    while len(decoding) < len(prompts):
        decoding.update(output.request_id for output in llm.llm_engine.step())
    llm.llm_engine.step()


def drain(llm):
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    torch.accelerator.synchronize()


def decode_logits(llm, prompts):
    """Some of the logits of a step in which all decode, each made to repeat one token."""
    (model,) = llm.apply_model(lambda model: model)
    compute, seen = model.compute_logits, []

    def noted(*args, **kwargs):
        logits = compute(*args, **kwargs)
        seen[:] = [logits[:, :2048].float().cpu().numpy()]
        return logits

    submit(llm, prompts, 16, allowed_token_ids=[1])
    step_until_all_decode(llm, prompts)
    model.compute_logits = noted
    llm.llm_engine.step()
    del model.compute_logits
    drain(llm)
    assert len(seen[0]) == len(prompts)
    return seen[0]


def generate_us(llm, prompts, new_tokens=128):
    start = submit(llm, prompts, new_tokens)
    drain(llm)
    return (time.perf_counter() - start) * 1e6


def decode_us(llm, prompts):
    submit(llm, prompts, DECODE_STEPS + 16)
    step_until_all_decode(llm, prompts)
    # Each call returns when a step has finished, so no wait is needed at either end.
    start = time.perf_counter()
    for _ in range(DECODE_STEPS):
        assert len(llm.llm_engine.step()) == len(prompts)
    elapsed = time.perf_counter() - start
    drain(llm)
    return elapsed / DECODE_STEPS * 1e6


def compare(measure, lengths, shared=0):
    rng = random.Random(0)
    prefix, *own = (rng.choices(range(QWEN3_8B["vocab_size"]), k=n) for n in (shared, *lengths))
    prompts = [prefix + each for each in own]
    ours, peer = (torch.from_numpy(engine.call(decode_logits, prompts)) for engine in engines())
    check_close("vLLM on attnreg", ours, peer, tolerance=0.1)
    # That check was the warm-up.
    rounds = [[engine.call(measure, prompts) for engine in engines()] for _ in range(ROUNDS)]
    ours_us, peer_us = map(statistics.median, zip(*rounds, strict=True))
    return {"ours_us": ours_us, "peer_us": peer_us, "peer": "vLLM on its FLASH_ATTN"}


CASES = {
    "vllm-64": lambda: compare(generate_us, random.Random(0).choices(range(64, 513), k=64)),
    "vllm-skewed": lambda: compare(decode_us, [32_768] + [512] * 63),
    "vllm-shared": lambda: compare(decode_us, [256] * 64, shared=8192),
}
