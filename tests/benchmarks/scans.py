"""One state layer's scan of a prompt, against fla-core's: `python -m tests.benchmarks.scans`."""

import json
from contextlib import closing

import torch
from torch.nn.functional import softplus

import attnreg
from attnreg.bench._timing import device_us
from tests.benchmarks.timing import captured, check_close
from tests.support.recurrent import PUBLISHED, Layer
from tests.support.toy import plan_for

TOKENS, DEVICE, TOLERANCE = 2048, torch.device("cuda"), 0.03


def graph_us(work):
    """The time of `work` inside a graph, and its result."""
    replay, result = captured(work)
    return device_us(replay, DEVICE, most_seconds=0.2), result


def our_layer(layer, x):
    options = {"dtype": "bfloat16", "mode": "NONE", "max_tokens": TOKENS, "max_seq_len": TOKENS}
    plan = plan_for([attnreg.StateSpec.of(layer.recurrence)], device=DEVICE.type, **options)
    with closing(attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 1))) as runtime:
        runtime.load(step := runtime.prepare(attnreg.Batch([TOKENS], [0], state_slots=[0])))

        def forward():
            with runtime.forward(step):
                return layer.calls(x)[-1]

        return graph_us(forward)


def our_scan(layer, x):
    """A layer cannot run without its convolution, so that is timed alone and subtracted."""
    sizes = {"channels": layer.widths[0], "conv_width": layer.recurrence.conv_width}
    convolution = Layer(attnreg.CausalConv(**sizes), x.dtype, DEVICE)
    us, out = our_layer(layer, x)
    return us - our_layer(convolution, convolution.draw(TOKENS))[0], out


def simple_gla(x, dt, B, C, A, D, dt_bias):
    """Discretising, repeating the groups for each head and adding `D * x` are not timed."""
    from fla.ops.simple_gla import chunk_simple_gla

    step = softplus(dt.float() + dt_bias)
    query, key = (each.repeat_interleave(x.shape[2] // B.shape[2], 2) for each in (C, B))
    inputs = query, key, (x * step[..., None]).to(x.dtype), step * A
    us, (out, _) = graph_us(lambda: chunk_simple_gla(*inputs, scale=1.0, output_final_state=True))
    return us, out + D[:, None] * x


def delta_rule(query, key, value, decay, beta):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    scan = chunk_kda if decay.dim() == 4 else chunk_gated_delta_rule
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    us, (out, _) = graph_us(lambda: scan(query, key, value, decay, beta, **options))
    return us, out


PEERS = {"nemotron-nano": simple_gla, "qwen3-next": delta_rule, "kimi-linear": delta_rule}


def race(name):
    layer = Layer(PUBLISHED[name], torch.bfloat16, DEVICE)
    x = layer.draw(TOKENS)
    inputs = {key: each[None].contiguous() for key, each in layer.split(x).items() if key != "conv"}
    ours_us, ours = our_scan(layer, x)
    peer_us, theirs = PEERS[name](**inputs, **layer.weights)
    check_close(name, ours, theirs[0], TOLERANCE)
    return {"layer": name, "ours_us": round(ours_us), "peer_us": round(peer_us)}


if __name__ == "__main__":
    for name in PEERS:
        print(json.dumps(race(name)), flush=True)
