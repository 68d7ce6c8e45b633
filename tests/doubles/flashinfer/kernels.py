"""The device that the double runs on, and the attention that all its kernels compute."""

import itertools
import math
from typing import NamedTuple

import torch

from attnreg import RecordedDriver

RAGGED_HEADS = ((192, 128), (128, 128), (256, 256))


class Machine:
    """`launches` names each kernel that has run, and `planned` each plan's family."""

    def reset(self, device):
        self.capability, self.sms = device.capability, device.sm_count
        self.launches, self.planned = [], []
        self.copies_in_flight = None


machine = Machine()


class QueueDriver(RecordedDriver):
    """Counts a planner's copy as unfinished until the host has waited on an event behind it."""

    def __init__(self):
        super().__init__()
        machine.copies_in_flight = set()

    def event(self):
        return _Event()

    def upload(self, target, source, copied):
        super().upload(target, source, copied)
        if copied:
            copied.behind = set(machine.copies_in_flight)


class _Event:
    behind = frozenset()

    def synchronize(self):
        machine.copies_in_flight -= self.behind


def require(condition, rule):
    if not condition:
        raise ValueError(f"FlashInfer's rule is broken: {rule}")


def require_int32(**tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == torch.int32 and tensor.is_contiguous(), f"{name} is packed int32")


def require_aligned(*tensors):
    for tensor in tensors:
        strides = [
            stride * tensor.element_size()
            for stride, length in zip(tensor.stride()[:-1], tensor.shape, strict=False)
            if length > 1
        ]
        aligned = not any(each % 16 for each in (tensor.data_ptr(), *strides))
        require(aligned and tensor.stride(-1) == 1, "rows are packed and 16-byte aligned")


class Scores(NamedTuple):
    scale: float
    out_scale: float = 1.0
    window_left: int = -1
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    causal: bool = True
    lse: torch.Tensor | None = None
    """Where the log-sum-exp goes, in base 2."""
    masks: object = None
    """In place of `causal`: for each request, which of its last keys each query sees."""


def attend(query, keys, values, out, starts, lengths, pages, scores, empty=math.nan):
    """Paged attention in NHD. Rows outside every request are NaN, and those with no key `empty`."""
    out.fill_(math.nan)
    page_size, lse = keys.shape[1], scores.lse
    if lse is not None:
        form = (lse.shape, lse.dtype, lse.is_contiguous())
        require(form == (query.shape[:2], torch.float32, True), "lse is float32 [tokens, heads]")
        lse.fill_(math.nan if math.isnan(empty) else -math.inf)
    masks = itertools.repeat(None) if scores.masks is None else scores.masks
    for start, end, length, ids, mask in zip(
        starts, starts[1:], lengths, pages, masks, strict=False
    ):
        if not length or start == end:
            out[start:end] = empty
            continue
        require(end - start <= length or not scores.causal, "there are as many keys as queries")
        require(length <= len(ids) * page_size, "a request's pages hold its length")
        ids = ids[: -(-length // page_size)]
        require(0 <= ids.min() <= ids.max() < len(keys), "page ids are in the cache")
        key, value = (each[ids].flatten(0, 1)[:length].float() for each in (keys, values))
        out[start:end], total = _request(query[start:end].float(), key, value, scores, mask)
        if lse is not None:
            lse[start:end] = total / math.log(2)


def attend_ragged(query, keys, values, out, query_starts, key_starts, scores):
    """Packed sequences are pages of one token, in order."""
    query_starts, key_starts = (list(map(int, each)) for each in (query_starts, key_starts))
    require((query_starts[-1], key_starts[-1]) == (len(query), len(keys)), "offsets cover the rows")
    require((keys.shape[2], values.shape[2]) in RAGGED_HEADS, "the head sizes have a kernel")
    require(query.dtype == keys.dtype == values.dtype == out.dtype, "there is one dtype")
    require_aligned(query, keys, values, out)
    pages = [torch.arange(*ends) for ends in itertools.pairwise(key_starts)]
    lengths = list(map(len, pages))
    attend(query, keys[:, None], values[:, None], out, query_starts, lengths, pages, scores)


def _request(query, key, value, scores, mask):
    tokens, heads, length = len(query), query.shape[1], len(key)
    logits = torch.einsum("tkgd,skd->tkgs", query.unflatten(1, (key.shape[1], -1)), key)
    logits = logits.flatten(1, 2) * scores.scale
    if scores.soft_cap:
        logits = torch.tanh(logits / scores.soft_cap) * scores.soft_cap
    distance = torch.arange(length - tokens, length)[:, None, None] - torch.arange(length)
    if mask is not None:
        logits[..., -mask.shape[1] :].masked_fill_(~mask[:, None], -math.inf)
    elif scores.causal:
        logits = logits.masked_fill(distance < 0, -math.inf)
    if scores.window_left >= 0:
        logits = logits.masked_fill(distance > scores.window_left, -math.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.view(1, heads, 1).expand(tokens, -1, -1)], -1)
    weights = logits.softmax(-1)[..., :length].unflatten(1, (key.shape[1], -1))
    out = torch.einsum("tkgs,skd->tkgd", weights, value).flatten(1, 2) * scores.out_scale
    return out, logits.logsumexp(-1)
