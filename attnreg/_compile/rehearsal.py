"""Learning what a model's calls through `eagerly` return, by running it at a few sizes.

The simpler ways each cost the user something. A graph break would bring Dynamo back into every
step, a trace for each size would multiply the start-up, and declared shapes would make `eagerly`
mean one thing with compiling and another without.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from attnreg._errors import CaptureError
from attnreg._forward.tape import Blank, Call, Rows
from attnreg._graphs.capture import Capture, name_of, outside_capture


def rehearse(run: Callable[[Rows], object], rows: Rows) -> list[Call]:
    """The calls that `run(rows)` makes through `eagerly`, for any numbers of rows."""

    def calls_at(rows: Rows) -> list[Call]:
        with _Rehearsal() as rehearsal:
            run(rows)
        return rehearsal.calls

    calls = calls_at(rows)
    for axis, name in enumerate(Rows._fields):
        if not calls or rows[axis] == 1:
            continue
        fewer = rows._replace(**{name: min(3, rows[axis] - 1)})
        others = calls_at(fewer)
        for index, call in enumerate(calls):
            if len(others) != len(calls) or not _fit(call, rows, others[index], fewer, axis):
                raise CaptureError(
                    f"the call of {name_of(call)} through eagerly changes with the token count, "
                    "by more than its tensors, its integers and sizes that are linear in the count"
                )
    return calls


class _Rehearsal(Capture):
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


def _fit(call: Call, rows: Rows, other: Call, fewer: Rows, axis: int) -> bool:
    """Learn how the results grow along one axis of `Rows`. False if more than that differs."""
    for mine, theirs in zip(tree_leaves(call.results), tree_leaves(other.results), strict=False):
        if isinstance(mine, Blank) and isinstance(theirs, Blank):
            for dim, (large, small) in enumerate(
                zip(mine.shape(*rows), theirs.fixed, strict=False)
            ):
                mine.rates[dim][axis] = rate = (large - small) // (rows[axis] - fewer[axis])
                mine.fixed[dim] -= rate * rows[axis]
    return _same(_outline(call, fewer), _outline(other, fewer))


def _outline(call: Call, rows: Rows) -> object:
    def at_rows(blank: Blank) -> object:
        return blank.shape(*rows), blank.dtype, blank.device

    return call.function, call.frozen, tree_map_only(Blank, at_rows, call.results)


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
