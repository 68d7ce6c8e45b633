"""A step in outline, and the ways to make it smaller."""

import enum
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self


class Values(enum.StrEnum):
    """The numbers that a step computes with. Each name completes the words "a step with"."""

    PLAIN = "ordinary values"
    LARGE_SCORES = "scores in the hundreds"
    EXTREME_SCORES = "scores in the tens of thousands"
    LARGE_VALUES = "large values of one sign"
    SMALL_VALUES = "values that fp8 holds as subnormal numbers"
    SMALL_WEIGHTS = "a first key that outweighs each other one 3,000 times"
    OUT_OF_RANGE = "keys and values beyond the cache's range"
    EXTREME_GATES = "huge time steps and inputs, and keys of zero"
    SMALL_UPDATES = "updates far smaller than the state"


class Prefix(NamedTuple):
    """The whole pages up to token `end` are those of every request that gives the same `name`.

    It starts where the request's previous prefix ends. With no name, the pages are its own.
    """

    name: str | None
    end: int


class Request(NamedTuple):
    query: int
    computed: int
    prefixes: tuple[Prefix, ...] = ()

    @property
    def total(self) -> int:
        return self.query + self.computed

    def parents(self, tree_size: int) -> list[int]:
        """A tree that follows from its lengths, or if it has more than `tree_size`, a chain."""
        if self.query > tree_size:
            return list(range(-1, self.query - 1))
        draw = random.Random(self.query * 2**32 + self.computed)
        # Token 2 is never token 1's child, so that no tree of three or more is a chain.
        return [draw.randint(max(-1, at - 4), at - 1 - (at == 2)) for at in range(self.query)]


class Limits(NamedTuple):
    """Bounds on a step, under the names that `Config` gives them."""

    max_seqs: int
    max_tokens: int
    max_seq_len: int


@dataclass(frozen=True)
class BatchSpec:
    """One step's requests, and how their pages and numbers are chosen.

    Attributes:
        eager: Whether it is kept out of graphs.
        reads_written_page: Whether the first request's first pages are the last request's, which
            is still writing them.
        frees_pages: Whether pages that have left the window are -1 in the table.
        in_order: Whether pages and slots count up from 0, as in an engine that has just started.
        moved_pages: Columns of the first request's row that then get another page, as by a copy.
        rejects: Whether the host's lengths are too long, and `Batch.rejected` corrects them.
    """

    requests: tuple[Request, ...]
    values: Values = Values.PLAIN
    eager: bool = False
    reads_written_page: bool = False
    frees_pages: bool = True
    in_order: bool = False
    moved_pages: tuple[int, ...] = ()
    rejects: bool = False

    @property
    def query_lens(self) -> tuple[int, ...]:
        return tuple(request.query for request in self.requests)

    @property
    def computed_lens(self) -> tuple[int, ...]:
        return tuple(request.computed for request in self.requests)

    @property
    def longest(self) -> int:
        return max((request.total for request in self.requests), default=0)

    @property
    def shares_prefixes(self) -> bool:
        return any(request.prefixes for request in self.requests)

    def traits(self) -> Iterator[str]:
        """What its lengths do not tell, in words."""
        if self.values is not Values.PLAIN:
            yield self.values
        if self.reads_written_page:
            yield "a page that the first request reads and the last writes"
        if self.shares_prefixes:
            ends = sorted({each.end for request in self.requests for each in request.prefixes})
            yield f"shared prefixes that end at {', '.join(map(str, ends))}"
        if self.in_order:
            yield "ids that count up from 0"
        if self.rejects:
            yield "drafts that the device rejects"

    def unshared(self) -> Self:
        requests = tuple(Request(each.query, each.computed) for each in self.requests)
        return replace(self, requests=requests, reads_written_page=False)

    def within(self, limits: Limits, query_len: int) -> Self:
        """The same step, scaled down to fit. Requests that decode still do."""
        requests = self.requests[: min(limits.max_seqs, limits.max_tokens // query_len)]
        longest_query = max(query_len, limits.max_seq_len - 1)
        queries = [min(each.query, longest_query) for each in requests]
        base = [min(query, query_len) for query in queries]
        if (excess := sum(queries) - sum(base)) > (room := limits.max_tokens - sum(base)):
            queries = [b + (q - b) * room // excess for q, b in zip(queries, base, strict=True)]
        pairs = list(zip(queries, requests, strict=True))
        fitting = (((limits.max_seq_len - q), r.computed) for q, r in pairs if r.computed)
        keep, of = min([(1, 1), *fitting], key=lambda ratio: ratio[0] / ratio[1])
        scaled = tuple(
            Request(
                query,
                computed and min(max(1, computed * keep // of), limits.max_seq_len - query),
                tuple(Prefix(name, end * keep // of) for name, end in prefixes),
            )
            for query, (_, computed, prefixes) in pairs
        )
        return replace(self, requests=scaled)

    def smaller(self) -> Iterator[Self]:
        """Simpler steps, the boldest cuts first."""
        requests = self.requests
        parts = [requests[:count] for count in _less(len(requests), 1)]
        parts[1:1] = [requests[len(requests) // 2 :]] * (len(requests) > 1)
        if 1 < len(requests) <= _FEW:
            parts += [requests[:at] + requests[at + 1 :] for at in range(len(requests))]
        for part in dict.fromkeys(parts):
            yield replace(self, requests=part, reads_written_page=False)
        if self.reads_written_page or len(requests) > _FEW:
            return
        for at, request in enumerate(requests):
            cuts = [request._replace(computed=less) for less in _less(request.computed, 0)]
            for cut in cuts + [request._replace(query=less) for less in _less(request.query, 1)]:
                yield replace(self, requests=(*requests[:at], cut, *requests[at + 1 :]))


_FEW = 8
"""Up to so many requests are worth cutting one by one."""


def _less(value: int, least: int) -> list[int]:
    """`least`, then half of the way back to `value` each time."""
    span = max(0, value - least)
    return [value - (span >> halvings) for halvings in range(span.bit_length())]
