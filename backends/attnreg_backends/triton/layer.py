"""What the kernels are specialised on."""

import functools
from dataclasses import dataclass

import torch

from attnreg import AttentionSpec, KVCache
from attnreg_backends.triton.launch import is_hopper_or_later
from attnreg_backends.triton.tiling import key_pieces, tile_side

# The half of a narrower tile would not be divided among four warps.
_LEAST_PAIRED = 64


@dataclass(frozen=True)
class Layer:
    """A spec and a cache's layout, as compile-time constants. Zero means "none".

    Attributes:
        group: Query heads a KV head.
        dim: The width of a key's first piece. A tile's side is a power of two, so a key of
            another width is multiplied in two pieces.
        rest: The width of the second piece.
        dim_block: `dim` as a tile's side; `rest_block` and `value_block` likewise.
        latent: Whether the value is the key's first piece.
        limit: For an fp8 cache, its largest value.
        is_aligned: Whether its rows and their pieces are whole multiples of 16 bytes apart.
        has_pairs: Whether they can be read two fp8 numbers at a time, as `cached.py` explains.
        key_strides: Between pages, tokens and heads; the other strides likewise.
    """

    kv_heads: int
    group: int
    dim: int
    dim_block: int
    rest: int
    rest_block: int
    value_dim: int
    value_block: int
    latent: bool
    window: int
    chunked: bool
    soft_cap: float
    temperature_len: int
    limit: float
    page_size: int
    is_aligned: bool
    has_pairs: bool
    key_strides: tuple[int, ...]
    rest_strides: tuple[int, ...]
    value_strides: tuple[int, ...]


def layer_of(spec: AttentionSpec, cache: KVCache, rests: torch.Tensor | None = None) -> Layer:
    """`rests` holds the keys' second pieces, if they are apart from `cache.keys`."""
    keys, values = cache.keys, cache.values
    strides = (keys.stride(), (keys if rests is None else rests).stride(), values.stride())
    rest = 0 if rests is None else rests.shape[3]
    widens_pairs = keys.dtype == torch.float8_e4m3fn and is_hopper_or_later(keys.get_device())
    return _layer(spec, keys.dtype, widens_pairs, keys.shape[1], rest, values.shape[3], strides)


@functools.lru_cache(maxsize=256)
def _layer(
    spec: AttentionSpec,
    dtype: torch.dtype,
    widens_pairs: bool,
    page_size: int,
    rest: int,
    value_dim: int,
    strides: tuple[tuple[int, ...], ...],
) -> Layer:
    dim, rest = (spec.key_dim - rest, rest) if rest else key_pieces(spec)
    steps = (dim, rest, value_dim, *(stride for each in strides for stride in each[:3]))
    is_aligned = not any(each * dtype.itemsize % 16 for each in steps)
    is_wide = tile_side(min(dim, value_dim)) >= _LEAST_PAIRED
    return Layer(
        spec.cache_heads,
        spec.num_heads // spec.cache_heads,
        dim,
        tile_side(dim),
        rest,
        tile_side(rest),
        value_dim,
        tile_side(value_dim),
        bool(spec.latent),
        spec.window or 0,
        spec.chunked,
        float(spec.soft_cap or 0),
        spec.temperature_len or 0,
        torch.finfo(dtype).max if dtype.itemsize == 1 else 0.0,
        page_size,
        is_aligned,
        widens_pairs and is_aligned and is_wide,
        *(each[:3] for each in strides),
    )
