"""What the model's calls need while Dynamo traces them.

A function that goes through `eagerly` cannot run on fake tensors, and comes with no schema. So the
trace plays back the calls of a rehearsal (`_compile/rehearsal.py`), which say what each returns.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from attnreg._errors import CaptureError
from attnreg._graphs.capture import call_into, name_of


class Rows(NamedTuple):
    """The two sizes that change from step to step, padding included."""

    tokens: int
    requests: int


@dataclass
class Blank:
    """A tensor that a call returns. Each dimension is `fixed`, plus its `rates` times the rows."""

    fixed: list[int]
    rates: list[list[int]]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "Blank":
        return cls(list(tensor.shape), [[0, 0] for _ in tensor.shape], tensor.dtype, tensor.device)

    def shape(self, tokens: int, requests: int) -> list[int]:
        sizes = zip(self.fixed, self.rates, strict=True)
        return [a + b * tokens + (c and c * requests) for a, (b, c) in sizes]


class Call:
    """One call through `eagerly`. Tensors and integers come with each step; the rest is frozen.

    Attributes:
        tensors: Where the tensors lie among the arguments' leaves.
        integers: Likewise.
        frozen: The other leaves, by place.
        scalars: The booleans and floats among those.
        results: What it returns, with a `Blank` for each tensor.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, results: Any) -> None:
        self.function, self.__qualname__ = function, name_of(function)
        leaves, self._structure = tree_flatten(arguments)
        self.tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.integers = [at for at, leaf in enumerate(leaves) if type(leaf) is int]
        variable = {*self.tensors, *self.integers}
        self.frozen = {at: leaf for at, leaf in enumerate(leaves) if at not in variable}
        self.scalars = {at: leaf for at, leaf in enumerate(leaves) if type(leaf) in (bool, float)}
        self.results = tree_map_only(torch.Tensor, Blank.like, results)
        self.handle = id(self)
        CALLS[self.handle] = self

    def __call__(
        self, tensors: list[torch.Tensor], integers: list[int], outs: list[torch.Tensor]
    ) -> None:
        given = zip([*self.tensors, *self.integers], [*tensors, *integers], strict=True)
        leaves = self.frozen | dict(given)
        args, kwargs = tree_unflatten([leaves[at] for at in sorted(leaves)], self._structure)
        unused = iter(outs)
        targets = tree_map_only(Blank, lambda _: next(unused), tree_leaves(self.results))
        call_into(functools.partial(self.function, *args, **kwargs), targets)


CALLS: "weakref.WeakValueDictionary[int, Call]" = weakref.WeakValueDictionary()
"""By handle, since an operator cannot take a function."""


class Tape:
    """The rehearsed calls, for the trace in progress. Dynamo cannot follow a context variable.

    Attributes:
        last_tokens: The trace's input that `attnreg.last_tokens` selects by.
        per_request: The tensors that the traced code has marked.
    """

    def __init__(self) -> None:
        self.calls: Sequence[Call] | None = None
        self.played = self.tokens = self.requests = 0
        self.last_tokens: torch.Tensor | None = None
        self.per_request: list[torch.Tensor] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def playing(self, calls: Sequence[Call]) -> Iterator[None]:
        with self._lock:
            self.calls, self.played = calls, 0
            try:
                yield
            finally:
                self.calls, self.last_tokens, self.per_request = None, None, []

    def trace_call(self, arguments: Any) -> Any:
        """Put the next call into the graph. Dynamo runs this."""
        assert self.calls is not None
        call, leaves, outs = self.calls[self.played], tree_leaves(arguments), []
        self.played += 1
        for at, rehearsed in call.scalars.items():
            # It may follow from the token count. Branching on it leaves a guard that says so.
            if 1 * leaves[at] != 1 * rehearsed:  # a symbolic boolean compares only as a number
                raise CaptureError("a value passed through eagerly differs from its rehearsal")

        def allocate(leaf: Any) -> Any:
            if not isinstance(leaf, Blank):
                return leaf
            shape = leaf.shape(self.tokens, self.requests)
            outs.append(torch.empty(shape, dtype=leaf.dtype, device=leaf.device))
            return outs[-1]

        results = tree_map(allocate, call.results)
        tensors, integers = [leaves[i] for i in call.tensors], [leaves[i] for i in call.integers]
        torch.ops.attnreg.eagerly(call.handle, tensors, integers, outs)
        return results


TAPE = Tape()
