"""One attention layer's batch, repeated over enough copies of the cache to defeat the L2."""

import dataclasses
import warnings

import numpy as np
import torch

import attnreg
from tests.benchmarks.timing import check_close, device_us
from tests.support.toy import dense_attention

GQA = attnreg.AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
MAX_SEQ_LEN = 65_536
LEAST_LAYERS = 32  # as in Llama-3.1-8B: a step's metadata is shared by that many layers
BYTES_TO_CYCLE = 512 * 2**20


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Workload:
    """`requests` are pairs of new tokens and total length. Pages are shuffled."""

    def __init__(self, requests, spec=GQA, page_size=16, drafts=0):
        torch.manual_seed(0)
        self.spec, self.page_size, self.drafts = spec, page_size, drafts
        self.query_lens, self.seq_lens = np.array(requests, np.int32).T.copy()
        self.tokens = int(self.query_lens.sum())
        self.page_counts = -(-self.seq_lens // page_size)
        self.num_pages = int(self.page_counts.sum())
        self.pages = np.random.default_rng(0).permutation(self.num_pages).astype(np.int32)
        self.table = np.zeros((len(requests), MAX_SEQ_LEN // page_size), np.int32)
        self.table[np.arange(self.table.shape[1]) < self.page_counts[:, None]] = self.pages
        size = self.num_pages * page_size * spec.bytes_per_token("bfloat16")
        self.copies = min(128, max(LEAST_LAYERS, BYTES_TO_CYCLE // size))

        plan = self.plan("triton")
        self.cache = attnreg.Cache.allocate(plan, self.num_pages)
        for kv in self.cache.kv.values():
            kv.keys[: self.num_pages].normal_()
            kv.values[: self.num_pages].normal_()
        rows = plan.config.step_tokens
        self.query = random(rows, spec.num_heads, spec.key_dim)
        self.key = random(rows, spec.cache_heads, spec.key_dim)
        self.value = self.key[..., : spec.value_dim] if spec.latent else random(*self.key.shape)
        self._expected = None

    def plan(self, backend):
        """The plan for the configuration's limits, less the graphs that this batch never uses."""
        config = attnreg.Config(
            backend=backend,
            mode="FULL",
            max_seqs=256,
            max_tokens=4096,
            max_seq_len=MAX_SEQ_LEN,
            page_size=self.page_size,
            speculative_tokens=self.drafts,
        )
        with warnings.catch_warnings(action="ignore", category=attnreg.AttnregWarning):
            plan = attnreg.resolve([self.spec] * self.copies, config)
        decode, mixed = (
            tuple(size for size in sizes if size >= self.tokens)[:1]
            for sizes in (plan.decode_sizes, plan.mixed_sizes)
        )
        if (self.query_lens == config.query_len).all():
            return dataclasses.replace(plan, decode_sizes=decode, mixed_sizes=())
        return dataclasses.replace(plan, decode_sizes=(), mixed_sizes=mixed)

    def forward(self, positions):
        query, key, value = (t[: len(positions)] for t in (self.query, self.key, self.value))
        for layer in range(self.copies):
            out = attnreg.attention(query, key, value, layer=layer)
        return out

    def time_ours(self, backend):
        """Microseconds a layer for a whole step: the metadata and the KV write are included."""
        with attnreg.Runner(self.plan(backend), self.forward, self.cache) as runner:
            batch = attnreg.Batch(self.query_lens, self.seq_lens - self.query_lens, self.table)
            step = runner.prepare(batch)
            assert step.mode == "FULL"
            self.check(backend or "the default backend", runner.run(step))
            return device_us(lambda: runner.run(step)) / self.copies

    def check(self, name, out):
        """Compare the last copy's output with float32 attention over that copy."""
        if self._expected is None:
            self._expected = torch.cat(list(self._attend_by_request()))
        check_close(name, out, self._expected, tolerance=1e-2)

    def _attend_by_request(self):
        kv, start = self.cache.kv[self.copies - 1], 0
        for row, new, total in zip(self.table, self.query_lens, self.seq_lens, strict=True):
            pages = torch.from_numpy(row[: -(-total // self.page_size)]).cuda()
            rows = slice(start, start := start + new)
            key, value = (
                torch.cat([cached[pages].flatten(0, 1)[: total - new], fresh[rows]]).float()
                for cached, fresh in ((kv.keys, self.key), (kv.values, self.value))
            )
            yield dense_attention(self.spec, self.query[rows].float(), key, value)
