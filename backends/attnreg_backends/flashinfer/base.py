"""What the backends on FlashInfer's kernels share."""

import abc
import importlib
import math
from typing import Any, TypeVar, cast

import torch

from attnreg import (
    AttentionBackend,
    AttentionCall,
    AttentionExtras,
    BackendContext,
    ConfigError,
    KVCache,
    Step,
)
from attnreg_backends.expansion import run_absorbed

Metadata = TypeVar("Metadata")

# The kernels load 16 bytes at a time, and check no address.
ALIGNMENT = 16


class LibraryBackend(AttentionBackend[Metadata]):
    """Loads FlashInfer and writes the cache.

    Attributes:
        library: The `flashinfer` module.
        window_left: The earlier tokens that a query sees, or -1 for all.
        stride_unit: The bytes that the cache's strides must be multiples of.
        takes_tensor_scale: Whether its kernels read the keys' scale from the device. Some of
            those round the query to fp8, where a query that had been scaled down would vanish.
    """

    stride_unit = ALIGNMENT
    takes_tensor_scale = False

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.library: Any = importlib.import_module("flashinfer")
        self.device = context.workspace.device
        self.dtype: torch.dtype = getattr(torch, context.config.dtype)
        self.kv_dtype: torch.dtype = getattr(torch, context.config.kv_dtype)
        self.window_left = (self.spec.window or 0) - 1

    def forward(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        self.write(metadata, step, call)
        self._attend_scaled(metadata, step, call, None)

    def forward_extended(
        self, metadata: Metadata, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        if extras.up_projection:
            run_absorbed(self.forward_extended, metadata, step, call, extras)
            return
        if extras.writes:
            self.write(metadata, step, call)
        self._attend_scaled(metadata, step, call, extras.lse)
        to_natural_log(extras.lse)

    @abc.abstractmethod
    def attend(
        self, metadata: Metadata, step: Step, call: AttentionCall, lse: torch.Tensor | None = None
    ) -> None:
        """Also fill any `lse`, in base 2."""

    def _attend_scaled(
        self, metadata: Metadata, step: Step, call: AttentionCall, lse: torch.Tensor | None
    ) -> None:
        cache = call.cache
        if not isinstance(cache.key_scale, torch.Tensor):
            self.attend(metadata, step, call, lse)
            return
        # The kernels take no scale for each head, so the query and the output carry them.
        common = cache.key_scale.max() if self.takes_tensor_scale else 1.0
        query = call.query.unflatten(1, (self.spec.cache_heads, -1))
        query = (query * (cache.key_scale / common)[:, None, None]).to(self.dtype).flatten(1, 2)
        unscaled = KVCache(cache.keys, cache.values, common)
        self.attend(metadata, step, call._replace(query=query, cache=unscaled), lse)
        value_scale = cast(torch.Tensor, cache.value_scale)[:, None, None]
        call.out.unflatten(1, (self.spec.cache_heads, -1)).mul_(value_scale)

    def write(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        keys, values = call.cache.keys, call.cache.values
        if not _is_aligned(keys, self.stride_unit) or values.data_ptr() % ALIGNMENT:
            raise ConfigError(
                f"FlashInfer needs a cache whose addresses are multiples of {ALIGNMENT} bytes and "
                f"whose strides are multiples of {self.stride_unit}; this one's strides are "
                f"{keys.stride()} elements of {keys.element_size()} bytes"
            )
        if keys.is_cuda:
            from attnreg_backends.triton.write import write_kv

            write_kv(step, call, self.spec)
        else:
            super().write(metadata, step, call)


def to_natural_log(lse: torch.Tensor | None) -> None:
    if lse is not None:
        lse.mul_(math.log(2))


def aligned(query: torch.Tensor) -> torch.Tensor:
    """`query`, or a copy of it if the kernels could not read it where it lies."""
    if _is_aligned(query, ALIGNMENT):
        return query
    return query.clone(memory_format=torch.contiguous_format)


def _is_aligned(tensor: torch.Tensor, unit: int) -> bool:
    size = tensor.element_size()
    strides = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    uneven = any(stride * size % unit for length, stride in strides if length > 1)
    return not (uneven or tensor.data_ptr() % ALIGNMENT)
