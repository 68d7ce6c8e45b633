"""The cases that time hybrid models through `attnreg.hf`, with random weights.

A step runs from the batch on the host to the greedy tokens on the device.
"""

import functools
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnreg
from attnreg.hf._engine import TOLERANCE
from tests.benchmarks import kept, serving
from tests.benchmarks.models import NEMOTRON, nemotron, prompts_for
from tests.benchmarks.serving import DECODE_STEPS
from tests.benchmarks.timing import check_close, wall_us
from tests.support.remote import RemoteEngine

MAX_SEQS, MAX_SEQ_LEN, PAGE_SIZE, STREAM_SLOTS = 32, 2048, 16, 16
PREFILL, DECODE_CONTEXT = 2048, 512 - DECODE_STEPS // 2
VLLM_OPTIONS = {
    **serving.OPTIONS,
    "attention_backend": "FLASH_ATTN",
    "mamba_ssm_cache_dtype": "float32",
    "enable_prefix_caching": False,
    "max_model_len": 4096,
}


def engine_for(model, **options):
    limits = {"max_tokens": 4096, "max_seq_len": MAX_SEQ_LEN, "page_size": PAGE_SIZE}
    return attnreg.hf.Engine(model, **{"mode": "FULL", "strict": True, **limits, **options})


def batch_of(query_lens, computed_lens, slots):
    slots, pages = np.asarray(slots), MAX_SEQ_LEN // PAGE_SIZE
    return attnreg.Batch(
        query_lens, computed_lens, slots[:, None] * pages + np.arange(pages), slots
    )


def last_rows(query_lens):
    return np.cumsum(query_lens) - 1


@torch.no_grad()
def check_logits(name, model, ids, logits):
    """Against transformers, in pieces: its scan would take tens of gigabytes for a long prompt."""
    cache = None
    for piece in ids.split(256):
        output = model(piece[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
    check_close(name, logits, output.logits[0, -1], TOLERANCE["bfloat16"])


def steps_us(engine, model, query_lens, contexts, steps, rows=None):
    """The mean of a run of steps. Requests with a context go on, with every draft accepted."""
    query_lens, contexts = np.array(query_lens), np.array(contexts)
    totals = (contexts + query_lens).tolist()
    prompts = [torch.tensor(each, device=model.device) for each in prompts_for(model, totals)]

    def fill_contexts():
        for slot in np.flatnonzero(contexts):
            length = contexts[slot]
            engine.step(batch_of([length], [0], [slot]), prompts[slot][:length], rows=[length - 1])

    fill_contexts()
    ids = torch.cat([prompt[context:] for prompt, context in zip(prompts, contexts, strict=True)])
    batches = [
        batch_of(query_lens, contexts + step * query_lens * (contexts > 0), range(len(contexts)))
        for step in range(steps)
    ]
    logits = engine.step(batches[0], ids, rows=last_rows(query_lens))
    for request in {0, len(prompts) - 1}:
        check_logits(f"request {request}", model, prompts[request], logits[request])

    def run():
        for batch in batches:
            engine.step(batch, ids, rows=rows).argmax(dim=-1)

    times = []
    for _ in range(8 if steps == 1 else 4):
        fill_contexts()
        times.append(wall_us(run, repeats=1, warm_up=0))
    return statistics.median(times[1:]) / steps


def prefill_us(engine, model, lengths):
    return steps_us(engine, model, lengths, [0] * len(lengths), 1, last_rows(lengths))


@kept.once
def nemotron_engine():
    kept.lifetime.callback(nemotron.cache_clear)
    return kept.lifetime.enter_context(engine_for(nemotron(), max_seqs=MAX_SEQS, compile=True))


@kept.once
def decode_us(requests):
    contexts = [DECODE_CONTEXT] * requests
    return steps_us(nemotron_engine(), nemotron(), [1] * requests, contexts, DECODE_STEPS)


@kept.once
def vllm_us():
    """vLLM starts while our engine does, and is timed first."""
    # vLLM knows the widths under the names that the model was published with.
    config = {
        **NEMOTRON,
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "num_hidden_layers": len(NEMOTRON["hybrid_override_pattern"]),
        "mamba_num_groups": NEMOTRON["n_groups"],
        "mamba_state_dim": NEMOTRON["ssm_state_size"],
        "tie_word_embeddings": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with RemoteEngine(folder, **VLLM_OPTIONS) as peer:

            def median(measure, lengths, repeats):
                prompts = prompts_for(nemotron(), lengths)
                times = [peer.call(measure, prompts) for _ in range(1 + repeats)]
                return statistics.median(times[1:])

            nemotron_engine()
            first_token_us = functools.partial(serving.generate_us, new_tokens=1)
            return {
                "prefill": median(first_token_us, [PREFILL], 7),
                "decode-1": median(serving.decode_us, [DECODE_CONTEXT], 3),
                "decode-32": median(serving.decode_us, [DECODE_CONTEXT] * 32, 3),
            }


def row(ours_us, peer_us, peer, **more):
    return {"ours_us": ours_us, "peer_us": peer_us, "peer": peer, **more}


def prefill():
    peer_us = vllm_us()["prefill"]
    return row(prefill_us(nemotron_engine(), nemotron(), [PREFILL]), peer_us, "vLLM")


def decode(requests):
    peer_us = vllm_us()[f"decode-{requests}"]
    return row(decode_us(requests), peer_us, "vLLM")


def mixed():
    lengths, contexts = [1] * 31 + [128], [DECODE_CONTEXT] * 31 + [0]
    ours_us = steps_us(nemotron_engine(), nemotron(), lengths, contexts, 32, last_rows(lengths))
    return row(ours_us, decode_us(32), "our decode of 32")


def verify():
    options = {"speculative_tokens": 3, "max_seqs": 8, "mode": "FULL_DECODE_ONLY"}
    with engine_for(nemotron(), compile=True, **options) as engine:
        ours_us = steps_us(engine, nemotron(), [4] * 8, [DECODE_CONTEXT] * 8, DECODE_STEPS // 4)
    return row(ours_us, decode_us(8), "our decode of 8")


def stream_steps(prompts, new_tokens, device):
    """Each step's batch, requests, new prompts, and the last step's requests that go on in it."""
    waiting, free, running = list(range(len(prompts))), list(range(STREAM_SLOTS)), []
    slots, computed = {}, [0] * len(prompts)
    while True:
        left = {r: len(prompts[r]) + new_tokens[r] - 1 - computed[r] for r in running}
        free += [slots[request] for request in running if not left[request]]
        going_on = [at for at, request in enumerate(running) if left[request]]
        joining, waiting = waiting[: len(free)], waiting[len(free) :]
        slots |= {request: free.pop() for request in joining}
        if not (running := [running[at] for at in going_on] + joining):
            return
        lengths = [1] * len(going_on) + [len(prompts[request]) for request in joining]
        batch = batch_of(lengths, [computed[r] for r in running], [slots[r] for r in running])
        ids = [token for request in joining for token in prompts[request]]
        yield (
            batch,
            running,
            *(torch.tensor(t, dtype=torch.long, device=device) for t in (ids, going_on)),
        )
        for request, length in zip(running, lengths, strict=True):
            computed[request] += length


def stream_us(engine, model, requests=128):
    """The stream's time, by when the host waits for sampled tokens.

    An engine learns from them that a slot is free, so `attnreg.hf.generate` waits before each
    admission. The less the host waits, the better it hides an eager step's launches.
    """
    draw = np.random.default_rng(0)
    prompts = prompts_for(model, draw.integers(32, 257, requests).tolist())
    steps = list(stream_steps(prompts, draw.integers(8, 65, requests).tolist(), model.device))

    def run(waits="never"):
        sampled, ended = [steps[0][2]], [torch.cuda.Event()] * 2
        for batch, _, ids, going_on in steps:
            if waits == "to admit" and len(ids):
                sampled[-1].tolist()
            elif waits == "a step behind":
                ended[-2].synchronize()
            ids = torch.cat([sampled[-1][going_on], ids])
            logits = engine.step(batch, ids, rows=last_rows(batch.query_lens))
            sampled.append(logits.argmax(dim=-1))
            ended.append(torch.cuda.current_stream().record_event())
        return sampled[1:], logits

    sampled, logits = run()
    last = steps[-1][1][0]
    turns = zip(steps, sampled, strict=True)
    own = [int(tokens[step[1].index(last)]) for step, tokens in turns if last in step[1]]
    ids = torch.tensor(prompts[last] + own[:-1], device=model.device)
    check_logits(f"the stream in {engine.plan.mode}", model, ids, logits[0])
    return {
        waits: wall_us(functools.partial(run, waits), repeats, warm_up=0)
        for waits, repeats in (("to admit", 3), ("a step behind", 1), ("never", 1))
    }


def stream():
    """The two engines differ in their mode alone."""
    ours = stream_us(nemotron_engine(), nemotron())
    with engine_for(nemotron(), max_seqs=MAX_SEQS, compile=True, mode="FULL_DECODE_ONLY") as engine:
        peer = stream_us(engine, nemotron())
    modes = {"FULL": ours, "FULL_DECODE_ONLY": peer}
    all_us = {f"{mode}, waits {waits}": modes[mode][waits] for waits in ours for mode in modes}
    return row(ours["to admit"], peer["to admit"], "our FULL_DECODE_ONLY", all_us=all_us)


def qwen3_next():
    """12 layers of the shape of Qwen3-Next-80B-A3B, which is transformers' default."""
    nemotron.cache_clear()
    kept.release()  # the two models do not fit together
    config = AutoConfig.for_model("qwen3_next", num_hidden_layers=12, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # As initialised, transformers' own logits differ by 0.4 between bfloat16 and float32: states
    # forget all but the last token, and rounding changes the choice of experts. Slow decays and
    # faint experts take the same time, and leave an output that can be checked.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 6
        elif name.endswith("experts.down_proj"):
            weight.data /= 32
    return model


def prefills():
    model = qwen3_next()
    with engine_for(model, max_seqs=16, mixed_sizes=[PREFILL], decode_sizes=[16]) as engine:
        times = [prefill_us(engine, model, lengths) for lengths in ([128] * 16, [PREFILL])]
    return row(*times, "our prompt of 2,048")


CASES = {
    "nemotron-prefill": prefill,
    "nemotron-decode-1": functools.partial(decode, 1),
    "nemotron-decode-32": functools.partial(decode, 32),
    "nemotron-mixed": mixed,
    "nemotron-verify": verify,
    "nemotron-stream": stream,
    "qwen3-next-prefills": prefills,
}
