"""A sound kernel in the manner of flash decoding, and kernels that each differ in one fault."""

import itertools
import math
import random
from dataclasses import replace

import torch

from attnreg import AttentionBackend, opaque


class Kernel:
    """Splits a long context into parts, and merges them by their log-sums."""

    part = 1024

    def __init__(self, spec):
        self.spec = spec

    def run(self, starts, lengths, table, query, cache, sinks, out):
        out.zero_()
        starts, lengths = starts.tolist(), lengths.tolist()
        for request in self.requests(lengths):
            rows, length = slice(*starts[request : request + 2]), lengths[request]
            at = torch.arange(length - len(query[rows]), length)[:, None]
            columns = torch.arange(int(self.oldest(at[0])), length)
            pages = self.pages(table, lengths, request, columns // cache[0].shape[1])
            keys, values = (self.load(t, pages, columns) * s for t, s in self.scaled(cache))
            parts = [
                self.attend(query[rows], keys[part], values[part], at, columns[part])
                for part in self.parts(len(columns))
            ]
            out[rows] = self.merge(*map(torch.stack, zip(*parts, strict=True)), sinks)

    def requests(self, lengths):
        return [request for request, length in enumerate(lengths) if length]

    def oldest(self, at):
        return (at + 1 - self.spec.window).clamp(min=0) if self.spec.window else at * 0

    def pages(self, table, lengths, request, columns):
        return table[request, columns].long()

    def scaled(self, cache):
        return zip(cache[:2], cache[2:], strict=True)

    def load(self, stored, pages, columns):
        return stored[pages, columns % stored.shape[1]].float()

    def parts(self, length):
        return [slice(start, start + self.part) for start in range(0, length, self.part)]

    def scores(self, query, keys):
        grouped = query.float().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * self.spec.softmax_scale
        return self.capped(scores) if self.spec.soft_cap else scores

    def capped(self, scores):
        return (scores / self.spec.soft_cap).tanh() * self.spec.soft_cap

    def masked(self, scores, hidden):
        return scores.masked_fill(hidden, -math.inf)

    def top(self, scores):
        return scores.amax(-1, keepdim=True).nan_to_num(neginf=0)

    def weighted(self, weights, values):
        return torch.einsum("hgqk,khd->hgqd", weights, values)

    def attend(self, query, keys, values, at, columns):
        scores = self.masked(self.scores(query, keys), (columns > at) | (columns < self.oldest(at)))
        weights = (scores - (top := self.top(scores))).exp()
        total = weights.sum(-1, keepdim=True)
        out = (self.weighted(weights, values) / total).where(total != 0, 0)
        return (each.flatten(0, 1).transpose(0, 1) for each in (out, top + total.log()))

    def merge(self, outs, logs, sinks):
        total = logs.logsumexp(0)
        total = total if sinks is None else total.logaddexp(sinks[:, None])
        return (outs * (logs - total).exp()).sum(0)


class KernelBackend(AttentionBackend):
    def __init__(self, context, kernel):
        super().__init__(context)
        self.kernel = kernel

    def attend(self, metadata, step, call):
        lengths, cache = (step.device.query_starts, step.device.seq_lens), call.cache
        cache = (cache.keys, cache.values, cache.key_scale, cache.value_scale)
        opaque(self.kernel.run, *lengths, step.page_table, call.query, cache, call.sinks, call.out)


class NoMaximum(Kernel):
    def top(self, scores):
        return torch.zeros_like(scores[..., :1])


class MaximumStartsAtZero(Kernel):
    def top(self, scores):
        return super().top(scores).clamp(min=0)


class MergesWithoutMaximum(Kernel):
    def merge(self, outs, logs, sinks):
        if len(outs) == 1 or sinks is not None:
            return super().merge(outs, logs, sinks)
        return (outs * logs.exp()).sum(0) / logs.exp().sum(0)


class FiniteMask(Kernel):
    def masked(self, scores, hidden):
        return scores.masked_fill(hidden, -65504.0)


class AddedMask(Kernel):
    def masked(self, scores, hidden):
        return scores - 1e4 * hidden


class SumsInHalf(Kernel):
    def scores(self, query, keys):
        self.dtype = query.dtype
        return super().scores(query, keys)

    def weighted(self, weights, values):
        return super().weighted(weights, values).to(self.dtype).float()


class TanhByExp(Kernel):
    def capped(self, scores):
        grown = (2 * scores / self.spec.soft_cap).exp()
        return (grown - 1) / (grown + 1) * self.spec.soft_cap


class SinkInEveryPart(Kernel):
    def merge(self, outs, logs, sinks):
        return super().merge(outs, logs, None if sinks is None else sinks + math.log(len(outs)))


class DropsTheRemainder(Kernel):
    def parts(self, length):
        count = -(-length // self.part)
        return [slice(at * (length // count), (at + 1) * (length // count)) for at in range(count)]


class AtMost64Parts(Kernel):
    def parts(self, length):
        return super().parts(length)[:64]


class MasksOnlyTheLastPart(Kernel):
    """In a decode that it splits, it takes all drafts to lie in the last part."""

    def attend(self, query, keys, values, at, columns):
        is_whole = len(query) <= 4 and 2048 < columns[-1] < at[-1]
        return super().attend(query, keys, values, at[-1:] if is_whole else at, columns)


class PromptsSeeAtMost16Parts(Kernel):
    def attend(self, query, keys, values, at, columns):
        is_lost = len(query) > 16 and columns[0] >= 16 * self.part
        return super().attend(query, keys, values, at * (not is_lost), columns)


class SkipsAPageOfOneVisibleKey(Kernel):
    def oldest(self, at):
        oldest = super().oldest(at)
        return oldest + (oldest % 16 == 15) * (at.shape == (1, 1))


class AtMost32Requests(Kernel):
    def requests(self, lengths):
        return super().requests(lengths)[:32]


class PageIdsIn16Bits(Kernel):
    def pages(self, *where):
        return super().pages(*where) % 2**16


class OffsetsIn32Bits(Kernel):
    def load(self, stored, pages, columns):
        return super().load(stored, pages * stored.stride(0) % 2**32 // stored.stride(0), columns)


class CopiesTheCache(Kernel):
    def load(self, stored, pages, columns):
        return super().load(stored.clone(), pages, columns)


class FlushesSubnormals(Kernel):
    def load(self, stored, pages, columns):
        rows = super().load(stored, pages, columns)
        return rows * (rows.abs() >= torch.finfo(stored.dtype).smallest_normal)


class WeightsInFp8(Kernel):
    factor = 1

    def weighted(self, weights, values):
        rounded = (weights * self.factor).to(torch.float8_e4m3fn).float()
        return super().weighted(rounded / self.factor, values)


class ScaledWeightsInFp8(WeightsInFp8):
    factor = 256


class LoadsPagesBehindTheWindow(Kernel):
    """It weighs them by zero."""

    def run(self, starts, lengths, table, query, cache, sinks, out):
        super().run(starts, lengths, table, query, cache, sinks, out)
        for request in self.requests(lengths.tolist()):
            out[starts[request]] += 0 * cache[1][table[request, 0]].sum()


class HeadsInWholeTiles(Kernel):
    def scores(self, query, keys):
        width = keys.shape[2] // 32 * 32
        return super().scores(query[..., :width], keys[..., :width])


class KeepsTheFirstScales(Kernel):
    scales = None

    def scaled(self, cache):
        self.scales = self.scales or cache[2:]
        return super().scaled((*cache[:2], *self.scales))


class SharesByTheLastCommonPage(Kernel):
    """Takes two requests that agree in one column to agree in all before it."""

    def pages(self, table, lengths, request, columns):
        whole = min(lengths[0], lengths[request]) // 16
        agree = ((table[0, :whole] == table[request, :whole]) & (table[0, :whole] >= 0)).nonzero()
        is_shared = columns <= (agree.max() if len(agree) else -1)
        return table[torch.where(is_shared, 0, request), columns].long()


class SharesAtLeastTwoPages(Kernel):
    def pages(self, table, lengths, request, columns):
        is_shared = min(lengths[0], lengths[request]) > 32 and table[0, 0] == table[request, 0]
        return table[torch.where((columns < 2) & is_shared, 0, request), columns].long()


class MergesInAnyOrder(Kernel):
    def parts(self, length):
        return random.sample(parts := super().parts(length), len(parts))


class PicksItsPartsAtStart(Kernel):
    sizes = itertools.cycle((512, 1024))

    def __init__(self, spec):
        super().__init__(spec)
        self.part = next(self.sizes)


class AssumesPackedRows(Kernel):
    def pages(self, table, *where):
        return super().pages(table.as_strided(table.shape, (table.shape[1], 1)), *where)


class WritesWithoutClamping(KernelBackend):
    def write(self, metadata, step, call):
        cache, where = call.cache, (step.slot_mapping // 16, step.slot_mapping % 16)
        pairs = (
            (cache.keys, call.key / cache.key_scale),
            (cache.values, call.value / cache.value_scale),
        )
        for stored, rows in pairs:
            stored.view(torch.uint8)[where] = rows.to(stored.dtype).view(torch.uint8)


class ScalesTheQueryInPlace(KernelBackend):
    def attend(self, metadata, step, call):
        super().attend(metadata, step, call)
        call.query.contiguous().mul_(self.spec.softmax_scale)


class EditsThePositions(KernelBackend):
    def attend(self, metadata, step, call):
        super().attend(metadata, step, call)
        step.device.positions.add_(1)


class OverrunsItsWorkspace(KernelBackend):
    def derive(self, metadata, step):
        workspace = self.context.workspace
        workspace.as_strided((len(workspace) + step.shape.tokens // 40,), (1,)).zero_()


class KeepsUndeclaredScratch(KernelBackend):
    def allocate(self, step):
        self.scratch = vars(self).get("scratch", torch.empty(2**20))


class KeepsAPlanForEachLength(KernelBackend):
    def fill(self, metadata, step):
        plans = vars(self).setdefault("plans", {})
        plans.setdefault(step.host.seq_lens.tobytes(), step.device.seq_lens.clone())


class KeepsTheLastFewPlans(KeepsAPlanForEachLength):
    """Sound."""

    def fill(self, metadata, step):
        super().fill(metadata, step)
        self.plans = dict(list(self.plans.items())[-32:])


class SkipsAnEqualPlan(KernelBackend):
    """Takes a step with the last one's lengths to have its pages too."""

    def allocate(self, step):
        return {"table": step.page_table.clone(), "lengths": None}

    def fill(self, metadata, step):
        if metadata["lengths"] != step.host.seq_lens.tobytes():
            metadata["table"].copy_(step.page_table)
        metadata["lengths"] = step.host.seq_lens.tobytes()

    def attend(self, metadata, step, call):
        super().attend(None, replace(step, page_table=metadata["table"]), call)


class ComparesLastPagesOnly(SkipsAnEqualPlan):
    def fill(self, metadata, step):
        old, new = metadata["table"], step.page_table
        is_same = metadata["lengths"] == step.host.seq_lens.tobytes()
        last = step.page_range[:, 1:].long()
        same_ends = (old.gather(1, last) == new.gather(1, last)).all()
        old.copy_(old.where(same_ends & is_same, new))
        metadata["lengths"] = step.host.seq_lens.tobytes()


class CopiesTheSinksOnce(KernelBackend):
    sinks = None

    def attend(self, metadata, step, call):
        self.sinks = call.sinks.clone() if self.sinks is None else self.sinks
        super().attend(metadata, step, call._replace(sinks=self.sinks))


def builder(fault):
    """The `attnreg_build` of a kernel, or of a backend around the sound kernel."""
    if issubclass(fault, Kernel):
        return lambda context: KernelBackend(context, fault(context.spec))
    return lambda context: fault(context, Kernel(context.spec))
