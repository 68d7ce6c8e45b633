"""Tracing through `eagerly`, whose functions cannot run on fake tensors.

The model is rehearsed at a few sizes. That tells the trace, call by call, what each will return.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from attnreg._errors import CaptureError
from attnreg._graphs.capture import Capture, call_into, name_of, outside_capture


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
        scalars: The booleans and floats among the frozen leaves, by place.
        results: What it returns, with a `Blank` for each tensor.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, results: Any) -> None:
        self.function, self.__qualname__ = function, name_of(function)
        leaves, self._structure = tree_flatten(arguments)
        self.tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.integers = [at for at, leaf in enumerate(leaves) if type(leaf) is int]
        variable = {*self.tensors, *self.integers}
        self._frozen = {at: leaf for at, leaf in enumerate(leaves) if at not in variable}
        self.scalars = {at: leaf for at, leaf in enumerate(leaves) if type(leaf) in (bool, float)}
        self.results = tree_map_only(torch.Tensor, Blank.like, results)
        self.handle = id(self)
        CALLS[self.handle] = self

    def __call__(
        self, tensors: list[torch.Tensor], integers: list[int], outs: list[torch.Tensor]
    ) -> None:
        given = zip([*self.tensors, *self.integers], [*tensors, *integers], strict=True)
        leaves = self._frozen | dict(given)
        args, kwargs = tree_unflatten([leaves[at] for at in sorted(leaves)], self._structure)
        unused = iter(outs)
        targets = tree_map_only(Blank, lambda _: next(unused), tree_leaves(self.results))
        call_into(functools.partial(self.function, *args, **kwargs), targets)

    def generalize(self, rows: Rows, others: Mapping[int, tuple["Call", Rows]]) -> bool:
        """Learn which dimensions grow. False if the calls differ by more than that.

        Each of `others` was made with fewer rows along one axis of `Rows`, under which it is kept.
        """
        leaves = tree_leaves(self.results)
        sizes = [each.fixed.copy() if isinstance(each, Blank) else [] for each in leaves]
        for axis, (other, fewer) in others.items():
            for mine, full, theirs in zip(leaves, sizes, tree_leaves(other.results), strict=False):
                if not (isinstance(mine, Blank) and isinstance(theirs, Blank)):
                    continue
                for dim, (large, small) in enumerate(zip(full, theirs.fixed, strict=False)):
                    mine.rates[dim][axis] = rate = (large - small) // (rows[axis] - fewer[axis])
                    mine.fixed[dim] -= rate * rows[axis]
        return all(
            _same(self._outline(fewer), other._outline(fewer)) for other, fewer in others.values()
        )

    def _outline(self, rows: Rows) -> object:
        def at_rows(blank: Blank) -> object:
            return blank.shape(*rows), blank.dtype, blank.device

        return self.function, self._frozen, tree_map_only(Blank, at_rows, self.results)


CALLS: "weakref.WeakValueDictionary[int, Call]" = weakref.WeakValueDictionary()
"""By handle, since an operator cannot take a function."""


class Rehearsal(Capture):
    """Takes the place of a capture: it notes the calls through `eagerly`, and makes no graph."""

    def __init__(self) -> None:
        self._open, self.piecewise, self._stitched = False, True, True
        self.calls: list[Call] = []

    def eager(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with outside_capture():
            results = function(*args, **kwargs)
        self.calls.append(Call(function, (args, kwargs), results))
        return results

    def layer(self, function: Callable[..., None], out: torch.Tensor, *args: Any) -> None:
        with outside_capture():
            function(out.zero_(), *args)


def rehearse(run: Callable[[Rows], object], rows: Rows) -> list[Call]:
    """The calls that `run(rows)` makes through `eagerly`, for any numbers of rows."""

    def calls_at(rows: Rows) -> list[Call]:
        with Rehearsal() as rehearsal:
            run(rows)
        return rehearsal.calls

    calls, others = calls_at(rows), {}
    for axis, name in enumerate(Rows._fields):
        if calls and rows[axis] > 1:
            fewer = rows._replace(**{name: min(3, rows[axis] - 1)})
            others[axis] = calls_at(fewer), fewer
    alike = all(len(found) == len(calls) for found, _ in others.values())
    for index, call in enumerate(calls):
        if not (
            alike and call.generalize(rows, {a: (c[index], r) for a, (c, r) in others.items()})
        ):
            raise CaptureError(
                f"the call of {name_of(call)} through eagerly changes with the token count, "
                "by more than its tensors, its integers and sizes that are linear in the count"
            )
    return calls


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


def _same(first: Any, second: Any) -> bool:
    """Equality that sees through closures, which are made anew in each forward pass."""
    (firsts, structure), (seconds, other_structure) = tree_flatten(first), tree_flatten(second)
    return structure == other_structure and all(map(_same_leaf, firsts, seconds))


def _same_leaf(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is type(second) and isinstance(first, FunctionType | functools.partial):
        return _same(_parts(first), _parts(second))
    return (first == second) is True


def _parts(function: Any) -> object:
    if isinstance(function, functools.partial):
        return function.func, function.args, function.keywords
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells
