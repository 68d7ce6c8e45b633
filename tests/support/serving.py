"""Driving a real vLLM engine, in this process, through requests that arrive and finish."""

import collections
import contextlib
import copy
import gc
import operator
import os
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

ROOT = Path(__file__).parents[2]
TUTORIAL = "tests.compatibility.contract_1"


@dataclass
class Request:
    """`forced` are the tokens that it must generate, whatever the model would choose."""

    arrives: int
    prompt: list[int]
    new_tokens: int
    forced: list[int] | None = None


@dataclass
class Result:
    """`scores` has, for each new token, its log-probability or all logits, as the engine is set."""

    tokens: list[int] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)
    cached_tokens: int = 0


def install_plugins(patch, site, more=""):
    """Install the released tutorial's backend, for this process and those that it starts.

    `more` are further lines of entry points.
    """
    (record := site / "for_tests-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: for-tests\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[attnreg]\nexample = {TUTORIAL}\n{more}")
    patch.syspath_prepend(site)
    patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT}", prepend=os.pathsep)


@contextlib.contextmanager
def started(model, **options):
    import vllm

    # vLLM would import itself again, in a new process, to look at the model's class.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", operator.call):
        llm = vllm.LLM(str(model), **{"skip_tokenizer_init": True, **options})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()


def serve(llm, requests, logprobs=0):
    """Each request's `Result`. A request is added before the engine's step number `arrives`."""
    import vllm

    engine, results = llm.llm_engine, {}
    waiting = collections.deque(sorted(enumerate(requests), key=lambda each: each[1].arrives))
    step = 0
    while waiting or engine.has_unfinished_requests():
        while waiting and (waiting[0][1].arrives <= step or not engine.has_unfinished_requests()):
            index, request = waiting.popleft()
            step = max(step, request.arrives)
            settings = vllm.SamplingParams(
                temperature=0,
                max_tokens=request.new_tokens,
                ignore_eos=True,
                detokenize=False,
                logprobs=logprobs,
                trace_decode_token_ids=request.forced,
            )
            engine.add_request(str(index), {"prompt_token_ids": request.prompt}, settings)
        for output in engine.step():
            if output.finished:
                (new,) = output.outputs
                scores = [[each[token].logprob for token in sorted(each)] for each in new.logprobs]
                result = Result(list(new.token_ids), scores, output.num_cached_tokens)
                results[int(output.request_id)] = result
        step += 1
    return [results[index] for index in range(len(requests))]


def watch_steps(llm):
    """A list that gains `(graph mode, requests, tokens)` for each step from now on."""
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    manager, steps = runner.cudagraph_manager, []
    dispatch = manager.dispatch

    def noted(requests, tokens, *args, **kwargs):
        graph = dispatch(requests, tokens, *args, **kwargs)
        steps.append((graph.cg_mode.name, requests, tokens))
        return graph

    manager.dispatch = noted
    return steps


def watch_compiles():
    """A list that gains the full name of each Triton kernel that is compiled from now on."""
    from triton import knobs

    kernels = []
    knobs.runtime.jit_post_compile_hook = lambda fn, **_: kernels.append(f"{fn.module}.{fn.name}")
    return kernels


def attention_layers(llm):
    from vllm.config import get_layers_from_vllm_config
    from vllm.model_executor.layers.attention import Attention

    return list(get_layers_from_vllm_config(llm.llm_engine.vllm_config, Attention).values())


def one_token_hit(prompt):
    """Two requests whose second step, if it may have one token less than `prompt`, is a decode.

    The first brings the last token of a block. The second has hit that block, and reads it.
    """
    return [Request(0, prompt, 4), Request(0, [*prompt, prompt[0]], 6)]


def watch_drafts(llm):
    """A list that gains each step's draft tokens from now on."""
    (speculator,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    propose, drafts = speculator.propose, []

    def noted(*args, **kwargs):
        tokens = propose(*args, **kwargs)
        drafts.append(tokens.tolist())
        return tokens

    speculator.propose = noted
    return drafts


@contextlib.contextmanager
def with_scales(key_scale, value_scale):
    """Layers that are loaded in here have these scales, as if their checkpoint had."""
    from vllm.model_executor.layers.attention import Attention

    process = Attention.process_weights_after_loading

    def set_scales(layer):
        process(layer)
        layer.query_quant = None  # vLLM's own backends would round the queries to fp8 too
        for name, scale in (("_k_scale", key_scale), ("_v_scale", value_scale)):
            getattr(layer, name).fill_(scale)
            setattr(layer, f"{name}_float", scale)

    with mock.patch.object(Attention, "process_weights_after_loading", set_scales):
        yield


def save_eagle(model, folder, backend):
    """Save a head of one layer, made from a Llama's last. Returns vLLM's settings for it."""
    folder, config = folder.with_name("eagle"), copy.deepcopy(model.config)
    config.num_hidden_layers = 1
    config.save_pretrained(folder)
    weights = model.model.layers[-1].state_dict(prefix="layers.0.")
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.eye(config.hidden_size, dtype=model.dtype).repeat(1, 2)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    drafts = {"method": "eagle", "num_speculative_tokens": 3}
    return {**drafts, "model": str(folder), "attention_backend": backend}
