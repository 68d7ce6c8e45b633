"""Graphs on any device whose torch module mirrors `torch.cuda`."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from attnreg._contract.driver import Driver, Event, Graph


class StreamDriver(Driver):
    """Captures a side stream's work.

    Args:
        device: Where tensors live.
        module: `torch.cuda`, or its like.
        graph_type: `torch.cuda.CUDAGraph`, or its like.
    """

    def __init__(self, device: torch.device, module: Any, graph_type: Callable[[], Any]) -> None:
        self.device = device
        self._module = module
        self._graph_type = graph_type
        self._graphs: list[Any] = []
        self._capture_stream = module.Stream(device)
        self._last_stream = self._current_stream()
        self._pool: Any = None

    def _current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def _new_pool(self) -> Any:
        return self._module.graph_pool_handle()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        # Freeing some other graph in the middle of a capture would abort it.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with self.on_device(), self._module.stream(self._capture_stream):
                self._module.synchronize()
                yield
                self._module.synchronize()
        finally:
            if collecting:
                gc.enable()

    def on_device(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self._module.device(self.device.index)
        return scope

    def start_step(self) -> None:
        stream = self._current_stream()
        if stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def hand_over(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        source = self._current_stream()

        def receive() -> torch.Tensor:
            if self._last_stream != source:
                self._last_stream.wait_stream(source)
                tensor.record_stream(self._last_stream)
            return tensor

        return receive

    def begin(self) -> None:
        self._pool = self._pool or self._new_pool()
        self._graphs.append(self._graph_type())
        self._begin_capture(self._graphs[-1])

    def _begin_capture(self, graph: Any) -> None:
        # Other threads, such as a collective library's watchdog, may use the device meanwhile.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self, *, run: bool = False) -> Graph:
        self._graphs[-1].capture_end()
        graph: Graph = self._graphs[-1]
        if run:
            graph.replay()
        return graph

    def host_buffer(self, size: int) -> torch.Tensor:
        pinned = self.device.type != "cpu"
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def upload(self, target: torch.Tensor, source: torch.Tensor, copied: Any) -> None:
        target.copy_(source, non_blocking=True)
        if copied is not None:
            copied.record(self._last_stream)

    def record(self, event: Any) -> None:
        event.record(self._last_stream)

    def event(self) -> Event:
        event: Event = self._module.Event()
        return event

    def close(self) -> None:
        self._module.synchronize(self.device)
        self._graphs.clear()
        self._pool = None
        self._module.empty_cache()
