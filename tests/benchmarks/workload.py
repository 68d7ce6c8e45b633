"""One attention layer's batch, repeated over enough copies of the cache to defeat the L2."""

import functools
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

import attnreg
from attnreg.bench._attention import AttentionWorkload
from attnreg.bench._timing import device_us
from tests.benchmarks import timing

MAX_SEQ_LEN = 65_536
LAYERS = 32  # as in Llama-3.1-8B: a step's metadata is shared by that many layers
BYTES_TO_CYCLE = 512 * 2**20
BYTES_A_US, OPERATIONS_A_US = 2.9e6, 6e8  # about the best that an H100 does
# A step has fewer layers where they would take longer than this, which also keeps it within 17 GB.
MOST_STEP_US = 6000


def copies_for(shape):
    layer_us = shape.cache_bytes / BYTES_A_US + shape.operations / OPERATIONS_A_US
    wanted = min(128, max(LAYERS, BYTES_TO_CYCLE // shape.cache_bytes))
    return max(2, min(wanted, int(MOST_STEP_US / layer_us)))


class Workload(AttentionWorkload):
    """`attnreg bench`'s workload, under limits that a server would have and not the batch's own."""

    def __init__(self, shape, copies=None):
        self.shape, self.copies = shape, copies or copies_for(shape)
        super().__init__(self.plan(), shape.requests, shape.prefixes)
        self.last_cache = self.cache.kv[self.copies - 1]

    def plan(self, backend=None, **options):
        shape = self.shape
        new, lengths = zip(*shape.requests, strict=True)
        config = attnreg.Config(
            backend=backend,
            max_seqs=_at_least(256, len(new)),
            max_tokens=_at_least(4096, sum(new)),
            max_seq_len=_at_least(MAX_SEQ_LEN, max(lengths)),
            page_size=shape.page_size,
            kv_dtype=shape.kv_dtype,
            speculative_tokens=shape.drafts,
            **options,
        )
        with warnings.catch_warnings(action="ignore", category=attnreg.AttnregWarning):
            return attnreg.resolve([shape.spec] * self.copies, config)

    def time_ours(self, backend=None, **options):
        """Microseconds a layer for a whole step: the metadata and the KV write are included."""
        plan = self.plan(backend, **options)
        own_sizes = plan.decode_sizes if self.shape == self.shape.for_peers else plan.ragged_sizes
        if not (plan.mode == "FULL" or (self.shape.is_decode and own_sizes)):
            return self._time_eager(replace(plan, decode_sizes=(), ragged_sizes=(), mixed_sizes=()))
        with self.running(plan) as runner:
            step = runner.prepare(self.batch)
            self.check(runner.run(step))
            return self.device_us(lambda: runner.run(step)) / self.copies

    def _time_eager(self, plan):
        """The kernels that a step launches outside graphs, recorded as the peers' are."""
        with (
            closing(attnreg.Runtime(plan, self.cache)) as runtime,
            closing(attnreg.Runtime(plan, self.cache)) as other,
        ):
            runtime.load(step := runtime.prepare(self.batch))

            def forward():
                with runtime.forward(step):
                    return self._forward(runtime.positions(step))

            replay, out = timing.captured(forward)
            replay()
            self.check(out)
            # The same work on another runtime: loading again could move what has been recorded.
            load = functools.partial(other.load, other.prepare(self.batch))
            return self.device_us(lambda: (load(), replay())) / self.copies

    def time_peer(self, run_layer, check=None, layers=None):
        """Microseconds a layer for `run_layer(kv)`, whose result on the last copy is checked."""
        caches = list(self.cache.kv.values())[-(layers or self.copies) :]

        def forward():
            for kv in caches[:-1]:
                run_layer(kv)
            return run_layer(caches[-1])

        run_layer(caches[-1])
        replay, out = timing.captured(forward, warm_up=0)
        out.fill_(torch.nan)
        replay()
        (check or self.check)(out)
        return self.device_us(replay) / len(caches)

    def device_us(self, work):
        return device_us(work, self.device, most_seconds=0.2)

    @functools.cached_property
    def new_tokens(self):
        """Each new token's request, position and slot, on the device."""
        requests = np.repeat(np.arange(len(self.requests)), self.query_lens)
        positions = np.concatenate([np.arange(end - new, end) for new, end in self.requests])
        page, offset = np.divmod(positions, self.page_size)
        slots = self.table[requests, page] * self.page_size + offset
        return [self.on_device(each) for each in (requests, positions, slots)]

    def on_device(self, integers):
        return torch.tensor(np.asarray(integers), dtype=torch.int32, device=self.device)

    def stored_rows(self):
        """For the keys and the values: the last copy's rows by slot, and the new ones, as bytes."""
        kv = self.last_cache
        pairs = [(kv.keys, self.key), (kv.values, self.value)][: 1 if self.spec.latent else 2]
        return [
            (
                old.flatten(0, 1).view(torch.uint8),
                new[: self.tokens].to(old.dtype).view(torch.uint8),
            )
            for old, new in pairs
        ]

    def store(self):
        """Put the new tokens in the last copy, for peers that only read."""
        for old, new in self.stored_rows():
            old[self.new_tokens[2]] = new


def _at_least(least, needed):
    return max(least, 1 << (needed - 1).bit_length())
