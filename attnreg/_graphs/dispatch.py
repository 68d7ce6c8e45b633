"""Which graph a batch replays."""

import bisect
import functools
from typing import NamedTuple

from attnreg._resolver.plan import Plan
from attnreg._specs.modes import GraphMode


class GraphKey(NamedTuple):
    """Names one full graph, or one set of piecewise graphs.

    Attributes:
        mode: `FULL` or `PIECEWISE`.
        tokens: The padded size.
        decode: Whether it is a full graph for uniform decodes only.
        variant: One of `Config.variants`, or `None`.
    """

    mode: GraphMode
    tokens: int
    decode: bool
    variant: str | None

    @property
    def ragged(self) -> bool:
        """Whether it is a full graph for ragged decodes only."""
        return isinstance(self, RaggedKey)

    def __str__(self) -> str:
        variant = f", variant {self.variant!r}" if self.variant is not None else ""
        kind = "decode" if self.decode else "ragged decode" if self.ragged else "mixed"
        return f"the {self.mode} {kind} graph of {self.tokens} tokens{variant}"


class RaggedKey(GraphKey):
    """A key has four fields for good, so its type tells it from the mixed graph's of its size."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RaggedKey) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = GraphKey.__hash__


class Route(NamedTuple):
    """How a step runs.

    Attributes:
        key: The graph to replay, or `None` to run eagerly.
        tokens: The padded size.
        reason: Why it is eager, or was kept out of a full graph.
    """

    key: GraphKey | None
    tokens: int
    reason: str | None = None


class Dispatcher:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._variants = (None, *plan.config.variants)
        self._mixed_mode = plan.mode.mixed_mode
        self._decode_routes: dict[tuple[int, bool, str | None], Route] = {}

    @functools.cached_property
    def keys(self) -> list[GraphKey]:
        """Every graph to capture, largest first, so that the others fit in its memory."""
        plan = self._plan
        keys = [
            kind(mode, size, decode, variant)
            for kind, mode, sizes, decode in (
                (GraphKey, GraphMode.FULL, plan.decode_sizes, True),
                (GraphKey, self._mixed_mode, plan.mixed_sizes, False),
                (RaggedKey, GraphMode.FULL, plan.ragged_sizes, False),
            )
            for size in sizes
            for variant in self._variants
        ]
        return sorted(keys, key=lambda key: (-key.tokens, key.decode))

    def dispatch(
        self, tokens: int, decode: bool, ragged: bool, veto: str | None, variant: str | None
    ) -> Route:
        """`veto` is the batch's reason, if it has one, to stay out of full graphs."""
        if (decode or ragged) and not veto:
            if route := self._decode_routes.get((tokens, decode, variant)):
                return route
            if size := _next_size(
                self._plan.decode_sizes if decode else self._plan.ragged_sizes, tokens
            ):
                key = (GraphKey if decode else RaggedKey)(GraphMode.FULL, size, decode, variant)
                route = self._decode_routes[tokens, decode, variant] = Route(key, size)
                return route

        plan, mode = self._plan, self._mixed_mode
        had_decode_graph = (decode and plan.decode_sizes) or (ragged and plan.ragged_sizes)
        had_full_graph = mode is GraphMode.FULL or had_decode_graph
        reason = f"kept out of full graphs: {veto}" if veto and had_full_graph else None
        size = _next_size(plan.mixed_sizes, tokens)
        if size and not (veto and mode is GraphMode.FULL):
            return Route(GraphKey(mode, size, False, variant), size, reason)
        # An empty batch still runs the model, since other ranks may wait in its collectives.
        return Route(None, tokens or plan.config.query_len, reason or self._why_eager())

    def _why_eager(self) -> str:
        plan = self._plan
        if plan.mixed_sizes:
            return f"more tokens than the largest mixed size, {plan.mixed_sizes[-1]}"
        if plan.decode_sizes:
            return f"not a uniform decode, and the mode is {plan.mode}"
        return f"the mode is {plan.mode}"


def _next_size(sizes: tuple[int, ...], tokens: int) -> int | None:
    index = bisect.bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None
