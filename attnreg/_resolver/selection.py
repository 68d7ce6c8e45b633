"""Choosing the backends and the page size together, for the best mode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from attnreg._errors import PlanError
from attnreg._resolver.groups import Choice, Rejection, TimedChoice
from attnreg._specs.modes import GraphMode, GraphSupport

DEFAULT_PAGE_SIZE = 16
# A second backend costs a workspace and its warm-up, so it must gain more than noise can.
_COST_OF_A_PAIR = 1.03

ModeRule: TypeAlias = Callable[[GraphSupport], GraphMode]
"""The mode that the model gets when its weakest backend has a level."""


@dataclass(frozen=True)
class Selection:
    """One choice for each group, all at one page size."""

    page_size: int
    choices: tuple[Choice, ...]

    @property
    def level(self) -> GraphSupport:
        return min((choice.level for choice in self.choices), default=GraphSupport.ALWAYS)


def select(
    options: Sequence[Sequence[Choice]], page_size: int | None, mode_for: ModeRule
) -> Selection:
    """The best selection, given each group's options."""
    offered = {
        size
        for choices in options
        for choice in choices
        for offer in choice.offers
        for size in offer.support.page_sizes
    }
    page_sizes = [page_size] if page_size else [DEFAULT_PAGE_SIZE, *sorted(offered)]
    selections = [found for size in page_sizes if (found := _select_at(size, options, mode_for))]
    if not selections:
        raise PlanError(
            f"none of the backends' page sizes {sorted(offered)} suits every group; "
            "give a page_size that is a multiple of one from each"
        )
    return max(selections, key=lambda selection: _merit(selection, mode_for))


def explain_loss(loser: Choice, winner: Choice, page_size: int, mode_for: ModeRule) -> Rejection:
    """Why a backend that could have served a group was not chosen."""
    if not _fits(loser, page_size):
        reason = f"cannot take the plan's pages of {page_size}"
    elif _is_last_resort(loser) and not _is_last_resort(winner):
        reason = "is a last resort"
    elif loser.level < winner.level and mode_for(loser.level) != mode_for(winner.level):
        reason = f"would allow only {mode_for(loser.level)}: {loser.limit.support.reason}"
    elif isinstance(loser, TimedChoice):
        decode, prefill = loser.slowdowns
        reason = (
            f"took {decode:.2f} times the fastest's time in decodes, and {prefill:.2f} in prefills"
        )
    elif isinstance(winner, TimedChoice):
        reason = "was not measured"
    else:
        reason = f"priority {_priority(loser)} against {_priority(winner)}"
    return Rejection(loser.decode.backend, (reason,))


def _select_at(
    page_size: int, options: Sequence[Sequence[Choice]], mode_for: ModeRule
) -> Selection | None:
    usable = []
    for choices in options:
        fitting = [choice for choice in choices if _fits(choice, page_size)]
        if not fitting:
            return None
        usable.append([choice for choice in fitting if not _is_last_resort(choice)] or fitting)
    # The weakest group sets the mode, so the others need to keep only that one.
    best_levels = (max(choice.level for choice in choices) for choices in usable)
    needed = _least_level(min(best_levels, default=GraphSupport.ALWAYS), mode_for)
    chosen = (
        max(
            (choice for choice in choices if choice.level >= needed),
            key=lambda choice: (-_cost(choice), _priority(choice)),
        )
        for choices in usable
    )
    return Selection(page_size, tuple(chosen))


def _merit(selection: Selection, mode_for: ModeRule) -> tuple[float, ...]:
    choices = selection.choices
    liked = [offer.support.page_sizes for choice in choices for offer in choice.offers]
    size, timed = selection.page_size, [c for c in choices if isinstance(c, TimedChoice)]
    return (
        -sum(map(_is_last_resort, choices)),
        _least_level(selection.level, mode_for),
        len(timed),
        -math.prod(map(_cost, timed)),
        sum(map(_priority, choices)),
        -sum(sizes.index(size) if size in sizes else len(sizes) for sizes in liked),
    )


def _least_level(level: GraphSupport, mode_for: ModeRule) -> GraphSupport:
    """The lowest level that gives the same mode as `level`."""
    return min(lower for lower in GraphSupport if mode_for(lower) == mode_for(level))


def _fits(choice: Choice, page_size: int) -> bool:
    return all(offer.support.kernel_page(page_size) for offer in choice.offers)


def _is_last_resort(choice: Choice) -> bool:
    was_fastest = isinstance(choice, TimedChoice) and choice.slowdowns[0] == 1
    return choice.decode.support.last_resort and not was_fastest


def _cost(choice: Choice) -> float:
    if not isinstance(choice, TimedChoice):
        return math.inf
    return math.prod(choice.slowdowns) * _COST_OF_A_PAIR ** (len(choice.offers) - 1)


def _priority(choice: Choice) -> int:
    return choice.decode.support.priority
