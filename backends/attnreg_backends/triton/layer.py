"""What the kernels are specialised on."""

import functools
from dataclasses import dataclass

import torch

from attnreg import AttentionSpec, KVCache
from attnreg_backends.triton.tiling import LEAST_DOT, ceil_power_of_2


@dataclass(frozen=True)
class Layer:
    """A spec and a cache's layout, as compile-time constants. Zero means "none".

    Attributes:
        group: Query heads a KV head.
        dim: The width of a value, and of the part of a key that is not `rope`.
        rope: For latent attention, the rest of a key. The value is then the key's first part.
        dim_block: `dim` as a tile's side; `rope_block` likewise.
        limit: For an fp8 cache, its largest value.
    """

    kv_heads: int
    group: int
    dim: int
    dim_block: int
    rope: int
    rope_block: int
    window: int
    chunked: bool
    soft_cap: float
    temperature_len: int
    limit: float
    page_size: int
    key_page_stride: int
    key_token_stride: int
    key_head_stride: int
    value_page_stride: int
    value_token_stride: int
    value_head_stride: int


def layer_of(spec: AttentionSpec, cache: KVCache) -> Layer:
    keys = cache.keys
    return _layer(spec, keys.dtype, keys.shape[1], keys.stride(), cache.values.stride())


@functools.lru_cache(maxsize=256)
def _layer(
    spec: AttentionSpec,
    dtype: torch.dtype,
    page_size: int,
    key_strides: tuple[int, ...],
    value_strides: tuple[int, ...],
) -> Layer:
    rope = spec.key_dim - spec.value_dim
    return Layer(
        spec.cache_heads,
        spec.num_heads // spec.cache_heads,
        spec.value_dim,
        max(LEAST_DOT, ceil_power_of_2(spec.value_dim)),
        rope,
        max(LEAST_DOT, ceil_power_of_2(rope)),
        spec.window or 0,
        spec.chunked,
        float(spec.soft_cap or 0),
        spec.temperature_len or 0,
        torch.finfo(dtype).max if dtype.itemsize == 1 else 0.0,
        page_size,
        *key_strides[:3],
        *value_strides[:3],
    )
