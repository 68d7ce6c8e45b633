"""Graphs for the CPU, with a device's semantics. They are there to catch faults, not to be fast."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from attnreg._contract.driver import Driver, Graph
from attnreg._graphs.drivers.watch import Watcher, opaque, watch
from attnreg._graphs.tensors import tensors_in
from attnreg._versions import warn_if_untested

R = TypeVar("R")


class RecordedDriver(Driver):
    """Records operators and replays them.

    As on a device, Python does not run again, host arguments and addresses are frozen, and a
    read of a tensor's values during capture raises. Unlike on a device, work also runs once
    while it is being captured.
    """

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._recorder = _Recorder()
        self._watching = contextlib.ExitStack()
        self._pool_bytes = 0

    def begin(self) -> None:
        warn_if_untested("torch", torch.__version__, "the recorded graph driver")
        self._watching.enter_context(watch(self._recorder))

    def end(self, *, run: bool = False) -> Graph:
        self._watching.close()
        recorder, self._recorder = self._recorder, _Recorder()
        graph = recorder.finish()
        self._pool_bytes = max(self._pool_bytes, recorder.peak_bytes())
        return graph

    def pool_bytes(self) -> int:
        """The most that any graph's replay allocates at once."""
        return self._pool_bytes

    def close(self) -> None:
        self._pool_bytes = 0


@dataclass(frozen=True, slots=True)
class _View:
    """A tensor in a block of memory that the graph allocates."""

    block: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    def on(self, memory: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        view = empty.set_(memory, self.offset, self.shape, self.stride)
        view = view.conj() if self.is_conj else view
        return view._neg_view() if self.is_neg else view


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    arguments: Any
    allocates: dict[int, int]
    """Blocks by the place, among the results, of the tensor that brings each."""
    frees: list[int] = field(default_factory=list)


class _Recorder(Watcher):
    """Holds no temporary, so that a graph costs memory only for what outlives its capture."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._last_use: list[int] = []
        self._sizes: list[int] = []

    def call(self, function: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        if function is torch.ops.aten.lift_fresh.default:
            # A literal: each replay needs a copy that no earlier one has changed.
            function = torch.ops.aten.lift_fresh_copy.default
        if _only_views(function):
            return function(*args, **kwargs)
        arguments = _map(self._freeze, (args, kwargs))
        result = function(*args, **kwargs)
        dense = (each for each in tensors_in((args, kwargs)) if each.layout is torch.strided)
        inputs = {id(tensor.untyped_storage()) for tensor in dense}
        allocates = {}
        for place, tensor in enumerate(tensors_in(result)):
            memory = tensor.untyped_storage()
            if id(memory) not in inputs and memory not in self._blocks:
                self._blocks[memory] = allocates[place] = len(self._last_use)
                self._last_use.append(len(self._calls))
                self._sizes.append(memory.nbytes())
        self._calls.append(_Call(function, arguments, allocates))
        return result

    def _freeze(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return value
        block = self._blocks.get(value.untyped_storage())
        if block is None:
            return value.detach()
        self._last_use[block] = len(self._calls)
        place = value.shape, value.stride(), int(value.storage_offset())
        return _View(block, value.dtype, *place, value.is_conj(), value.is_neg())

    def finish(self) -> Graph:
        for block, index in enumerate(self._last_use):
            self._calls[index].frees.append(block)
        survivors = {block: memory for memory, block in self._blocks.items()}
        return RecordedGraph(self._calls, survivors)

    def peak_bytes(self) -> int:
        peak = held = 0
        for call in self._calls:
            held += sum(self._sizes[block] for block in call.allocates.values())
            peak = max(peak, held)
            held -= sum(self._sizes[block] for block in call.frees)
        return peak


@dataclass(frozen=True)
class RecordedGraph:
    """Recorded calls, and the blocks that Python still held when the capture ended."""

    calls: list[_Call]
    survivors: dict[int, torch.UntypedStorage]

    def replay(self) -> None:
        # The recorded calls are those that any autocast of that time had already rewritten.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            opaque(self._run)

    def _run(self) -> None:
        blocks = dict(self.survivors)

        def bind(value: Any) -> Any:
            return value.on(blocks[value.block]) if isinstance(value, _View) else value

        for call in self.calls:
            args, kwargs = _map(bind, call.arguments)
            result = call.function(*args, **kwargs)
            if getattr(call.function, "namespace", None) == "c10d":
                _wait_for_collective(result)
            results = list(tensors_in(result))
            for place, block in call.allocates.items():
                if block in self.survivors:
                    blocks[block].copy_(results[place].untyped_storage())
                else:
                    blocks[block] = results[place].untyped_storage()
            for block in call.frees:
                del blocks[block]


def _only_views(function: Any) -> bool:
    is_aten = getattr(function, "namespace", None) == "aten"
    return is_aten and (function.is_view or torch.Tag.inplace_view in function.tags)


def _wait_for_collective(result: Any) -> None:
    """A collective returns a handle last, and the Python that waited on it does not run again."""
    handle = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(handle).wait()


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([_map(function, item) for item in value])
    return function(value)
