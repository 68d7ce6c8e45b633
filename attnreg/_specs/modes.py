"""Graph modes, graph support levels, and the rule that combines them."""

import enum
from typing import Self

from attnreg._specs.validate import check_count, check_flag, choose


class GraphSupport(enum.IntEnum):
    """Which batches a backend can serve from inside a captured graph. Levels are ordered."""

    NEVER = 0
    """None: its calls stay outside graphs."""
    UNIFORM_SINGLE_TOKEN_DECODE = 1
    """Decodes of one token a request."""
    UNIFORM_BATCH = 2
    """Decodes of any one query length, as in speculative decoding."""
    ALWAYS = 3
    """Any batch, prefills and decodes mixed."""

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    @classmethod
    def for_decode(cls, query_len: int) -> "GraphSupport":
        """The least level that captures decodes of `query_len` tokens a request."""
        return cls.UNIFORM_SINGLE_TOKEN_DECODE if query_len == 1 else cls.UNIFORM_BATCH

    @classmethod
    def parse(cls, level: "GraphSupport | str") -> Self:
        """The level with this name, in any letter case."""
        return level if isinstance(level, cls) else cls[choose("support", level, cls.__members__)]


class GraphMode(enum.StrEnum):
    """Which graphs are captured. A single step runs as `FULL`, `PIECEWISE` or `NONE`."""

    NONE = "NONE"
    """Every step runs eagerly."""
    PIECEWISE = "PIECEWISE"
    """Graphs hold everything but the attention and state layers."""
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    """Decodes replay one graph; other batches run eagerly."""
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"
    """Decodes replay one graph; other batches replay piecewise graphs."""
    FULL = "FULL"
    """Every batch replays one graph."""

    @classmethod
    def parse(cls, mode: "GraphMode | str") -> Self:
        """The mode with this name, in any letter case."""
        return cls[choose("mode", mode, cls.__members__)]

    @property
    def has_decode_graphs(self) -> bool:
        """Whether decodes get full graphs of their own."""
        return self not in (GraphMode.NONE, GraphMode.PIECEWISE)

    @property
    def mixed_mode(self) -> "GraphMode":
        """How batches without a decode graph run."""
        if self is GraphMode.FULL_AND_PIECEWISE:
            return GraphMode.PIECEWISE
        return GraphMode.NONE if self is GraphMode.FULL_DECODE_ONLY else self


def resolve_mode(
    requested: GraphMode | str,
    support: GraphSupport | str,
    *,
    query_len: int = 1,
    piecewise: bool = True,
) -> GraphMode:
    """The mode nearest to `requested` that works.

    Args:
        requested: The mode that the user asked for.
        support: The level of the model's weakest backend.
        query_len: Tokens a request in a decode step: 1 plus the speculative tokens.
        piecewise: Whether piecewise graphs can be captured.
    """
    requested, support = GraphMode.parse(requested), GraphSupport.parse(support)
    check_count("query_len", query_len)
    check_flag("piecewise", piecewise)
    if requested is GraphMode.NONE:
        return requested
    if requested is GraphMode.PIECEWISE or support < GraphSupport.for_decode(query_len):
        return GraphMode.PIECEWISE if piecewise else GraphMode.NONE
    if requested is GraphMode.FULL and support is GraphSupport.ALWAYS:
        return requested
    if requested is GraphMode.FULL_DECODE_ONLY or not piecewise:
        return GraphMode.FULL_DECODE_ONLY
    return GraphMode.FULL_AND_PIECEWISE
