"""The batches that a case runs, as lengths. Graphs are captured at none of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

LONGEST = 6000


class Request(NamedTuple):
    query: int
    computed: int

    @property
    def total(self) -> int:
        return self.query + self.computed


@dataclass(frozen=True)
class Scene:
    """One step.

    Attributes:
        eager: Whether it is kept out of graphs.
        shared: Whether the first request's first page is the last request's, which is writing it.
        frees: Whether pages that have left the window are -1 in the table.
    """

    requests: tuple[Request, ...]
    eager: bool = False
    shared: bool = False
    frees: bool = True

    @property
    def query_lens(self) -> tuple[int, ...]:
        return tuple(request.query for request in self.requests)

    @property
    def computed_lens(self) -> tuple[int, ...]:
        return tuple(request.computed for request in self.requests)

    def smaller(self) -> Iterator["Scene"]:
        """Simpler scenes, the boldest cuts first."""
        requests = self.requests
        if len(requests) > 1:
            half = len(requests) // 2
            parts = [requests[:half], requests[half:]]
            parts += [requests[:at] + requests[at + 1 :] for at in range(len(requests))]
            yield from (replace(self, requests=part, shared=False) for part in dict.fromkeys(parts))
        if self.shared:
            return
        for at, (query, computed) in enumerate(requests):
            cuts = [Request(query, less) for less in _less(computed, 0)]
            for cut in cuts + [Request(less, computed) for less in _less(query, 1)]:
                yield replace(self, requests=(*requests[:at], cut, *requests[at + 1 :]))


def _less(value: int, least: int) -> list[int]:
    """`least`, then half of the way back to `value` each time."""
    span = value - least
    return [value - (span >> halvings) for halvings in range(span.bit_length())]


@dataclass(frozen=True)
class Script:
    """One case's steps.

    Attributes:
        long: Whether to add contexts long enough for kernels to split.
        brief: Whether to keep to the fewest steps that reach each path.
        chunks: Whether to add prompts that end around the edges of a scan's chunks.
    """

    query_len: int
    page_size: int
    window: int
    long: bool
    brief: bool
    chunks: bool = False

    @staticmethod
    def sizes(long: bool) -> dict[str, Any]:
        """The config's limits on a step."""
        return {"max_seqs": 33, "max_tokens": 1024} if long else {"max_seqs": 4, "max_tokens": 48}

    @property
    def limits(self) -> dict[str, Any]:
        """The config's limits and capture sizes."""
        requests, mixed = ([4], [32]) if self.brief else ([1, 4], [8, 32])
        return {
            **self.sizes(self.long),
            **({"max_tokens": 1024} if self.chunks else {}),
            "page_size": self.page_size,
            "max_seq_len": self._longest,
            "decode_sizes": [count * self.query_len for count in requests],
            "mixed_sizes": [*mixed, 512] if self.long else mixed,
        }

    @property
    def rounds(self) -> list[tuple[Scene, ...]]:
        """The steps in order. Those of one round are queued together, with no wait between."""
        edge, far, page = self._edge, self._far, self.page_size
        span = self.window or 2 * edge
        edges = self._decode(edge - 1, edge, edge + 1, far)
        fewer = self._decode(span + 1, 1, span)
        mixed = _mixed((27, 0), (1, edge), (3, far - 3))
        every_row = _mixed((1, far - 1), (3, 0), (1, 0), (2, edge - 1))
        shared = replace(_mixed((2, page), (5, max(0, page - 3))), shared=True)
        scenes = [edges, fewer, Scene(()), mixed, shared, replace(edges, eager=True)]
        scenes += self._chunk_scenes() if self.chunks else []
        if self.brief:
            return [(scene,) for scene in (*scenes, replace(every_row, eager=True))]

        exact, skewed = _mixed((4, 0), (4, 0)), _mixed((7, edge - 3), (1, edge))
        scenes += [exact, skewed, every_row, self._decode(self._longest)]
        scenes += self._long_scenes() if self.long else []
        scenes += [replace(scene, eager=True) for scene in scenes]
        # An eager step larger than any graph, then the smallest graph again.
        scenes += [_mixed((47, 3), (1, far - 1)), self._decode(edge + 1)]
        overlapping: list[tuple[Scene, ...]] = [(edges, fewer, self._decode(2, far))]
        overlapping.append((skewed, every_row, exact))
        if self.long:
            overlapping.append(tuple(self._long_scenes()[:3]))
        return [*((scene,) for scene in dict.fromkeys(scenes)), *overlapping]

    def _chunk_scenes(self) -> list[Scene]:
        """A scan may leave a request's drafts out of its chunks, which moves their edges."""
        query, drafts = self.query_len, self.query_len - 1
        ragged = _mixed((max(1, drafts - 1), 9), (query + 1, 6), (query, 0), (query + 2, 5))
        edges = [
            _mixed((edge - 1, 0), (edge + drafts, 7), (edge + drafts + 1, 2))
            for edge in ((64, 128, 256) if self.long else (64,))
        ]
        return [ragged, *edges]

    def _long_scenes(self) -> list[Scene]:
        short = [40 + 17 * request for request in range(32)]
        return [
            self._decode(1024, 1024),
            self._decode(2040, 8),
            self._decode(3, 4097, 700),
            self._decode(*short[:9], LONGEST, *short[9:]),
            self._decode(*range(1500, 2600, 100)),
            _mixed((512, 0)),
            _mixed(*((1, length) for length in short[:20]), (300, 2000), (1, 4096), (129, 0)),
            _mixed((33, 3000), (2, 1)),
            _mixed((900, 1500), (1, 2047), (65, 64)),
        ]

    def _decode(self, *totals: int) -> Scene:
        query = self.query_len
        return Scene(tuple(Request(query, max(1, total - query)) for total in totals))

    @property
    def _edge(self) -> int:
        """The first page edge that leaves room for a context and a query."""
        return self.page_size * -(-8 // self.page_size)

    @property
    def _far(self) -> int:
        """A length at which whole pages have left a window."""
        return self._edge + max(self._edge, self.window) + 13

    @property
    def _longest(self) -> int:
        return max(self._far + 1, LONGEST if self.long else 67 + 16 * self.chunks)


def _mixed(*requests: tuple[int, int]) -> Scene:
    return Scene(tuple(Request(*request) for request in requests))
