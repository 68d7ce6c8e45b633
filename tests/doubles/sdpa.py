"""Strict stand-ins, on the CPU, for torch's FlashAttention and cuDNN operators.

They are registered as those operators' CPU kernels, so torch itself checks each call against the
real schema. They raise where the real kernels would raise or misbehave in silence.

python -m tests.doubles.sdpa > docs/verified/sdpa-double.json
"""

import contextlib
import itertools
import math
import threading

import pytest
import torch

from attnreg import RecordedDriver, kit


def require(condition, rule):
    if not condition:
        raise ValueError(f"torch's rule is broken: {rule}")


def _require_inputs(query, key, value, heads_at):
    dim = query.shape[-1]
    require(query.dtype in (torch.float16, torch.bfloat16), "the dtype has 16 bits")
    require(query.dtype == key.dtype == value.dtype, "the dtypes are equal")
    require(dim % 8 == 0 and dim <= 256, "the head size is a multiple of 8 up to 256")
    require(key.shape == value.shape and key.shape[-1] == dim, "the shapes agree")
    require(query.shape[heads_at] % key.shape[heads_at] == 0, "KV heads divide query heads")
    for each in (query, key, value):
        steps = [2 * step for step, n in zip(each.stride(), each.shape[:-1], strict=False) if n > 1]
        is_aligned = not any(size % 16 for size in (each.data_ptr(), *steps))
        require(is_aligned and each.stride(-1) == 1, "rows are packed and 16-byte aligned")


def _attend(query, key, value, scale, hidden):
    """A hidden value is weighed by zero, as in the kernels, so a NaN there spoils the result."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.float().repeat_interleave(group, 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * (scale or query.shape[-1] ** -0.5)
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    return out.to(query.dtype).contiguous(), scores.logsumexp(-1)


class Operators:
    """`launches` names each kernel that has run, and `plans` holds what cuDNN has planned."""

    def __init__(self):
        self.launches, self.plans = [], set()

    def flash(
        self,
        query,
        key,
        value,
        cum_seq_q,
        cum_seq_k,
        max_q,
        max_k,
        dropout_p,
        is_causal,
        return_debug_mask,
        *,
        scale=None,
        window_size_left=None,
        window_size_right=None,
        seqused_k=None,
    ):
        _require_inputs(query, key, value, heads_at=-2)
        require(not dropout_p and not return_debug_mask, "inference has no dropout")
        require((cum_seq_q is None) == (cum_seq_k is None), "both offsets are given, or neither")
        require(query.dim() == key.dim() == 3 + (cum_seq_q is None), "a dense call has a batch")

        def one(query, key, value):
            require(len(key), "a request has keys, or its log-sum-exp is +inf")
            behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
            ahead = 0 if is_causal else window_size_right
            hidden = (behind < -_reach(ahead)) | (behind > _reach(window_size_left))
            return _attend(query, key, value, scale, hidden)

        if cum_seq_q is None:
            require(seqused_k is None, "a dense call ignores seqused_k")
            out, lse = map(torch.stack, zip(*map(one, query, key, value), strict=True))
        else:
            spans = _spans(cum_seq_q, cum_seq_k, seqused_k, (len(query), len(key)), (max_q, max_k))
            outs, lses = zip(*(one(query[q], key[k], value[k]) for q, k in spans), strict=True)
            out, lse = torch.cat(outs), torch.cat(lses, 1)
        self.launches.append("flash" if cum_seq_q is None else "packed flash")
        return out, lse, *(torch.empty(0) for _ in range(3))

    def cudnn(
        self,
        query,
        key,
        value,
        attn_bias,
        compute_log_sumexp,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        *,
        scale=None,
    ):
        _require_inputs(query, key, value, heads_at=1)
        require(attn_bias is None and not dropout_p, "there is no bias and no dropout")
        require(query.dim() == 4 and key.shape[2] > 1, "there is a batch, and more than one key")
        layouts = [(each.shape, each.stride()) for each in (query, key, value)]
        self.plans.add((threading.get_ident(), *layouts, is_causal, compute_log_sumexp))
        hidden = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1) & is_causal
        requests = zip(*(each.transpose(1, 2) for each in (query, key, value)), strict=True)
        results = [_attend(*each, scale, hidden) for each in requests]
        out, lse = map(torch.stack, zip(*results, strict=True))
        self.launches.append("causal cuDNN" if is_causal else "cuDNN")
        lse, none = lse[..., None] if compute_log_sumexp else None, torch.empty(0)
        return out.transpose(1, 2), lse, none, none, query.shape[2], key.shape[2], none, none, none


def _reach(edge):
    return math.inf if edge is None or edge < 0 else edge


def _spans(query_starts, key_starts, key_counts, rows, most):
    """Each packed request's rows of the query and of the keys."""
    for each in (query_starts, key_starts, key_counts):
        require(
            each is None or (each.dtype == torch.int32 and each.is_contiguous()), "packed int32"
        )
    counts = (key_starts.diff() if key_counts is None else key_counts).tolist()
    require(len(query_starts) == len(key_starts) == len(counts) + 1, "the batch sizes agree")
    require(query_starts[0] == 0 and query_starts[-1] == rows[0], "every query is a request's")
    queries = itertools.pairwise(query_starts.tolist())
    for (start, end), first, count in zip(queries, key_starts.tolist(), counts, strict=False):
        require(end - start <= most[0] and count <= most[1], "the maxima bound the lengths")
        require(most[0] > 1 or end - start == 1, "with max_q of 1, the query offsets are ignored")
        require(first + count <= rows[1], "the keys are inside their tensor")
        yield slice(start, end), slice(first, first + count)


@contextlib.contextmanager
def installed(has_cudnn=True):
    """A scope in which both operators run on the CPU."""
    operators = Operators()
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        pytest.MonkeyPatch.context() as patch,
    ):
        aten.impl("_flash_attention_forward", operators.flash, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention", operators.cudnn, "CPU")
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        patch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: has_cudnn)
        yield operators


def check(device, **options):
    """The kit's report for the backend on the double."""
    with installed():
        return kit.check("sdpa", device=device, driver=RecordedDriver, **options)


if __name__ == "__main__":
    print(check("h100", thorough=True).to_json())
