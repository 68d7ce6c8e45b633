"""CUDA graphs."""

from types import SimpleNamespace
from typing import Any

import torch

from attnreg._runtime.drivers.stream import StreamDriver


class CudaDriver(StreamDriver):
    """CUDA graphs on one GPU, which share a pool with the tensors that pass between them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.cuda, torch.cuda.CUDAGraph)
        self._memory: Any = None

    def _new_pool(self) -> Any:
        self._memory = torch.cuda.MemPool()
        return self._memory.id

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        # Real views would pin each layer's activations at each size for the life of the graphs.
        if not tensor.is_cuda or not tensor.numel():
            return tensor
        storage = tensor.untyped_storage()
        interface = {
            "shape": (storage.nbytes(),),
            "typestr": "|u1",
            "data": (storage.data_ptr(), False),
            "version": 2,
        }
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
        return tensor.new_empty(0).set_(
            raw.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._pool = self._pool or self._new_pool()
        with torch.cuda.use_mem_pool(self._memory, self.device):
            return tensor.clone()

    def close(self) -> None:
        super().close()
        self._memory = None
        torch.cuda.empty_cache()
