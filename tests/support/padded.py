"""An engine that pads its batches as vLLM does, and captures its own graphs."""

import numpy as np
import torch

import attnreg
from attnreg import GroupRuntime, KVCache, PaddedBatch
from attnreg._graphs.drivers import driver_for
from tests.support.toy import TOLERANCE, dense_attention, plan_for

REQUESTS, PAGES = 4, 41
RAGGED = "ragged"


class PaddedEngine:
    """Page 0 is never given out. Keys and values lie side by side, and end with a live page."""

    def __init__(self, spec, registry=None, shared_decodes=False, **options):
        self.spec, self.registry = spec, registry or attnreg.Registry.discover()
        self.plan = plan = plan_for([spec], self.registry, **{"mode": "FULL", **options})
        memory = {"num_pages": PAGES, "scratch_page": 0, "shared_decodes": shared_decodes}
        self.group = GroupRuntime(plan, **memory, registry=self.registry)
        self.device, self.dtype = plan.config.device.torch_type, getattr(torch, plan.config.dtype)
        ints, floats = ({"dtype": t, "device": self.device} for t in (torch.int32, self.dtype))
        self.kv = torch.zeros(PAGES, plan.page_size, spec.cache_heads, 2 * spec.key_dim, **floats)
        self.table, self.seq_lens = torch.zeros(REQUESTS, 10, **ints), torch.zeros(REQUESTS, **ints)
        self.slots = torch.full((16,), -1, device=self.device)
        self.qkv = torch.zeros(16, spec.num_heads + 2 * spec.cache_heads, spec.key_dim, **floats)
        self.out = torch.empty(16, spec.num_heads, spec.value_dim, **floats)
        self.driver, self.graphs = driver_for(self.plan.config.device, self.registry), {}
        self.histories, self.free = {}, list(range(1, PAGES))

    def capture(self, tokens, decode):
        query_lens = [self.plan.config.query_len] * tokens if decode else [tokens]
        starts = [start for start in [0, *np.cumsum(query_lens)] if start <= tokens]
        self.seq_lens[: len(starts) - 1] = query_lens[0]
        with self.driver.capturing():
            self.group.load(self._batch(starts, np.diff(starts), tokens, decode), captured=True)
            self.forward(tokens)
            self.driver.begin()
            self.forward(tokens)
            self.graphs[tokens, decode] = self.driver.end()

    def forward(self, tokens):
        self.group.derive()
        self.group.attention(
            *self._split(self.qkv[:tokens]), KVCache(*self.kv.chunk(2, -1)), out=self.out[:tokens]
        )

    def schedule(self, work, tokens, decode=False):
        page, starts = self.plan.page_size, [0, *np.cumsum(list(work.values()), dtype=int)]
        self.table.zero_(), self.seq_lens.zero_(), self.slots.fill_(-1), self.qkv.fill_(torch.nan)
        for row, (name, count) in enumerate(work.items()):
            old, pages = self.histories.get(name, (self.qkv[:0], []))
            history = torch.cat([old, new := torch.randn_like(self.qkv[:count])])
            pages += [self.free.pop() for _ in range(-(-len(history) // page) - len(pages))]
            self.histories[name] = history, pages
            own = slice(starts[row], starts[row + 1])
            slots = [pages[at // page] * page + at % page for at in range(len(old), len(history))]
            self.qkv[own], self.slots[own] = new, torch.tensor(slots)
            self.table[row, : len(pages)], self.seq_lens[row] = torch.tensor(pages), len(history)
            if self.spec.window:
                self.table[row, : max(0, len(old) + 1 - self.spec.window) // page] = 0
        starts += starts[-1:] * (REQUESTS - len(work))
        return self._batch(starts, self.seq_lens.tolist(), tokens, decode)

    def step(self, work, tokens, decode=False):
        graph = self.graphs.get((tokens, decode))
        self.group.load(batch := self.schedule(work, tokens, decode), captured=graph is not None)
        self.out.fill_(torch.nan)
        graph.replay() if graph else self.forward(tokens)
        assert self.out[:tokens].isfinite().all()
        tolerance = TOLERANCE[self.plan.config.dtype]
        for (name, count), start in zip(work.items(), batch.query_starts, strict=False):
            query, key, value = self._split(self.histories[name][0].double())
            expected = dense_attention(self.spec, query[-count:], key, value)
            actual = self.out[start : start + count].double()
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    def serve(self):
        """Eager steps and replays of each kind of graph that the plan has."""
        query = self.plan.config.query_len
        self.capture(4 * query, decode=True)
        if self.plan.mode == "FULL":
            self.capture(8, decode=False)
        self.step({"a": 11, "b": 2}, 16)
        self.step({"b": 1, "c": 3, "a": 2, "d": 1}, 8)
        for names in ("abc", "dcba", ""):
            self.step(dict.fromkeys(names, query), 4 * query, decode=True)
        self.step({"a": query}, query, decode=True)
        self.group.close()

    def serve_ragged(self):
        self.capture(12, RAGGED)
        self.step({"a": 5, "b": 2, "c": 1}, 8)
        for work in ({"a": 3, "b": 1, "c": 2}, {"c": 1}, {}):
            self.step(work, 12, RAGGED)
        self.step({"b": 2, "a": 1}, 3, RAGGED)
        self.group.close()

    def _batch(self, starts, host_seq_lens, tokens, decode):
        needs_host = any(
            attnreg.Need.HOST_LENGTHS in offer.support.needs
            for offer in self.plan.groups[0].served_by.offers
        )
        return PaddedBatch(
            query_starts=starts,
            seq_lens=self.seq_lens,
            page_table=self.table,
            slot_mapping=self.slots[:tokens],
            decode=decode is True,
            ragged_decode=decode == RAGGED,
            host_seq_lens=host_seq_lens if needs_host else None,
        )

    def _split(self, qkv):
        return qkv.split([self.spec.num_heads, self.spec.cache_heads, self.spec.cache_heads], 1)
