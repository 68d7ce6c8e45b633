"""Decodes whose context is divided between ranks, joined by their log-sum-exp.

Token `t` lives on rank `t % RANKS`. Each rank attends to its share with the same query, and the
ranks then gather and merge their results. It starts its own gloo ranks, on the CPU.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import attnreg

RANKS, PROMPT, LENGTH = 2, 21, 28
HEADS, KV_HEADS, DIM = 4, 2, 32
PAGES = [[1, 0]]


def attend(positions, query, kv):
    return attnreg.attention(query, kv[:, 0], kv[:, 1], layer=0, return_lse=True)


def from_all_ranks(tensor):
    parts = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def serve(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)  # as if every rank had run the same projections
    queries, kvs = torch.randn(LENGTH, HEADS, DIM), torch.randn(LENGTH, 2, KV_HEADS, DIM)

    spec = attnreg.AttentionSpec(num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM)
    config = attnreg.Config(
        device="cpu", dtype="float32", lse=True, max_seqs=1, max_tokens=16, max_seq_len=32
    )
    plan = attnreg.resolve([spec], config)
    inputs = {
        "query": attnreg.TokenInput(torch.float32, queries.shape[1:]),
        "kv": attnreg.TokenInput(torch.float32, kvs.shape[1:]),
    }
    with attnreg.Runner(plan, attend, attnreg.Cache.allocate(plan, 2), inputs=inputs) as runner:
        own = slice(rank, PROMPT, RANKS)
        runner.run(attnreg.Batch([len(kvs[own])], [0], PAGES), query=queries[own], kv=kvs[own])

        for position in range(PROMPT, LENGTH):
            # A rank that does not get the new token hands over its last one again, which changes
            # nothing in its cache. So all ranks replay the same decode graph.
            held = kvs[rank : position + 1 : RANKS]
            batch = attnreg.Batch([1], [len(held) - 1], PAGES)
            out, lse = runner.run(batch, query=queries[position, None], kv=held[-1:])
            out, _ = attnreg.merge_attention(from_all_ranks(out), from_all_ranks(lse))

            keys, values = kvs[: position + 1].permute(1, 2, 0, 3)
            expected = torch.nn.functional.scaled_dot_product_attention(
                queries[position, :, None], keys, values, enable_gqa=True
            )
            torch.testing.assert_close(out[0], expected[:, 0])
        print(f"rank {rank}: {runner.stats.steps['FULL']} decodes match the whole context's")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(serve, (Path(folder, "store").as_uri(),), nprocs=RANKS)
