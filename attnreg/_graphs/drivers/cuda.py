"""CUDA graphs."""

import contextlib
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from attnreg._contract.driver import Event, Graph
from attnreg._graphs.drivers.stream import StreamDriver
from attnreg._versions import warn_if_untested


class CudaDriver(StreamDriver):
    """CUDA graphs on one GPU, which share a pool with the tensors that pass between them.

    The pool is held through the allocator's own calls: a `torch.cuda.MemPool` aborts the process
    if it is collected while any graph is being captured.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.cuda, torch.cuda.CUDAGraph)
        self._release_pool: Callable[[], object] = lambda: None
        self._index: int = self._last_stream.device_index
        self._last_handle: int | None = None

    def start_step(self) -> None:
        # A bare handle takes a tenth of the time of a stream object.
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle != self._last_handle:
            super().start_step()
            self._last_handle = handle

    # torch's generic streams and events have no Python layer.
    def _current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device.index)

    def event(self) -> Event:
        return torch.Event(self.device)

    def host_buffer(self, size: int) -> torch.Tensor:
        # Kernels use it unknown to torch. After one copy, torch holds it back when it is freed,
        # until the stream has caught up.
        buffer = super().host_buffer(size)
        buffer[:1].to(self.device, non_blocking=True)
        return buffer

    def _new_pool(self) -> Any:
        warn_if_untested("torch", torch.__version__, "the CUDA graph driver")
        index, pool = self.device.index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        torch._C._cuda_endAllocateToPool(index, pool)
        self._release_pool = release = weakref.finalize(
            self, torch._C._cuda_releasePool, index, pool
        )
        release.atexit = False
        return pool

    def end(self, *, run: bool = False) -> Graph:
        try:
            return super().end(run=run)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                self._leave_pool()
            # After a broken capture, torch's random generator works again only past a sound one.
            with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
                torch.zeros(1, device=self.device)
            raise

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
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        raw = torch.as_tensor(memory, device=tensor.device)  # not the default, which would copy
        return tensor.new_empty(0).set_(
            raw.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._pool = self._pool or self._new_pool()
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._pool)
        try:
            return tensor.clone()
        finally:
            self._leave_pool()

    def pool_bytes(self) -> int:
        segments = torch.cuda.memory_snapshot() if self._pool else ()
        return sum(s["total_size"] for s in segments if s["segment_pool_id"] == tuple(self._pool))

    def close(self) -> None:
        self._release_pool()
        super().close()

    def _leave_pool(self) -> None:
        torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
        torch._C._cuda_releasePool(self.device.index, self._pool)
