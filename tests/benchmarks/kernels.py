"""The cases that time one attention layer, and the host's share of a step."""

import functools

import attnreg
from tests.benchmarks import peers
from tests.benchmarks.workload import Workload

MLA = attnreg.AttentionSpec(
    num_heads=16, num_kv_heads=16, head_dim=192, latent=attnreg.Latent(512, 64)
)
DECODE_PEERS = ("FA2", "XQA")

# Requests as (new tokens, total length), the draft tokens, and the peers that the case names.
BATCHES = {
    "decode-1x1k": ([(1, 1024)], 0, DECODE_PEERS),
    "decode-1x32k": ([(1, 32768)], 0, DECODE_PEERS),
    "decode-16x2k": ([(1, 2048)] * 16, 0, DECODE_PEERS),
    "decode-64x2k": ([(1, 2048)] * 64, 0, DECODE_PEERS),
    "decode-256x1k": ([(1, 1024)] * 256, 0, DECODE_PEERS),
    "decode-skewed": ([(1, 32768)] + [(1, 512)] * 63, 0, DECODE_PEERS),
    "verify-16x2k": ([(4, 2048)] * 16, 3, DECODE_PEERS),
    "prefill-4k": ([(4096, 4096)], 0, ("FA2",)),
    "mixed-512": ([(512, 2048)] + [(1, 2048)] * 32, 0, ("FA2", "FA3")),
}


@functools.cache
def measure(name):
    """Every contender's time on one batch. Ours go first, and so store the new tokens."""
    requests, drafts, named = BATCHES[name]
    load = Workload(requests, drafts=drafts)
    times = {"triton": load.time_ours("triton"), "default": load.time_ours(None)}
    times |= {"FA2": peers.fa2(load), "FA3": peers.fa3(load)}
    return times | {"XQA": peers.xqa(load)} if "XQA" in named else times


def attention_case(name):
    times = measure(name)
    peer = min(BATCHES[name][2], key=times.get)
    return {"ours_us": times["triton"], "peer_us": times[peer], "peer": peer, "all_us": times}


def auto_worst():
    def row(name):
        times = measure(name)
        peer = min(times.keys() - {"triton", "default"}, key=times.get)
        return {"ours_us": times["default"], "peer_us": times[peer], "peer": f"{peer}, {name}"}

    return min(map(row, BATCHES), key=lambda each: each["peer_us"] / each["ours_us"])


def mla():
    load = Workload([(1, 4096)] * 64, MLA)
    ours = load.time_ours("flashinfer_mla")
    others = {"triton": load.time_ours("triton")}
    return {"ours_us": ours, "peer_us": peers.fa3_mla(load), "peer": "FA3", "all_us": others}


CASES = {name: functools.partial(attention_case, name) for name in BATCHES}
CASES |= {"auto-worst": auto_worst, "mla-64x4k": mla}
