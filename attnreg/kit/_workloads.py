"""The steps that a case runs. Graphs are captured at none of them.

A workload is a function from a `Geometry` to a `Workload`, and a case names the one that it runs.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias, TypeVar

from attnreg.kit._batches import BatchSpec, Limits, Prefix, Request, Values

Queued: TypeAlias = tuple[BatchSpec, ...]
"""Steps that are queued together, with no wait between."""

T = TypeVar("T")

GROWTH_CYCLES = 12

# Numbers that suit only so many of the short steps of `numerics`. Extreme scores rank 64 positions,
# and a scan's chunks may round what a decode must not.
_SHORT_STEPS = {
    Values.EXTREME_SCORES: 3,
    Values.SMALL_VALUES: 2,
    Values.SMALL_WEIGHTS: 2,
    Values.SMALL_UPDATES: 1,
}


@dataclass(frozen=True)
class Geometry:
    """What a case's lengths are chosen around.

    Attributes:
        window: 0 without one.
        is_scan: Whether the layer is a named recurrence, whose kernels work in chunks.
        values: The numbers, other than ordinary ones, that put this layer to the test.
        limits: The largest step that the case may have.
    """

    query_len: int
    page_size: int
    window: int
    is_paged: bool
    is_scan: bool
    values: tuple[Values, ...]
    limits: Limits
    seed: int = 0

    @property
    def edge(self) -> int:
        """The first page edge that leaves room for a context and a query."""
        return self.page_size * -(-max(8, self.query_len + 2) // self.page_size)

    @property
    def far(self) -> int:
        """A length at which whole pages have left a window."""
        return self.edge + max(self.edge, self.window) + 13

    def decode(self, *totals: int) -> BatchSpec:
        query = self.query_len
        return BatchSpec(tuple(Request(query, max(1, total - query)) for total in totals))


@dataclass(frozen=True)
class Workload:
    """Steps in order, and the graphs to capture for them.

    Attributes:
        decode_requests: The sizes of the decode graphs. The largest batch gets one too.
        mixed_tokens: The sizes of the other graphs.
        repeats: Whether each step is run again, and must give the same bits.
    """

    rounds: tuple[Queued, ...]
    decode_requests: tuple[int, ...] = (4,)
    mixed_tokens: tuple[int, ...] = (32,)
    repeats: bool = True

    @classmethod
    def of(
        cls, *steps: BatchSpec | Queued, decode: Sequence[int] = (4,), mixed: Sequence[int] = (32,)
    ) -> Self:
        rounds = tuple(each if isinstance(each, tuple) else (each,) for each in steps)
        return cls(rounds, tuple(decode), tuple(mixed))

    @property
    def batches(self) -> list[BatchSpec]:
        return [batch for queued in self.rounds for batch in queued]

    @property
    def extent(self) -> Limits:
        """The least limits that allow its steps."""
        batches = self.batches
        return Limits(
            max(len(batch.requests) for batch in batches),
            max(sum(batch.query_lens) for batch in batches),
            max(batch.longest for batch in batches),
        )

    def map(self, change: Callable[[BatchSpec], BatchSpec]) -> Self:
        return replace(self, rounds=tuple(tuple(map(change, each)) for each in self.rounds))

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            self.rounds + other.rounds,
            self.decode_requests + other.decode_requests,
            self.mixed_tokens + other.mixed_tokens,
        )


WorkloadFactory: TypeAlias = Callable[[Geometry], Workload]


def mixed(*requests: tuple[int, int]) -> BatchSpec:
    """A step of these `(query, computed)` lengths."""
    return BatchSpec(tuple(Request(*request) for request in requests))


def eagerly(*batches: BatchSpec) -> list[BatchSpec]:
    return [replace(batch, eager=True) for batch in batches]


def brief(g: Geometry) -> Workload:
    """The fewest steps that reach each path."""
    steps = _each_path(g)
    workload = Workload.of(*steps, *eagerly(steps[0], _every_row(g)))
    return replace(workload, repeats=False)


def prompts(g: Geometry) -> Workload:
    """Chunks that are long enough to expand, with and without a past, among short requests."""
    steps = [mixed((70, 0), (1, g.far), (65, 0), (3, 0)), mixed((1, 9), (150, 20), (2, g.edge))]
    if g.limits.max_tokens > 1000:
        steps += [mixed((64, 0), (200, 31), (260, 45), (1, 300), (70, 900))]
    if g.limits.max_tokens > 5000:  # a past of several pieces
        steps += [mixed((700, 9000), (1, 500), (600, 2000))]
    workload = Workload.of(g.decode(g.edge, g.far), *eagerly(*steps), _every_row(g), steps[1])
    return replace(workload, repeats=False)


def edges(g: Geometry) -> Workload:
    """Lengths on both sides of page and window edges, in graphs that change from step to step."""
    edge, far, query = g.edge, g.far, g.query_len
    exact, skewed = mixed((4, 0), (4, 0)), mixed((7, edge - 3), (1, edge))
    shared = replace(mixed((query, 2 * edge), (query, edge - query)), reads_written_page=True)
    steps = [*_each_path(g), exact, skewed, _every_row(g), shared, g.decode(max(67, far + 1))]
    return Workload.of(
        *steps,
        *eagerly(*steps),
        # An eager step larger than any graph, then the smallest graph again.
        mixed((47, 3), (1, far - 1)),
        g.decode(edge + 1),
        *_window_starts(g),
        *_lookalikes(g),
        (steps[0], steps[1], g.decode(2, far)),
        (skewed, _every_row(g), exact),
        decode=(1, 4),
        mixed=(8, 32),
    )


def _each_path(g: Geometry) -> list[BatchSpec]:
    edge, far, page, span = g.edge, g.far, g.page_size, g.window or 2 * g.edge
    return [
        g.decode(edge - 1, edge, edge + 1, far),
        g.decode(span + 1, 1, span),
        BatchSpec(()),
        mixed((27, 0), (1, edge), (3, far - 3)),
        replace(mixed((2, page), (5, max(0, page - 3))), reads_written_page=True),
        *(_chunk_edges(g, 64) if g.is_scan else ()),
        *(_drafts(g) if g.query_len > 1 else ()),
    ]


def _drafts(g: Geometry) -> list[BatchSpec]:
    """Ragged decodes, one of them mostly padding, and each kind of step with rejected drafts."""
    edge, query = g.edge, g.query_len
    ragged = mixed((1, edge - 1), (query, g.far - query), (query - 1, edge), (2, 1))
    steps = [ragged, g.decode(edge, edge + 1), mixed((query, edge - 2), (query + 2, 0))]
    rejects = g.is_paged or g.is_scan  # a mixer's state cannot give drafts back
    steps = [replace(each, rejects=rejects) for each in (*steps, *eagerly(steps[1]))]
    return [ragged, mixed((1, edge)), *steps]


def _every_row(g: Geometry) -> BatchSpec:
    return mixed((1, g.far - 1), (3, 0), (1, 0), (2, g.edge - 1))


def _chunk_edges(g: Geometry, *chunks: int) -> Iterator[BatchSpec]:
    """A scan may leave a request's drafts out of its chunks, which moves their edges."""
    query, drafts = g.query_len, g.query_len - 1
    yield mixed((max(1, drafts - 1), 9), (query + 1, 6), (query, 0), (query + 2, 5))
    for edge in chunks:
        yield mixed((edge - 1, 0), (edge + drafts, 7), (edge + drafts + 1, 2))


def _window_starts(g: Geometry) -> list[BatchSpec]:
    """Decodes whose oldest visible key is a page's last, first and second."""
    total = g.edge + g.window + g.query_len - 1
    return [g.decode(total - 1, total, total + 1)] if g.window else []


def _lookalikes(g: Geometry) -> list[BatchSpec]:
    """Neighbours that a backend which reuses its last plan may take for the same step."""
    short, long, query = g.edge, 4 * g.edge + g.window, g.query_len
    first, grown = g.decode(long, short), g.decode(long + query, short + query)
    shuffled = mixed((5, 0), (2, short))
    ordered = replace(shuffled, in_order=True)
    decodes = [first, first, *(replace(each, in_order=True) for each in (first, first, grown))]
    # Each of these has the table of the one before it, but for one entry.
    moves = [(-2,), (-2, -1), (-2, -1, 0)] * g.is_paged
    decodes += [replace(grown, in_order=True, moved_pages=each) for each in moves]
    decodes.append(g.decode(short + query, long + query))
    others = [ordered, ordered, shuffled, mixed((2, 3), (5, short - 3))]
    return [*decodes, *others, *eagerly(*decodes[:2], decodes[-1], *others[1:])]


def numerics(g: Geometry) -> Workload:
    """Each sort of hard numbers, in short steps and in contexts that kernels split."""
    short = [g.decode(9, 33, 64), mixed((29, 0), (3, 61)), mixed((60, 0), (1, 40))]
    long = [g.decode(4200, 700), mixed((20, 2100), (1, 300))]
    if g.is_scan:
        long = [mixed((200, 7), (1, 300))]
    steps = []
    for values in g.values:
        chosen = (short + long)[: _SHORT_STEPS.get(values)]
        steps += [replace(each, values=values) for each in (*chosen, *eagerly(chosen[0]))]
    return Workload.of(*steps)


def long(g: Geometry) -> Workload:
    """Contexts that kernels split, alone and beside short ones."""
    steps = [g.decode(1024, 1024), g.decode(2040, 8), g.decode(3, g.window + 8200, 700)]
    steps += [mixed((29, 4070), (2, 1)), mixed((130, 2000), (1, 2047))]
    steps += _chunk_edges(g, 128, 256) if g.is_scan else ()
    steps += [mixed((1, 2047), (g.query_len, 700), (2, 1023))] * (g.query_len > 1)
    # Most sizes of part divide one of these, so drafts lie in two parts and the last has one key.
    steps += [g.decode(4096 + 1, 6144 + 1)] * g.is_paged
    steps += [replace(steps[2], values=values) for values in _at_any_length(g)[:1]]
    return Workload.of(*steps, *eagerly(steps[1]), tuple(steps[:2]))


def two_paths(g: Geometry) -> Workload:
    """A decode and a prompt, each long enough for a kernel's choices to show in the last bits."""
    workload = Workload.of(g.decode(4100, 300), mixed((70, 1100)), decode=(2,))
    return replace(workload, repeats=False)


def _at_any_length(g: Geometry) -> list[Values]:
    return [each for each in g.values if each not in _SHORT_STEPS]


def skewed(g: Geometry) -> Workload:
    """One long request among many short ones, and many of middling length."""
    short = [40 + 17 * request for request in range(32)]
    steps = [g.decode(*short[:9], 6000, *short[9:]), g.decode(*range(1500, 2600, 100))]
    return Workload.of(*steps, *eagerly(steps[0]))


def longest(g: Geometry) -> Workload:
    """A context at the limit, for a decode and for a prompt's chunk, and one past 15 bits."""
    limit = g.limits.max_seq_len
    steps = [g.decode(limit), mixed((5, min(limit, 2**15 + 40) - 5), (1, 9))]
    # Too long for a decode kernel, so one pass may have to sum the whole context.
    chunk = min(65, limit - limit // 2)
    steps += [mixed((chunk, limit - chunk))] * g.is_paged
    steps += [replace(steps[0], values=v) for v in g.values if v is Values.LARGE_VALUES]
    return Workload.of(*steps, g.decode(10), decode=(1,), mixed=(8,))


def long_prompt(g: Geometry) -> Workload:
    """One request that fills the largest step."""
    workload = Workload.of(mixed((g.limits.max_tokens, 0)), decode=(1,), mixed=(8,))
    return replace(workload, repeats=False)


def large_steps(g: Geometry) -> Workload:
    """Chunks of prompts on cached pasts, with decodes before, between and after them."""
    decodes = [(g.query_len, 40 + 67 * request) for request in range(6)]
    steps = [
        mixed((512, 0)),
        mixed(*decodes[:3], (257, 1300), decodes[3], (129, 0), (64, 1024), *decodes[4:]),
        mixed((128, 128), (127, 513), (17, 1500), (256, 255), (2, 0), (33, 31), (191, 700)),
        mixed((900, 1100), (1, 2047), (65, 64)),
    ]
    if g.limits.max_tokens >= 8192 and g.is_paged:
        # Several waves of tiles, so that a persistent kernel's programs each take many.
        steps.append(mixed(*((61 + 97 * at % 500, 613 * at % 3000) for at in range(24))))
        steps.append(mixed((4096, 2500), *decodes, (2049, 0), (1500, 4097)))
    graphs = (512, 8192) if len(steps) > 4 else (512,)
    eager = steps[4:] or [mixed((530, 4200))] * g.is_paged  # a past of several parts
    return Workload.of(*steps, *eagerly(steps[1], *eager), mixed=graphs)


def every_offset(g: Geometry) -> Workload:
    """Chunks that start at each place in a tile of keys. At 32 heads, their rows pass 16 bits."""
    step = mixed(*((17, g.window + offset) for offset in range(128)))
    return replace(Workload.of(*eagerly(step), decode=(1,), mixed=(8,)), repeats=False)


def many_tokens(g: Geometry) -> Workload:
    """Short prompts that fill the largest step."""
    step = mixed(*[(64, 0)] * max(1, g.limits.max_tokens // 64))
    return replace(Workload.of(*eagerly(step), decode=(1,), mixed=(8,)), repeats=False)


def many_requests(g: Geometry) -> Workload:
    """The largest batch, then one that leaves most of its graph to padding."""
    most, draw = g.limits.max_seqs, random.Random(g.seed)
    lengths = [draw.randint(2, 40) for _ in range(most)]
    prompts = [(draw.randint(1, 3), draw.choice((0, length))) for length in lengths]
    some = most // 8 + 1
    steps = [g.decode(*lengths), g.decode(*lengths[:some]), mixed(*prompts), mixed(*prompts[:some])]
    workload = Workload.of(*steps, *eagerly(steps[1]), mixed=(3 * some,))
    return replace(workload, repeats=False)


def shared_prefixes(g: Geometry) -> Workload:
    """Requests that list the same pages: in several groups, nested, and apart in the batch."""
    query, page = g.query_len, g.page_size
    if not g.is_paged:
        return Workload(())

    def ending(name: str | None, tokens: int) -> Prefix:
        return Prefix(name, -(-tokens // page) * page)

    system, other = ending("system", 1100), ending("other", 270)
    left, right = (system, ending("left", 1700)), (system, ending("right", 2100))
    # Its first and later pages are the others', and those between are not.
    gapped = (ending("system", 130), ending(None, 400), system)

    def step(*members: tuple[int, int, tuple[Prefix, ...]]) -> BatchSpec:
        return BatchSpec(
            tuple(
                Request(new, own + (path[-1].end if path else 0), path)
                for new, own, path in members
            )
        )

    forest = [(0, left), (37, (other,)), (500, ()), (3, right), (page, left), (1, (other,))]
    forest += [(200, (system,)), (70, right), (9, gapped)]
    nested = step(*((query, own, path) for own, path in forest))
    crowd = step(*((query, 7 * at % 45, (other,)) for at in range(21)))
    pair = step((query, 5, right), (query, 0, right))
    prompts = step((19, 0, left), (query, 30, left), (1, 2, (other,)), (5, 3, (system,)))
    steps = [nested, crowd, pair, pair.unshared(), prompts, replace(pair, frees_pages=False)]
    one_page = (ending("one page", 1),)
    steps.append(step((query, 2 * page, one_page), (query, page + 5, one_page)))
    steps += [step((1, 0, right), (query, 9, right), (2, 40, left), (1, 3, right))] * (query > 1)
    steps += [replace(pair, values=values) for values in _at_any_length(g)[:1]]
    return Workload.of(*steps, *eagerly(nested, prompts), (pair, crowd), decode=(4, 12))


def sweep(g: Geometry) -> Workload:
    """Every length and batch size up to a few tiles, in more replays than a byte can count."""
    decodes = [g.decode(*range(at + 2, 522, 260)) for at in range(260)]
    crowds = [g.decode(*range(9, 9 + count)) for count in range(1, 19)]
    prompts = [mixed((new, 0), (131 - new, new)) for new in range(1, 131, 2)]
    workload = Workload.of(*decodes, *crowds, *prompts, decode=(2, 7, 16), mixed=(136,))
    return replace(workload, repeats=False)


def growing(g: Geometry) -> Workload:
    """Cycles of small steps whose lengths never recur, but for the last two of each.

    They fall, so that a buffer which is as large as the longest so far does not seem to leak.
    """
    steps = []
    for cycle in range(GROWTH_CYCLES, 0, -1):
        for length in (12 * cycle + 8, 12 * cycle + 4, 12 * cycle):
            first, second = (g.decode(length + g.query_len + more, 9) for more in (3, 2))
            prompts = mixed((2, length)), mixed((2 + length // 8, length - length // 8 - 1))
            steps += [first, *eagerly(second), prompts[0], *eagerly(prompts[1])]
        steps += eagerly(g.decode(12), mixed((3, 9)))
    return replace(Workload.of(*steps, decode=(2,), mixed=(8,)), repeats=False)


def drawn(g: Geometry) -> Workload:
    """A few random steps, whose lengths lie near the multiples at which kernels change course."""
    draw = random.Random(g.seed)
    reach = max(draw.choice((150, 300, 600, 600, 2500, 5000)), g.window + g.edge + 40)
    units = [g.page_size, g.window or g.page_size, 16, 64, 256]

    def near_an_edge(most: int) -> int:
        unit = draw.choice([each for each in units if each <= most])
        return max(1, unit * draw.randint(1, most // unit) + draw.choice((-1, 0, 0, 1, 5)))

    def request(new: int, most: int) -> Request:
        length = near_an_edge(most)
        return Request(new, max(1, length - draw.choice((0, new))))

    def decode() -> BatchSpec:
        reaches = [reach, *draw.choices((20, 70, reach // 4), k=draw.randint(0, 4))]
        return BatchSpec(tuple(request(g.query_len, most) for most in _shuffled(draw, reaches)))

    def prompts(tokens: int) -> BatchSpec:
        requests = [request(near_an_edge(tokens), reach), Request(draw.randint(1, 9), 0)]
        requests += [request(draw.randint(1, g.query_len), 70)] * draw.randint(0, 2)
        return BatchSpec(tuple(_shuffled(draw, requests)))

    prefix = (Prefix("shared", near_an_edge(reach)),)
    sharing = [Request(g.query_len, prefix[0].end + draw.randint(0, 40), prefix) for _ in range(3)]
    steps = [decode(), prompts(16), decode(), prompts(70), BatchSpec(tuple(sharing))]
    steps += eagerly(decode())
    if hard := _at_any_length(g):
        steps.append(replace(draw.choice(steps[:4]), values=draw.choice(hard)))
    if g.query_len > 1:  # drafts on both sides of a power of two
        steps.append(g.decode(2 ** (reach.bit_length() - 1) + draw.randint(1, g.query_len - 1)))
    return Workload.of(*steps, decode=(draw.randint(1, 4),), mixed=(draw.randint(24, 40),))


def drawn_briefly(g: Geometry) -> Workload:
    """A decode that kernels split, and a prompt of several tiles: one step for each path."""
    draw = random.Random(g.seed)
    decode = g.decode(g.window + draw.randint(520, 1100), draw.randint(2, 70))
    prompt = mixed((draw.randint(130, 330), draw.randint(0, 70)), (g.query_len, 9))
    return replace(Workload.of(decode, *eagerly(prompt), decode=(2,), mixed=(8,)), repeats=False)


DRAWN = (drawn, drawn_briefly)


def _shuffled(draw: random.Random, items: list[T]) -> list[T]:
    return draw.sample(items, len(items))


def edges_and_long(g: Geometry) -> Workload:
    """What each case runs on an accelerator, where steps are cheap and a kernel's build is dear."""
    return edges(g) + long(g) + skewed(g) + large_steps(g) + numerics(g) + shared_prefixes(g)
