"""The cases that time whole transformers models, with random weights."""

import copy
import functools
import gc

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, StaticCache

import attnreg
from tests.benchmarks.timing import captured, check_close, sustained_us, wall_us
from tests.support.models import llama_1b, random_prompts

CONTEXT, NEW_TOKENS = 512, 128
# Two bf16 runs of a deep random model differ by rounding alone by about a third of this.
LOGIT_TOLERANCE = 0.06
# The shape of Nemotron-Nano-9B-v2.
NEMOTRON = {
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "vocab_size": 131_072,
    "hidden_size": 4480,
    "intermediate_size": 15_680,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 128,
}


@functools.cache
def llama():
    model = llama_1b()
    model.set_attn_implementation("sdpa")  # transformers' default
    return model


@functools.cache
def nemotron():
    config = AutoConfig.for_model("nemotron_h", eos_token_id=None, **NEMOTRON)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts_for(model, lengths):
    return random_prompts(*lengths, vocab=model.config.vocab_size)


@torch.no_grad()
def last_logits(model, ids):
    return model(ids, logits_to_keep=1).logits[:, -1]


def our_decode_us(model, ids, **options):
    """A whole step, from the batch on the host to the logits on the device."""
    requests = len(ids)
    sizes = {"decode_sizes": [requests], "mode": "FULL_DECODE_ONLY"}
    limits = {"max_seqs": requests, "max_seq_len": 1024, "page_size": 16}
    with attnreg.hf.Engine(model, **sizes, **limits, **options) as engine:
        table = np.random.default_rng(0).permutation(requests * 64).reshape(requests, 64)
        for row, prompt in zip(table, ids, strict=True):
            engine.step(attnreg.Batch([CONTEXT], [0], row[None]), prompt[:-1], rows=[0])
        batch = attnreg.Batch(np.ones(requests, int), np.full(requests, CONTEXT), table)
        step = functools.partial(engine.step, batch, ids[:, -1].contiguous())
        check_close("our step", step(), last_logits(model, ids), LOGIT_TOLERANCE)
        return sustained_us(step), wall_us(step)


@torch.no_grad()
def static_cache_us(model, ids, compile):
    cache = StaticCache(config=model.config, max_cache_len=1024)
    model(ids[:, :-1], past_key_values=cache, logits_to_keep=1)
    token = ids[:, -1:].contiguous()
    positions = torch.full_like(token, CONTEXT)

    def decode():
        return model(token, position_ids=positions, past_key_values=cache).logits[:, -1]

    def rewind():
        for layer in cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    replay, logits = captured(torch.compile(decode, fullgraph=True) if compile else decode)
    rewind()
    replay()
    check_close("StaticCache", logits, last_logits(model, ids), LOGIT_TOLERANCE)
    return sustained_us(replay), wall_us(replay)


@torch.no_grad()
def eager_decode_us(model, ids):
    """With no graph and eager attention. SDPA is slower: cuDNN plans anew for each length."""
    model.set_attn_implementation("eager")
    try:
        cache = model(ids[:, :-1], logits_to_keep=1).past_key_values
        return wall_us(lambda: model(ids[:, -1:], past_key_values=cache), repeats=15)
    finally:
        model.set_attn_implementation("sdpa")


def step_case(requests, compile=False):
    model = llama()
    ids = torch.tensor(prompts_for(model, [CONTEXT + 1] * requests), device=model.device)
    ours, ours_alone = our_decode_us(model, ids, compile=compile)
    peer, peer_alone = static_cache_us(model, ids, compile)
    others = {"one step, ours": ours_alone, "one step, peer": peer_alone}
    others["transformers, eager"] = eager_decode_us(model, ids)
    name = "StaticCache" + ", compiled" * compile
    return {"ours_us": ours, "peer_us": peer, "peer": name, "all_us": others}


def our_prefill_us(model, ids, mode):
    tokens = ids.shape[1]
    with attnreg.hf.Engine(
        model, mode=mode, max_seqs=1, max_tokens=1024, max_seq_len=1024
    ) as engine:
        batch = attnreg.Batch([tokens], [0], np.arange(engine.num_pages)[None])
        step = functools.partial(engine.step, batch, ids[0], rows=[tokens - 1])
        check_close("our prefill", step(), last_logits(model, ids), LOGIT_TOLERANCE)
        return wall_us(step)


def first_token():
    model = llama()
    ids = torch.tensor(prompts_for(model, [1000]), device=model.device)
    return {
        "ours_us": our_prefill_us(model, ids, "PIECEWISE"),
        "peer_us": wall_us(lambda: last_logits(model, ids)),
        "peer": "transformers, eager",
        "all_us": {"NONE": our_prefill_us(model, ids, "NONE")},
    }


@torch.no_grad()
def check_greedy(name, model, prompts, continuations):
    """Rounding breaks near ties, so each token need only be nearly the model's first choice."""
    assert [len(tokens) for tokens in continuations] == [NEW_TOKENS] * len(prompts), name
    for index in (0, -1):
        ids = torch.tensor([prompts[index] + continuations[index]], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits[0].float()
        chosen = logits.gather(1, ids[0, -NEW_TOKENS:, None])[:, 0]
        # A token picked at random falls about four deviations short.
        shortfall = ((logits.amax(1) - chosen) / logits.std(1)).mean()
        assert shortfall < 0.1, f"{name} is wrong: its tokens fall {shortfall:.2f} deviations short"


def generation_us(name, model, prompts, generate, repeats):
    """The checked run is also the warm-up."""
    check_greedy(name, model, prompts, generate())
    return wall_us(generate, repeats, warm_up=0)


def one_shot_us(model, prompts, repeats, **options):
    """A whole call of `generate`, which probes the model, resolves and captures each time."""

    def generate():
        return attnreg.hf.generate(model, prompts, max_new_tokens=NEW_TOKENS, **options).token_ids

    return generation_us("generate", model, prompts, generate, repeats)


def engine_us(model, prompts, repeats, **options):
    with attnreg.hf.Engine(model, fit=(prompts, NEW_TOKENS), **options) as engine:

        def generate():
            return engine.generate(prompts, max_new_tokens=NEW_TOKENS).token_ids

        return generation_us("the engine", model, prompts, generate, repeats)


def generate_64():
    model = llama()
    prompts = prompts_for(model, np.random.default_rng(0).integers(64, 513, 64).tolist())
    ours = {
        "ours_us": one_shot_us(model, prompts, 3),
        "all_us": {"Engine": engine_us(model, prompts, 3)},
    }
    peer = copy.deepcopy(model)  # generate_batch switches its model's attention
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)

    def generate_batch():
        results = {tuple(r.prompt_ids): r for r in peer.generate_batch(prompts, config).values()}
        return [results[tuple(prompt)].generated_tokens for prompt in prompts]

    peer_us = generation_us("generate_batch", model, prompts, generate_batch, 1)
    return {**ours, "peer_us": peer_us, "peer": "generate_batch"}


def hybrid():
    model = nemotron()
    prompts = prompts_for(model, [128] * 8)
    ids = torch.tensor(prompts, device=model.device)

    def generate():
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 128:].tolist()

    ours_us = engine_us(model, prompts, 1, strict=True)
    peer_us = generation_us("transformers", model, prompts, generate, 1)
    return {"ours_us": ours_us, "peer_us": peer_us, "peer": "generate"}


def capture_costs():
    """For each mode, at the default limits and sizes."""
    model, costs = llama(), {}
    for mode in attnreg.GraphMode:
        gc.collect()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        with attnreg.hf.Engine(model, mode=mode, num_pages=16) as engine:
            torch.cuda.empty_cache()
            stats, used = engine.runner.stats, free - torch.cuda.mem_get_info()[0]
            costs[mode] = {"graphs": stats.graphs, "seconds": stats.capture_seconds, "bytes": used}
    return costs


CASES = {
    "step-1": functools.partial(step_case, 1),
    "step-32": functools.partial(step_case, 32),
    "step-1-compiled": functools.partial(step_case, 1, compile=True),
    "first-token": first_token,
    "generate-64": generate_64,
    "hybrid-8": hybrid,
}
