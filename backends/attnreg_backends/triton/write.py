"""The KV write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnreg import AttentionCall, AttentionSpec, KVCache, Step
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.layer import layer_of

_ELEMENTS_PER_PROGRAM = 4096


class Packed(NamedTuple):
    """Keys and values that lie side by side, as `[tokens, heads, width]`.

    Attributes:
        rests: The last columns of the keys, where `keys` holds only the first.
        slots: If they are the step's new tokens, their slots. Otherwise they are the cache itself,
            with each request on consecutive pages of one token.
        stores: Whether the attention kernel is to write them to the cache.
    """

    keys: torch.Tensor
    values: torch.Tensor
    rests: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    stores: bool = False


def write_kv(step: Step, call: AttentionCall, spec: AttentionSpec) -> None:
    """Store the step's real keys and values in one launch. Padding is not written."""
    layer = layer_of(spec, call.cache)
    rows = max(1, _ELEMENTS_PER_PROGRAM // layer.dim_block)
    programs = -(-step.shape.tokens * layer.kv_heads // rows)
    new, cache = new_argument(call.key, call.value), cache_argument(call.cache)
    launch(_write, programs, step.device.counts, step.slot_mapping, new, cache, layer, rows)


def new_argument(key: torch.Tensor, value: torch.Tensor) -> tuple[object, ...]:
    return key, value, *key.stride()[:2], *value.stride()[:2]


def cache_argument(cache: KVCache) -> tuple[object, ...]:
    return cache.keys, cache.values, _scale(cache.key_scale), _scale(cache.value_scale)


def _scale(scale: float | torch.Tensor) -> tuple[object, ...]:
    """A number, or a tensor with its stride."""
    return (scale, scale.stride(0)) if isinstance(scale, torch.Tensor) else (float(scale),)


@triton.jit
def head_scale(scale, head):
    return tl.load(scale[0] + head * scale[1]) if len(scale) == 2 else scale[0]


@triton.jit
def _write(counts, slots, new, cache, L: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = row // L.kv_heads
    store_rows(new, cache, slots, token, row % L.kv_heads, token < tl.load(counts + 1), L)


@triton.jit
def store_rows(new, cache, slots, token, head, wanted, L: tl.constexpr):
    """Copy the `wanted` rows, each one token's one head, into the cache."""
    key, value, key_token_stride, key_head_stride, value_token_stride, value_head_stride = new
    keys, values, key_scale, value_scale = cache
    slot = tl.load(slots + token, mask=wanted, other=0)
    page, offset = slot // L.page_size, slot % L.page_size
    token, head = token.to(tl.int64), head.to(tl.int64)
    key_scale, value_scale = (
        head_scale(key_scale, head[:, None]),
        head_scale(value_scale, head[:, None]),
    )

    source = key + token * key_token_stride + head * key_head_stride
    target = cache_rows(keys, page, offset, head, tl.constexpr(L.key_strides))
    # The loads go before the stores, which the compiler would not move them past.
    first = load_rows(source, wanted, L.dim, L.dim_block)
    if L.rest:
        rest = load_rows(source + L.dim, wanted, L.rest, L.rest_block)
    if not L.latent:
        source = value + token * value_token_stride + head * value_head_stride
        second = load_rows(source, wanted, L.value_dim, L.value_block)
        place = cache_rows(values, page, offset, head, tl.constexpr(L.value_strides))
        _store(place, second, wanted, value_scale, L.value_dim, L.limit)
    if L.rest:
        _store(target + L.dim, rest, wanted, key_scale, L.rest, L.limit)
    _store(target, first, wanted, key_scale, L.dim, L.limit)


@triton.jit
def cache_rows(pages, page, offset, head, STRIDES: tl.constexpr):
    """Where each token's row of one head starts."""
    within = head.to(tl.int64) * STRIDES[2] + offset.to(tl.int64) * STRIDES[1]
    return pages + within + page.to(tl.int64) * STRIDES[0]


@triton.jit
def load_rows(rows, wanted, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A tile from pointers to its rows, with zeros past `WIDTH` and in rows not `wanted`."""
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def _store(rows, tile, wanted, scale, WIDTH: tl.constexpr, LIMIT: tl.constexpr):
    if LIMIT > 0:
        tile = tl.clamp(tl.div_rn(tile.to(tl.float32), scale), -LIMIT, LIMIT)
    column = tl.arange(0, tile.shape[1])[None, :]
    mask = wanted[:, None] & (column < WIDTH)
    tl.store(rows[:, None] + column, tile.to(rows.dtype.element_ty), mask=mask)
