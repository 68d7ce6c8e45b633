"""Capturing one forward pass as a list of graphs and eager calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from attnreg._contract.driver import Driver
from attnreg._errors import CaptureError, StepError


class Capture:
    """A full graph, or piecewise graphs with the calls between them.

    Args:
        stitched: Whether the model is compiled pieces, each of which calls `resume`. If not,
            a graph is open at all times but during eager calls.

    Attributes:
        piecewise: Whether it may be broken.
        program: What a replay calls, in order.
        graphs: How many of those are graphs.
        buffers: Memory that the program uses and does not itself hold on to.
    """

    def __init__(self, driver: Driver, *, piecewise: bool, stitched: bool = False) -> None:
        self._driver, self._stitched = driver, stitched
        self._open = False
        self.piecewise = piecewise
        self.program: list[Callable[[], object]] = []
        self.graphs = 0
        self.buffers: list[torch.Tensor] = []

    def __enter__(self) -> Self:
        if not (self.piecewise and self._stitched):
            self.resume()
        self._token = _current.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        _current.reset(self._token)
        if kind is None:
            self.pause()
        elif self._open:
            # Leave capture mode; a broken capture raises again, and the first error says more.
            with contextlib.suppress(Exception):
                self._driver.end()

    def resume(self) -> None:
        """Start a graph, unless one is open."""
        if not self._open:
            self._driver.begin()
            self._open = True

    def pause(self) -> None:
        """End the open graph, if any. A piece also runs, so that eager calls see real values."""
        if self._open:
            self._open = False
            self.program.append(self._driver.end(run=self.piecewise).replay)
            self.graphs += 1

    def eager(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` between graphs, now and at each replay.

        Its results are copied to fixed addresses, where the next graph finds them.
        """
        if not self.piecewise:
            raise CaptureError(
                f"{name_of(function)} must run eagerly, so it cannot be in a full graph; "
                "name it in Config.uncapturable"
            )
        self.pause()
        driver = self._driver
        with outside_capture():
            results = tree_map_only(torch.Tensor, driver.keep, function(*args, **kwargs))
        args, kwargs, targets = tree_map_only(torch.Tensor, driver.borrow, (args, kwargs, results))
        call = functools.partial(function, *args, **kwargs)
        if results is not None:
            call = functools.partial(call_into, call, tree_leaves(targets))
        self.program.append(call)
        if not self._stitched:
            self.resume()
        return results

    def layer(self, function: Callable[..., None], out: torch.Tensor, *args: Any) -> None:
        """Call a layer between graphs. It fills only the real rows of `out`, so clear the rest."""
        if self._open:
            out.zero_()
        else:
            self.eager(_clear, out)
        self.eager(function, out, *args)

    def keep(self, buffer: torch.Tensor) -> torch.Tensor:
        """A new buffer like `buffer`, for all replays to share. Called between graphs."""
        size = buffer.untyped_storage().nbytes() // buffer.element_size()
        memory = self._driver.keep(buffer.as_strided((size,), (1,)))
        self.buffers.append(self._driver.borrow(memory))
        return memory.as_strided(buffer.shape, buffer.stride())


_current: ContextVar[Capture | None] = ContextVar("attnreg_capture", default=None)


def current_capture() -> Capture | None:
    return _current.get()


def piecewise_capture() -> Capture | None:
    capture = _current.get()
    return capture if capture is not None and capture.piecewise else None


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def call_into(call: functools.partial[Any], targets: list[Any]) -> None:
    """Make the call, and copy the tensors that it returns into `targets`."""
    results = tree_leaves(call())
    if list(map(_frozen_part, results)) != list(map(_frozen_part, targets)):
        raise StepError(
            f"{name_of(call.func)} returned other shapes or host values than at capture, "
            "and the graph that follows it has frozen those"
        )
    for target, result in zip(targets, results, strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(result)


def _frozen_part(value: object) -> object:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _clear(out: torch.Tensor) -> None:
    out.zero_()


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
