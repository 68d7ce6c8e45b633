"""torch's two attention operators. Tensors are `[tokens, heads, dim]` and contiguous."""

from typing import NamedTuple

import torch
from torch import Tensor


class Result(NamedTuple):
    """Attention over some keys, and the logarithm of its softmax's total as `[heads, tokens]`."""

    out: Tensor
    lse: Tensor


class Packing(NamedTuple):
    """Where each of several requests lies in a call's tensors. There may be gaps between keys."""

    query_starts: Tensor
    key_starts: Tensor
    key_counts: Tensor
    most_queries: int
    most_keys: int


def flash(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    causal: bool,
    window: int | None = None,
    packing: Packing | None = None,
) -> Result:
    """FlashAttention, whose causal mask ends at the last key. It takes any lengths."""
    attend = torch.ops.aten._flash_attention_forward
    edges = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    if packing:
        query_starts, key_starts, key_counts, *most = packing
        packed = (query, keys, values, query_starts, key_starts, *most)
        return Result(
            *attend(*packed, 0.0, causal, False, scale=scale, seqused_k=key_counts, **edges)[:2]
        )
    dense = (query[None], keys[None], values[None], None, None, len(query), len(keys))
    out, lse = attend(*dense, 0.0, causal, False, scale=scale, **edges)[:2]
    return Result(out[0], lse[0])


def cudnn(query: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool) -> Result:
    """cuDNN, whose causal mask starts at the first key. A new shape has to be planned."""
    dense = (*map(_batch_of_one, (query, keys, values)), None, True, 0.0, causal)
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(*dense, scale=scale)[:2]
    return Result(out[0].transpose(0, 1), lse.reshape(-1, len(query)))


def cudnn_takes(query: Tensor, keys: Tensor) -> bool:
    """torch's own verdict, from its cuDNN's version, the GPU and the user's settings."""
    query, keys, cuda = _batch_of_one(query), _batch_of_one(keys), torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(query, keys, keys, None, 0.0, False, True))


def merge(total: Result, other: Result) -> Result:
    """Attention over both sets of keys, in float32. It may reuse `total`'s memory."""
    lse = torch.logaddexp(total.lse, other.lse)
    kept, added = ((each.lse - lse).exp_().T[..., None] for each in (total, other))
    out = total.out.mul_(kept) if total.out.dtype == torch.float32 else total.out * kept
    return Result(out.addcmul_(other.out, added), lse)


def with_sinks(total: Result, sinks: Tensor) -> Result:
    """Likewise with one more key for each head, whose value is zero."""
    lse = torch.logaddexp(total.lse, sinks[:, None])
    return Result(total.out.mul_((total.lse - lse).exp_().T[..., None]), lse)


def _batch_of_one(rows: Tensor) -> Tensor:
    """`[1, heads, tokens, dim]`. Plans are kept by stride, even that of a dimension of size 1."""
    tokens, heads, dim = rows.shape
    return rows.as_strided((1, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1))
