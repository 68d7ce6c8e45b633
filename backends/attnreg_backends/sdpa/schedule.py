"""Cutting a step into kernel calls. This is host work, done once for all layers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnreg import AttentionSpec
from attnreg_backends.sdpa import sizes as limits
from attnreg_backends.sdpa.sizes import Sizes


class Keys(NamedTuple):
    """A request's positions from `first` up to `end`."""

    request: int
    first: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.first

    def pages(self, page_size: int) -> int:
        return (self.end - 1) // page_size - self.first // page_size + 1


class Part(NamedTuple):
    """Rows of the query, and all the keys that they see. They are the last of those keys."""

    rows: range
    keys: Keys


class Call(NamedTuple):
    """One run of a kernel, with keys for each of its task's parts."""

    keys: Sequence[Keys]
    causal: bool = True
    cudnn: bool = False


class Task(NamedTuple):
    """Either several parts in one call, or one part in calls whose results are merged.

    Attributes:
        padded: The rows that cuDNN is given, or 0 if it has none of the calls.
    """

    parts: Sequence[Part]
    calls: Sequence[Call]
    padded: int = 0


def schedule(
    query_starts: Sequence[int],
    seq_lens: Sequence[int],
    spec: AttentionSpec,
    sizes: Sizes,
    page_size: int,
) -> list[Task]:
    tasks, single_tokens, others = [], list[Part](), list[Part]()
    for request, seq_len in enumerate(seq_lens):
        rows = range(query_starts[request], query_starts[request + 1])
        for part in _parts(request, rows, seq_len, spec):
            if task := _own_task(part, spec, sizes):
                tasks.append(task)
            else:
                # FlashAttention shares keys between heads, and splits long contexts, only in a
                # call where every request has one token.
                (single_tokens if len(part.rows) == 1 else others).append(part)
    for parts in (single_tokens, others):
        tasks += _packed(parts, sizes.rows // page_size, page_size)
    return tasks


def _parts(request: int, rows: range, seq_len: int, spec: AttentionSpec) -> Iterator[Part]:
    """A request's new tokens, cut where there are too many and where a chunk ends."""
    position, window = seq_len - len(rows), spec.window
    while rows:
        count, first = min(len(rows), limits.MOST_QUERIES), 0
        if window and spec.chunked:
            first = position - position % window
            count = min(count, first + window - position)
        elif window:
            first = max(0, position + 1 - window)
        yield Part(rows[:count], Keys(request, first, position + count))
        rows, position = rows[count:], position + count


def _own_task(part: Part, spec: AttentionSpec, sizes: Sizes) -> Task | None:
    """The calls of a part that cuDNN can help with, or that has too many keys for one."""
    (request, first, end), count = part.keys, len(part.rows)
    is_long = bool(sizes.queries) and count >= sizes.queries[0]
    if (not is_long and end - first <= sizes.room) or end - first > (spec.window or end):
        return None
    calls, new = [], end - count
    for block in sizes.key_blocks if is_long else ():
        while first + block <= new:
            calls.append(Call([Keys(request, first, first + block)], causal=False, cudnn=True))
            first += block
    while end - first > sizes.room:
        block = min(sizes.room, new - first)
        calls.append(Call([Keys(request, first, first + block)], causal=False))
        first += block
    # cuDNN's causal mask starts at the first key, so it can take no earlier ones with the new.
    calls.append(Call([Keys(request, first, end)], cudnn=is_long and first == new))
    if any(call.cudnn for call in calls):
        return Task([part], calls, next(size for size in sizes.queries if size >= count))
    return Task([part], calls) if len(calls) > 1 else None


def _packed(parts: Sequence[Part], pages: int, page_size: int) -> list[Task]:
    """As few calls, in order, as will each fit so many pages."""
    rounds, free = list[list[Part]](), 0
    for part in parts:
        needed = part.keys.pages(page_size)
        if needed > free:
            rounds.append([])
            free = pages
        rounds[-1].append(part)
        free -= needed
    return [Task(each, [Call([part.keys for part in each])]) for each in rounds]
