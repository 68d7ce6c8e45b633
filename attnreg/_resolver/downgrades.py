"""What limits the graph mode, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnreg._resolver.candidates import Candidates
from attnreg._resolver.groups import Downgrade, Group
from attnreg._resolver.sizes import graph_budget
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode, GraphSupport, resolve_mode


@dataclass(frozen=True)
class ModeLimits:
    """The limits that hold whichever backends are chosen.

    Attributes:
        breaks: Places where a piecewise graph would end.
    """

    config: Config
    breaks: int

    def mode_for(self, level: GraphSupport) -> GraphMode:
        """The model's mode when its weakest backend has `level`."""
        level = GraphSupport.NEVER if self.config.uncapturable else level
        return self._mode(level, piecewise=self._piecewise_obstacle() is None)

    def downgrades(
        self, groups: Sequence[Group], candidates: Sequence[Candidates]
    ) -> Iterator[Downgrade]:
        """Every cause of a mode other than the one asked for."""
        config = self.config
        for group, found in zip(groups, candidates, strict=True):
            mode = self._mode(group.served_by.level, piecewise=True)
            if mode != config.mode:
                yield self._blame(group, found, mode)
        if config.uncapturable and config.mode.has_decode_graphs:
            first, *others = config.uncapturable
            parts = f"{first} and {len(others)} more" if others else first
            yield Downgrade(
                GraphMode.PIECEWISE,
                f"{parts} cannot be captured",
                "give that code a form that reads nothing back to the host",
            )
        level = min((group.served_by.level for group in groups), default=GraphSupport.ALWAYS)
        level = GraphSupport.NEVER if config.uncapturable else level
        obstacle = self._piecewise_obstacle()
        if obstacle and self.mode_for(level) != self._mode(level, piecewise=True):
            yield Downgrade(self.mode_for(level), *obstacle)

    def _mode(self, level: GraphSupport, *, piecewise: bool) -> GraphMode:
        config = self.config
        return resolve_mode(config.mode, level, query_len=config.query_len, piecewise=piecewise)

    def _piecewise_obstacle(self) -> tuple[str, str] | None:
        budget = graph_budget(self.config)
        if not self.config.piecewise:
            return "piecewise graphs are switched off", "allow piecewise graphs"
        if not self.breaks:
            return "the model has no attention or state layer to split on", "give its layer specs"
        if budget is not None and self.breaks + 2 > budget:
            return (
                f"one piecewise size takes {self.breaks + 1} graphs, and the device has room "
                f"for {budget} a variant",
                "use fewer layers or variants on each device",
            )
        return None

    def _blame(self, group: Group, found: Candidates, mode: GraphMode) -> Downgrade:
        config, choice = self.config, group.served_by
        needed = GraphSupport.for_decode(config.query_len)
        if config.mode is GraphMode.FULL:
            needed = GraphSupport.ALWAYS
        remedy = f"use a backend that reports {needed.name} for this group"
        if not found.named and all(each.level < needed for each in found.choices):
            remedy += " (none that can serve it here does)"
        if choice.level is GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE and config.speculative_tokens:
            remedy += ", or for full decode graphs set speculative_tokens to 0"
        offer = choice.limit
        reason = (
            f"{group} is served by {offer.backend}, which reports "
            f"{offer.support.level.name}: {offer.support.reason}"
        )
        return Downgrade(mode, reason, remedy, group.index, offer.backend)
