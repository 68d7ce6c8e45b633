"""Tracing through `eagerly`, whose functions cannot run on fake tensors.

The model is rehearsed at two sizes. That tells the trace, call by call, what each will return.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from attnreg._errors import CaptureError
from attnreg._graphs.capture import Capture, call_into, name_of, outside_capture


@dataclass
class Blank:
    """A tensor that a call returns. Each dimension is `fixed + per_token * tokens`."""

    fixed: list[int]
    per_token: list[int]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "Blank":
        return cls(list(tensor.shape), [0] * tensor.dim(), tensor.dtype, tensor.device)

    def allocate(self, tokens: int) -> torch.Tensor:
        shape = [a + b * tokens for a, b in zip(self.fixed, self.per_token, strict=True)]
        return torch.empty(shape, dtype=self.dtype, device=self.device)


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

    def generalize(self, tokens: int, other: "Call", other_tokens: int) -> bool:
        """Learn which dimensions grow, from a call at another size. False if they differ more."""
        for mine, theirs in zip(*map(tree_leaves, (self.results, other.results)), strict=False):
            if isinstance(mine, Blank) and isinstance(theirs, Blank):
                for dim, sizes in enumerate(zip(mine.fixed, theirs.fixed, strict=False)):
                    rate, rest = divmod(sizes[0] - sizes[1], tokens - other_tokens)
                    for blank in (mine, theirs) if not rest else ():
                        blank.fixed[dim], blank.per_token[dim] = sizes[0] - rate * tokens, rate
        return _same(*((each.function, each._frozen, each.results) for each in (self, other)))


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


def rehearse(run: Callable[[int], object], tokens: int) -> list[Call]:
    """The calls that `run(tokens)` makes through `eagerly`, for any number of tokens."""
    with Rehearsal() as first:
        run(tokens)
    if first.calls and tokens > 1:
        few = min(3, tokens - 1)
        with Rehearsal() as second:
            run(few)
        for index, call in enumerate(first.calls):
            alike = len(first.calls) == len(second.calls)
            if not (alike and call.generalize(tokens, second.calls[index], few)):
                raise CaptureError(
                    f"the call of {name_of(call)} through eagerly changes with the token count, "
                    "by more than its tensors, its integers and sizes that are linear in the count"
                )
    return first.calls


class Tape:
    """The rehearsed calls, for the trace in progress. Dynamo cannot follow a context variable."""

    def __init__(self) -> None:
        self.calls: Sequence[Call] | None = None
        self.played = self.tokens = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def playing(self, calls: Sequence[Call]) -> Iterator[None]:
        with self._lock:
            self.calls, self.played = calls, 0
            try:
                yield
            finally:
                self.calls = None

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
            outs.append(leaf.allocate(self.tokens))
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
