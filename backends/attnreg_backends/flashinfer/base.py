"""What the backends on FlashInfer's kernels share."""

import importlib
from typing import Any, TypeVar

import torch

from attnreg import AttentionBackend, AttentionCall, BackendContext, ConfigError, Step

Metadata = TypeVar("Metadata")

# The kernels load 16 bytes at a time, and check no address.
ALIGNMENT = 16


class LibraryBackend(AttentionBackend[Metadata]):
    """Loads FlashInfer and writes the cache.

    Attributes:
        library: The `flashinfer` module.
        window_left: The earlier tokens that a query sees, or -1 for all.
        stride_unit: The bytes that the cache's strides must be multiples of.
    """

    stride_unit = ALIGNMENT

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.library: Any = importlib.import_module("flashinfer")
        self.device = context.workspace.device
        self.dtype: torch.dtype = getattr(torch, context.config.dtype)
        self.kv_dtype: torch.dtype = getattr(torch, context.config.kv_dtype)
        self.window_left = (self.spec.window or 0) - 1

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
