"""The KV write."""

import torch
import triton
import triton.language as tl

from attnreg import AttentionCall, AttentionSpec, Step
from attnreg_backends.triton.launch import await_inputs, launch
from attnreg_backends.triton.layer import layer_of

_ELEMENTS_PER_PROGRAM = 4096


def write_kv(step: Step, call: AttentionCall, spec: AttentionSpec) -> None:
    """Store the step's real keys and values in one launch. Padding is not written."""
    layer = layer_of(spec, call.cache)
    rows = max(1, _ELEMENTS_PER_PROGRAM // layer.dim_block)
    programs = -(-step.shape.tokens * layer.kv_heads // rows)
    launch(
        _write, programs, step.device.counts, step.slot_mapping, *kv_arguments(call), layer, rows
    )


def kv_arguments(call: AttentionCall) -> tuple[object, ...]:
    """The `new` and `cache` arguments of a kernel that calls `store_rows`."""
    key, value, cache = call.key, call.value, call.cache
    return (
        (key, value, *key.stride()[:2], *value.stride()[:2]),
        (cache.keys, cache.values, _scale(cache.key_scale), _scale(cache.value_scale)),
    )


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
    page, offset = (slot // L.page_size).to(tl.int64), (slot % L.page_size).to(tl.int64)
    token, head = token.to(tl.int64), head.to(tl.int64)
    key_scale, value_scale = (
        head_scale(key_scale, head[:, None]),
        head_scale(value_scale, head[:, None]),
    )

    source = key + token * key_token_stride + head * key_head_stride
    target = keys + page * L.key_page_stride + offset * L.key_token_stride
    target += head * L.key_head_stride
    # Both loads go before either store, which the compiler would not move them past.
    first = load_rows(source, wanted, L.dim, L.dim_block)
    if L.rope:
        rope = load_rows(source + L.dim, wanted, L.rope, L.rope_block)
        _store(target + L.dim, rope, wanted, key_scale, L.rope, L.limit)
    else:
        source = value + token * value_token_stride + head * value_head_stride
        second = load_rows(source, wanted, L.dim, L.dim_block)
        place = page * L.value_page_stride + offset * L.value_token_stride
        place += head * L.value_head_stride
        _store(values + place, second, wanted, value_scale, L.dim, L.limit)
    _store(target, first, wanted, key_scale, L.dim, L.limit)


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
