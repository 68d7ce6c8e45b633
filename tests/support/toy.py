"""A tiny model of any layers, an oracle for it that keeps no cache, and an engine to drive it."""

import math
import random
import warnings

import numpy as np
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Config, StateSpec, StateTensor, TokenInput

WIDTH = 16
FULL = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=16)
SLIDING = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=16, window=5)
STATE = StateSpec((StateTensor((WIDTH,)),))
TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


def dense_attention(spec, query, key, value, sinks=None):
    """One whole request in float64, written apart from every backend."""
    key, value = (t.repeat_interleave(spec.num_heads // spec.cache_heads, 1) for t in (key, value))
    scores = query.transpose(0, 1) @ key.permute(1, 2, 0) * spec.softmax_scale
    row = torch.arange(len(key) - len(query), len(key), device=key.device)[:, None]
    column = torch.arange(len(key), device=key.device)
    if spec.soft_cap:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    if spec.temperature_len:
        factor = row.double().log() / math.log(spec.temperature_len)
        scores = scores * torch.where(row > spec.temperature_len, factor, 1)
    hidden = column > row
    if spec.chunked:
        hidden |= column // spec.window != row // spec.window
    elif spec.window:
        hidden |= row - column >= spec.window
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(query), 1)], -1)
    return (scores.softmax(-1)[..., : len(key)] @ value.transpose(0, 1)).transpose(0, 1)


def running_mean(rows, state):
    (mean,) = state
    outputs = [mean.mul_(0.5).add_(rows[:, t], alpha=0.5).clone() for t in range(rows.shape[1])]
    return torch.stack(outputs, 1)


class Toy:
    def __init__(self, layers, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def weight(rows, columns):
            values = torch.randn(rows, columns, generator=generator) / math.sqrt(rows)
            return values.to(device, dtype)

        self.specs = [each if isinstance(each, tuple) else (each,) for each in layers]
        self.mixers = {i: running_mean for i, specs in enumerate(self.specs) if STATE in specs}
        self.mlp = [weight(WIDTH, WIDTH) for _ in layers]
        self.projections = {
            i: (
                weight(WIDTH, (spec.num_heads + 2 * spec.cache_heads) * spec.key_dim),
                weight(spec.num_heads * spec.value_dim, WIDTH),
                weight(1, spec.num_heads)[0] if spec.sinks else None,
            )
            for i, specs in enumerate(self.specs)
            for spec in specs
            if isinstance(spec, AttentionSpec)
        }
        self.calls = 0

    def __call__(self, positions, x, variant=None):
        if not torch.compiler.is_compiling():
            self.calls += 1
        return self._run(
            positions,
            x * 2 if variant else x,
            lambda i, spec, *qkv, sinks: attnreg.attention(*qkv, layer=i, sinks=sinks),
            lambda i, x: attnreg.recurrent(x, layer=i),
        )

    def oracle(self, x):
        return self._run(
            torch.arange(len(x), device=x.device),
            x.double(),
            lambda i, spec, *qkv, sinks: dense_attention(spec, *qkv, sinks),
            lambda i, x: running_mean(x[None], [x.new_zeros(1, WIDTH)])[0],
        )

    def _run(self, positions, x, attend, mix):
        x = x + positions[:, None].float().sin().to(x.dtype)
        for i, specs in enumerate(self.specs):
            for spec in specs:
                if isinstance(spec, StateSpec):
                    x = x + mix(i, x)
                elif spec:
                    qkv, out, sinks = (
                        w if w is None else w.to(x.dtype) for w in self.projections[i]
                    )
                    heads = (x @ qkv).unflatten(1, (-1, spec.key_dim))
                    q, k, v = heads.split([spec.num_heads, spec.cache_heads, spec.cache_heads], 1)
                    v = (k if spec.latent else v)[..., : spec.value_dim]
                    x = x + attend(i, spec, q, k, v, sinks=sinks).flatten(1) @ out
            x = (x @ self.mlp[i].to(x.dtype)).tanh()
        return x


def plan_for(layers, registry=None, **options):
    defaults = {"device": "cpu", "dtype": "float32", "max_seqs": 4, "max_tokens": 16}
    config = Config(**{**defaults, "max_seq_len": 64, "page_size": 4, **options})
    with warnings.catch_warnings(action="ignore", category=attnreg.AttnregWarning):
        return attnreg.resolve(layers, config, registry=registry)


class Engine:
    """Keeps requests by name on shuffled pages, and checks each step against the oracle."""

    def __init__(self, layers=(FULL, FULL), *, registry=None, runner=None, wrap=None, **options):
        self.plan = plan = plan_for(list(layers), registry, **options)
        config = plan.config
        driver = (runner or {}).get("driver")
        self.dtype = getattr(torch, config.dtype)
        self.device = driver.device if driver else config.device.torch_type
        self.model = Toy(layers, self.dtype, self.device)
        self.num_pages = config.max_seqs * -(-config.max_seq_len // plan.page_size)
        cache = attnreg.Cache.allocate(plan, self.num_pages, device=self.device)
        runner = {
            "cache": cache,
            "inputs": {"x": TokenInput(self.dtype, (WIDTH,))},
            **(runner or {}),
        }
        self.cache = runner["cache"]
        self.runner = attnreg.Runner(
            plan,
            wrap(self.model) if wrap else self.model,
            mixers=self.model.mixers,
            registry=registry,
            **runner,
        )
        self.free_pages = random.Random(0).sample(range(self.num_pages), self.num_pages)
        self.free_slots = list(range(config.max_seqs))
        width = self.num_pages // config.max_seqs
        self.table = torch.full((config.max_seqs, width), -1, dtype=torch.int32, device=self.device)
        self.history, self.pages, self.slots = {}, {}, {}
        self.generator = torch.Generator().manual_seed(1)

    def finish(self, name):
        del self.history[name]
        self.free_pages += self.pages.pop(name)
        self.free_slots.append(self.slots.pop(name))

    def fork(self, name, other, tokens):
        """Start `other` on the pages that hold the first `tokens` of `name`."""
        self.history[other] = self.history[name][:tokens]
        self.pages[other] = self.pages[name][: tokens // self.plan.page_size]
        self.slots[other] = self.free_slots.pop()

    def schedule(self, work, table="lists", **batch):
        """The batch, its input, and what each request's history is after it."""
        rows, computed = [], []
        for name, count in work.items():
            if name not in self.history:
                self.history[name] = torch.empty(0, WIDTH, dtype=self.dtype)
                self.pages[name], self.slots[name] = [], self.free_slots.pop()
            rows.append(torch.randn(count, WIDTH, generator=self.generator).to(self.dtype))
            computed.append(len(self.history[name]))
            scale = 2 if batch.get("variant") else 1
            self.history[name] = torch.cat([self.history[name], rows[-1] * scale])
            while len(self.pages[name]) * self.plan.page_size < len(self.history[name]):
                self.pages[name].append(self.free_pages.pop())
        pages = [list(self.pages[name]) for name in work]
        if table == "rows":
            pages, batch["rows"] = self._resident_table(work), [self.slots[name] for name in work]
        elif table != "lists":
            width = max(map(len, pages), default=0)
            pages = np.array([row + [-1] * (width - len(row)) for row in pages], np.int32)
            pages = torch.from_numpy(pages).to(self.device) if table == "tensor" else pages
        slots = [self.slots[name] for name in work]
        x = torch.cat([torch.empty(0, WIDTH, dtype=self.dtype), *rows])
        x = x.to(self.device, non_blocking=True)
        histories = [(self.history[name], count) for name, count in work.items()]
        return Batch(list(work.values()), computed, pages, slots, **batch), x, histories

    def _resident_table(self, work):
        """One table on the device with a row for each slot, updated in stream order."""
        for name in work:
            row = torch.tensor(self.pages[name], dtype=torch.int32)
            self.table[self.slots[name], : len(row)].copy_(row, non_blocking=True)
        return self.table

    def expect(self, out, histories):
        expected = [self.model.oracle(x.to(self.device))[-count:] for x, count in histories]
        expected = torch.cat([out[:0].double(), *expected])
        tolerance = TOLERANCE[self.plan.config.dtype]
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)

    def step(self, work, **batch):
        """Run `{name: new tokens}`, check the output, and return the prepared step."""
        batch, x, histories = self.schedule(work, **batch)
        step = self.runner.prepare(batch)
        self.expect(self.runner.run(step, x=x), histories)
        return step

    def snapshot(self):
        """Copies of the engine's own pages and slots, without the scratch ones."""
        pages = [t[: self.num_pages] for kv in self.cache.kv.values() for t in (kv.keys, kv.values)]
        slots = [t[: -self.plan.scratch_slots] for ts in self.cache.state.values() for t in ts]
        return [tensor.clone() for tensor in pages + slots]

    def holdings(self, name):
        """Copies of one request's pages and state, in every layer."""
        pages, slot = self.pages[name], self.slots[name]
        held = [t[pages] for kv in self.cache.kv.values() for t in (kv.keys, kv.values)]
        return held + [t[slot].clone() for ts in self.cache.state.values() for t in ts]
