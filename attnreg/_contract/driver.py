"""The small interface through which the runtime reaches a device's graphs."""

import abc
import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch


class Graph(Protocol):
    """Captured work."""

    def replay(self) -> None:
        """Queue the work again, on the same addresses and with the same host arguments."""


class Event(Protocol):
    """A point in the device's queue that the host can wait for."""

    def synchronize(self) -> None:
        """Wait until the device has passed the point; return at once if there is none."""


class Driver(abc.ABC):
    """Captures graphs into one memory pool. The defaults suit a device with no queue.

    Attributes:
        device: Where tensors live.
    """

    device: torch.device

    @abc.abstractmethod
    def begin(self) -> None:
        """Start capturing a graph. Called only inside `capturing`."""

    @abc.abstractmethod
    def end(self, *, run: bool = False) -> Graph:
        """Finish the graph. With `run`, its results are there for the code that follows."""

    def capturing(self) -> AbstractContextManager[object]:
        """The scope of all warm-up and capture."""
        return contextlib.nullcontext()

    def on_device(self) -> AbstractContextManager[object]:
        """A scope in which `device` is the current one."""
        return contextlib.nullcontext()

    def start_step(self) -> None:  # noqa: B027
        """Order what follows after the last step, on whichever stream that ran."""

    def hand_over(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A call that gives `tensor` once it is safe to use on the stream of a later step."""
        return lambda: tensor

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of `tensor`'s addresses that need not keep them reserved in the pool."""
        return tensor.detach()

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of `tensor` at an address that graphs may use. Called between graphs."""
        return tensor.clone()

    def host_buffer(self, size: int) -> torch.Tensor:
        """Host bytes that `upload` can read without blocking."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def upload(self, target: torch.Tensor, source: torch.Tensor, copied: Event | None) -> None:
        """Queue a copy from a `host_buffer`, and record any event `copied` behind it."""
        target.copy_(source)

    def record(self, event: Event) -> None:
        """Record an event behind all that the step has queued."""
        self.upload(
            torch.empty(0, dtype=torch.uint8, device=self.device), self.host_buffer(0), event
        )

    def event(self) -> Event:
        """A new event."""
        return _PastEvent()

    def pool_bytes(self) -> int:
        """The memory that the graphs' pool holds, or 0 if the device does not say."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Wait for the device and release the pool. A later capture starts a new one."""


class _PastEvent:
    def synchronize(self) -> None:
        pass
