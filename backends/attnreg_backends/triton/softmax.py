"""The streaming softmax, in base 2, and what becomes of its result.

Nothing here makes a tensor of its own, so that Gluon kernels, which name each tensor's layout, can
call it too. A row is one token's one head.
"""

import math

import triton
import triton.language as tl

from attnreg_backends.triton.schedule import first_visible

LOG2_E = tl.constexpr(math.log2(math.e))
# Stands for the logarithm of zero. Being finite, it keeps a row that sees no key free of NaN.
NOTHING = tl.constexpr(-1e30)


@triton.jit
def locate_rows(first_token, query_len, seq_len, row, kv_head, L: tl.constexpr):
    """The token, head and position of each of a request's rows, and whether it has that row."""
    token, head = (first_token + row // L.group).to(tl.int64), kv_head * L.group + row % L.group
    return token, head, seq_len - query_len + row // L.group, row < query_len * L.group


@triton.jit
def shape_scores(products, scale, position, L: tl.constexpr):
    """The scores, and each row's factor to base 2, which is kept apart to fuse with the shift."""
    if L.soft_cap > 0:
        products = 1 - 2 / (1 + tl.exp2(products * (scale * (2 * LOG2_E / L.soft_cap))[:, None]))
        scale = L.soft_cap + 0 * scale
    if L.temperature_len:
        past = tl.maximum(position, L.temperature_len).to(tl.float32)
        scale *= tl.log2(past) / tl.log2(L.temperature_len + 0 * past)
    return products, scale * LOG2_E


@triton.jit
def mask_scores(scores, position, start, column, high, L: tl.constexpr, ahead=0):
    """Hide what a row does not see of the keys at `start + column`."""
    visible = column[None, :] <= (tl.minimum(position + ahead, high - 1) - start)[:, None]
    if L.window:
        first = first_visible(position, L.window, L.chunked)
        visible &= column[None, :] >= (first - start)[:, None]
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def mask_tree(scores, tree_mask, token, is_row, node, TREE: tl.constexpr):
    """Hide the new tokens that are no ancestors. `node` is each key's index among them."""
    words: tl.constexpr = (TREE + 31) // 32
    for word in tl.static_range(words):
        hidden = ~tl.load(tree_mask + token * words + word, mask=is_row, other=-1)
        bit = (node >> 5 == word).to(tl.int32) << (node & 31)
        scores = tl.where(hidden[:, None] & bit[None, :] != 0, float("-inf"), scores)
    return scores


@triton.jit
def seen_by_all(first_position, last_position, high, L: tl.constexpr):
    """The range of keys that needs no mask, for rows at these positions and between them."""
    low = first_visible(tl.maximum(last_position, 0), L.window, L.chunked)
    return low, tl.minimum(first_position + 1, high)


@triton.jit
def weigh(scores, to_log2, top, total, HEADROOM: tl.constexpr = 0):
    """A block's weights, the factor for what was summed before it, and the new top and total.

    A `total` that is shaped like the scores is kept by column, for the caller to sum at the end.
    """
    best = tl.max(scores, 1) * to_log2
    new_top = tl.where(best > top + HEADROOM, best, top) if HEADROOM else tl.maximum(top, best)
    weights = tl.exp2(scores * to_log2[:, None] - new_top[:, None])
    decay = tl.exp2(top - new_top)
    if len(total.shape) == 2:
        total = total * decay[:, None] + weights
    else:
        total = total * decay + tl.sum(weights, 1)
    return weights, decay, new_top, total


@triton.jit
def normalise(top, total, sinks, head):
    """What each row's weighted sum is multiplied by, and the logarithm of its softmax's total."""
    decay = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        new_top = tl.maximum(top, sink)
        decay = tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.exp2(sink - new_top)
    total = tl.where(total > 0, total, 1.0)
    return decay / total, top + tl.log2(total)


@triton.jit
def store_result(target, result, index, is_row, column, L: tl.constexpr):
    """Store rows of the output, or of the partial results, at their `index` there."""
    mask = is_row[:, None] & (column[None, :] < L.value_dim)
    place = target + index[:, None] * L.value_dim + column[None, :]
    tl.store(place, result.to(target.dtype.element_ty), mask=mask)


@triton.jit
def store_lse(lse, log_total, index, is_row):
    if lse is not None:
        tl.store(lse + index, log_total * (1 / LOG2_E), mask=is_row)


@triton.jit
def output_index(token, head, L: tl.constexpr):
    return token * (L.kv_heads * L.group) + head


@triton.jit
def partial_index(slot, kv_head, row_in_tile, L: tl.constexpr, T: tl.constexpr):
    return (slot * L.kv_heads + kv_head) * T.slot_rows + row_in_tile
