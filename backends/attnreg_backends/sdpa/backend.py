"""The `sdpa` backend's hooks: gathering keys, running the calls and merging their results."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnreg import (
    AttentionBackend,
    AttentionCall,
    AttentionExtras,
    BackendContext,
    KVCache,
    Step,
    warn_if_untested,
)
from attnreg_backends.sdpa import kernels
from attnreg_backends.sdpa.kernels import Packing, Result
from attnreg_backends.sdpa.schedule import Call, Task, schedule
from attnreg_backends.sdpa.sizes import sizes

# The kernels load 16 bytes at a time, and check no address.
_ALIGNMENT = 16


class BoundCall(NamedTuple):
    """A call with its views of the workspace, which every layer uses.

    Attributes:
        pages: The ids of those to gather.
        gathered: Where the keys' and the values' pages go.
        seen: The keys and the values that the kernel is given.
        padding: The part of `seen` that is no request's, if any is.
        window: The layer's, if it hides any of these keys.
    """

    call: Call
    pages: Tensor
    gathered: Sequence[Tensor]
    seen: Sequence[Tensor]
    padding: Tensor | None
    window: int | None
    packing: Packing | None


class BoundTask(NamedTuple):
    """A task with its rows of the query, which are a slice if they are in one run."""

    rows: slice | Tensor
    tokens: int
    padded: int
    calls: Sequence[BoundCall]


class Work(NamedTuple):
    """One step's.

    Attributes:
        pages: All calls' page ids, end to end. `derive` fills them in.
        runs: For each run of those: its request, its length, and its first column less its start.
    """

    tasks: Sequence[BoundTask]
    pages: Tensor
    runs: Tensor


class SdpaBackend(AttentionBackend[Work]):
    """Plans each step on the host, so it runs outside graphs."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        warn_if_untested("torch", torch.__version__, "the sdpa backend")
        spec, workspace = self.spec, context.workspace
        self._sizes = sizes(context.config, spec)
        shape = (self._sizes.rows, spec.num_kv_heads, spec.head_dim)
        dtype, elements = getattr(torch, context.config.dtype), torch.Size(shape).numel()
        floats = 2 * elements * dtype.itemsize
        self._kv = workspace[:floats].view(dtype).view(2, *shape)
        self._fp8_bytes = workspace[floats:][:elements]
        self._thread = threading.local()

    def eager(self, step: Step) -> Work:
        # torch keeps cuDNN's plans for each thread.
        if not hasattr(self._thread, "is_warm"):
            self._warm_up()
            self._thread.is_warm = True
        size, host = self.context.page_size, step.host
        lengths = host.query_starts.tolist(), host.seq_lens[: step.num_requests].tolist()
        tasks = schedule(*lengths, self.spec, self._sizes, size)
        calls = [call for task in tasks for call in task.calls]
        runs, total = [], 0
        for keys in itertools.chain.from_iterable(call.keys for call in calls):
            runs.append((keys.request, keys.pages(size), keys.first // size - total))
            total += runs[-1][1]
        pages = self._kv.new_empty(total, dtype=torch.int32)
        counts = [sum(keys.pages(size) for keys in call.keys) for call in calls]
        own = iter(pages.split(counts))
        bound = [
            BoundTask(
                self._rows(task),
                sum(len(part.rows) for part in task.parts),
                task.padded,
                [self._bind(task, call, next(own)) for call in task.calls],
            )
            for task in tasks
        ]
        return Work(bound, pages, self._upload(runs))

    def derive(self, metadata: Work, step: Step) -> None:
        if total := len(metadata.pages):
            requests, counts, shifts = metadata.runs.T
            run = torch.repeat_interleave(counts, output_size=total)
            columns = torch.arange(total, device=run.device) + shifts[run]
            metadata.pages.copy_(step.page_table[requests[run], columns])

    def write(self, metadata: Work, step: Step, call: AttentionCall) -> None:
        if call.key.is_cuda:
            from attnreg_backends.triton.write import write_kv

            write_kv(step, call, self.spec)
        else:
            super().write(metadata, step, call)

    def forward_extended(
        self, metadata: Work, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        if extras.writes:
            self.write(metadata, step, call)
        self.attend(metadata, step, call, extras.lse)

    def attend(
        self, metadata: Work, step: Step, call: AttentionCall, lse: Tensor | None = None
    ) -> None:
        for task in metadata.tasks:
            query = _query_of(task, call.query)
            results = (self._run(each, query, task.tokens, call.cache) for each in task.calls)
            total = functools.reduce(kernels.merge, results)
            if call.sinks is not None:
                total = kernels.with_sinks(total, call.sinks)
            call.out[task.rows] = total.out
            if lse is not None:
                lse[task.rows] = total.lse.T

    def _run(self, bound: BoundCall, query: Tensor, count: int, cache: KVCache) -> Result:
        self._gather(bound, cache)
        (keys, values), scale, causal = bound.seen, self.spec.softmax_scale, bound.call.causal
        if bound.call.cudnn:
            out, lse = kernels.cudnn(query, keys, values, scale, causal)
            return Result(out[:count], lse[:, :count])
        return kernels.flash(
            query[:count], keys, values, scale, causal, bound.window, bound.packing
        )

    def _gather(self, bound: BoundCall, cache: KVCache) -> None:
        sources = (cache.keys, cache.key_scale), (cache.values, cache.value_scale)
        for (stored, scale), target in zip(sources, bound.gathered, strict=True):
            if stored.dtype == target.dtype:
                torch.index_select(stored, 0, bound.pages, out=target)
                continue
            raw = self._fp8_bytes[: target.numel()].view(target.shape)
            torch.index_select(stored.view(torch.uint8), 0, bound.pages, out=raw)
            target.copy_(raw.view(stored.dtype))
            if isinstance(scale, Tensor):
                target.mul_(scale[:, None])
            elif scale != 1:
                target.mul_(scale)
        if bound.padding is not None:
            bound.padding.zero_()  # masked values are multiplied by zero, so they must be finite

    def _bind(self, task: Task, call: Call, pages: Tensor) -> BoundCall:
        size, window = self.context.page_size, self.spec.window
        gathered = self._kv[:, : len(pages) * size].unflatten(1, (-1, size)).unbind()
        ends = [*itertools.accumulate(keys.pages(size) * size for keys in call.keys)]
        starts = [at + keys.first % size for at, keys in zip([0, *ends], call.keys, strict=False)]
        counts = [keys.length for keys in call.keys]
        window = window if window and max(counts) > window else None
        if len(counts) > 1:
            queries = [len(part.rows) for part in task.parts]
            lists = [[0, *itertools.accumulate(queries)], [*starts, ends[-1]], [*counts, 0]]
            query_starts, key_starts, key_counts = self._upload(lists)
            packing = Packing(query_starts, key_starts, key_counts[:-1], max(queries), max(counts))
            seen = self._kv[:, : ends[-1]]
            return BoundCall(call, pages, gathered, seen.unbind(), None, window, packing)
        length = task.padded if call.cudnn and call.causal else counts[0]
        seen = self._kv[:, starts[0] : starts[0] + length]
        padding = seen[:, counts[0] :] if length > counts[0] else None
        return BoundCall(call, pages, gathered, seen.unbind(), padding, window, None)

    def _rows(self, task: Task) -> slice | Tensor:
        runs = [part.rows for part in task.parts]
        if all(one.stop == other.start for one, other in itertools.pairwise(runs)):
            return slice(runs[0].start, runs[-1].stop)
        return self._upload([*itertools.chain.from_iterable(runs)])

    def _upload(self, integers: Sequence[object]) -> Tensor:
        # torch does not reuse pinned memory until the copy from it has run.
        host = torch.tensor(integers, dtype=torch.int32, device="cpu", pin_memory=self._kv.is_cuda)
        return host.to(self._kv.device, non_blocking=True)

    def _warm_up(self) -> None:
        """Have cuDNN plan every shape that it will be given."""
        spec, (keys, values), (_, _, queries, blocks) = self.spec, self._kv, self._sizes
        query = keys.new_zeros(max(queries, default=1), spec.num_heads, spec.head_dim)
        kernels.flash(query[:1], keys[:1], values[:1], 1.0, True)
        if queries and not kernels.cudnn_takes(query, keys[: len(query)]):
            self._sizes = self._sizes._replace(queries=(), key_blocks=())
        for count in self._sizes.queries:
            kernels.cudnn(query[:count], keys[:count], values[:count], 1.0, True)
            for block in blocks:
                kernels.cudnn(query[:count], keys[:block], values[:block], 1.0, False)


def _query_of(task: BoundTask, query: Tensor) -> Tensor:
    """A task's rows, contiguous and padded. Whatever the padding holds reaches no other row."""
    rows, size = task.rows, max(task.tokens, task.padded)
    if not isinstance(rows, slice):
        return query.index_select(0, rows)
    own = query[rows.start : rows.start + size]
    if len(own) == size and own.is_contiguous() and not own.data_ptr() % _ALIGNMENT:
        return own
    copy = query.new_empty(size, *query.shape[1:])
    copy[: task.tokens] = query[rows]
    return copy
