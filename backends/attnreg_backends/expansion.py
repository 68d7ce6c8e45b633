"""Latent attention on expanded heads, for any backend that has a kernel for packed sequences.

A prompt's new tokens attend to each other in one causal call. Its cached past is expanded piece by
piece, and each piece's result is merged in by its log-sum-exp. Other requests stay absorbed.
"""

import abc
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch

from attnreg import (
    AttentionBackend,
    AttentionCall,
    AttentionExtras,
    BackendContext,
    HostLengths,
    KVCache,
    Step,
    UpProjection,
)
from attnreg_backends import expansion_sizes as sizes

Metadata = TypeVar("Metadata")
Ints: TypeAlias = npt.NDArray[np.int32]

Ragged: TypeAlias = Callable[
    [torch.Tensor, Sequence[torch.Tensor], torch.Tensor, torch.Tensor | None], None
]
"""A planned kernel. It takes the query, the expanded heads, the output and any log-sum-exp."""


class Stretch(NamedTuple):
    """Some of one request's tokens."""

    request: int
    start: int
    length: int


@dataclass(frozen=True)
class Run:
    """Neighbouring requests, whose new tokens are expanded together."""

    rows: slice
    attend: Ragged


@dataclass(frozen=True)
class Piece(Run):
    """Neighbouring requests, with some of their cached tokens."""

    pages: torch.Tensor
    offsets: torch.Tensor


@dataclass(frozen=True)
class Rest:
    """The requests that stay absorbed, as a step of their own."""

    rows: slice | torch.Tensor
    step: Step
    metadata: Any


@dataclass(frozen=True)
class Split:
    """One step's work. With `wide_sums`, its pieces are merged in float32."""

    runs: list[Run]
    pieces: list[Piece]
    rest: Rest | None
    wide_sums: bool = False


class Expanding(AttentionBackend[Metadata]):
    """Goes before an absorbed backend among a class's bases. It needs `Need.PREFILL_LENGTHS`.

    Attributes:
        busy_rows: As in `is_worth_expanding`.
        is_warming_up: Whether the step is all padding, and is there to build the kernels.
        most_requests: The most that one call of the kernel may take.
        own_workspace: The part of the workspace that the kernels may use as scratch.
    """

    busy_rows = 0
    is_warming_up = False
    most_requests = sys.maxsize

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config, spec, workspace = context.config, self.spec, context.workspace
        self._piece_tokens, lengths = sizes.piece_tokens(config, spec), sizes.buffers(config, spec)
        start = sizes.buffers_start(config, spec, len(workspace))
        self.own_workspace = workspace[:start]
        *rows, sums, lses = workspace[start : start + sum(lengths)].split(lengths)
        self._latents, self._heads, self._out = (t.view(getattr(torch, config.dtype)) for t in rows)
        self._sums = sums.view(torch.float32)
        self._lse, self._piece_lse = lses.view(torch.float32).chunk(2)
        self._is_planned, self._planned = False, cast(Split | None, None)

    @abc.abstractmethod
    def absorbed_backend(self) -> AttentionBackend[Any]:
        """Another backend, since this one's metadata must stay that of the whole step."""

    @abc.abstractmethod
    def plan_ragged(self, index: int, query_starts: Ints, key_starts: Ints, causal: bool) -> Ragged:
        """Plan a step's call number `index`. No sequence in it is empty."""

    def expand(self, up: UpProjection, latent: torch.Tensor, room: torch.Tensor) -> Sequence[Any]:
        """The heads that a `Ragged` takes, made in the flat buffer `room`."""
        shape = (len(latent), self.spec.num_heads)
        keys = _shaped(room, *shape, self.spec.head_dim)
        values = _shaped(room[keys.numel() :], *shape, self.spec.head_value_dim)
        up.expand(latent, keys, values)
        return keys, values

    def eager(self, step: Step) -> Metadata:
        self._is_planned, self.is_warming_up = False, not step.num_requests
        return super().eager(step)

    def forward_extended(
        self, metadata: Metadata, step: Step, call: AttentionCall, extras: AttentionExtras
    ) -> None:
        up = extras.up_projection
        if up is None:
            super().forward_extended(metadata, step, call, extras)
        elif split := self._split(step):
            if extras.writes:
                self.write(metadata, step, call)
            self._attend_expanded(split, call, up, extras.lse)
            if self.is_warming_up:  # without a past, the kernels may keep no log-sum-exp
                self._attend_expanded(replace(split, pieces=[]), call, up, extras.lse)
            if split.rest:
                self._attend_rest(split.rest, call, extras)
        else:
            run_absorbed(super().forward_extended, metadata, step, call, extras)

    def _attend_expanded(
        self, split: Split, call: AttentionCall, up: UpProjection, lse: torch.Tensor | None
    ) -> None:
        query, out = call.query, call.out
        if lse is None and split.pieces:
            lse = _shaped(self._lse, *out.shape[:2])
        for run in split.runs:
            heads = self.expand(up, call.key[run.rows], self._heads)
            run.attend(
                query[run.rows], heads, out[run.rows], None if lse is None else lse[run.rows]
            )
        if lse is not None and split.pieces:
            sums = _shaped(self._sums, *out.shape).copy_(out) if split.wide_sums else out
            for piece in split.pieces:
                self._add_piece(piece, call, up, sums[piece.rows], lse[piece.rows])
            if split.wide_sums:
                out.copy_(sums)

    def _add_piece(
        self,
        piece: Piece,
        call: AttentionCall,
        up: UpProjection,
        total: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        part, part_lse = _shaped(self._out, *total.shape), _shaped(self._piece_lse, *lse.shape)
        heads = self.expand(up, self._gather(call.cache, piece), self._heads)
        piece.attend(call.query[piece.rows], heads, part, part_lse)
        share = (part_lse - lse).sigmoid_()[..., None]
        # `lerp` would round the share to 16 bits, and lose a small remainder.
        total.mul_(1 - share).addcmul_(part, share)
        torch.logaddexp(lse, part_lse, out=lse)

    def _gather(self, cache: KVCache, piece: Piece) -> torch.Tensor:
        latents = _shaped(self._latents, len(piece.pages), *cache.keys.shape[2:])
        gather, where = torch.ops.aten.index.Tensor_out, [piece.pages, piece.offsets]
        if cache.keys.dtype == latents.dtype:
            gather(cache.keys, where, out=latents)
            return latents
        stored = _shaped(self._heads.view(torch.uint8), *latents.shape)
        gather(cache.keys.view(torch.uint8), where, out=stored)
        return latents.copy_(stored.view(cache.keys.dtype)).mul_(cache.key_scale)

    def _attend_rest(self, rest: Rest, call: AttentionCall, extras: AttentionExtras) -> None:
        rows, lse = rest.rows, extras.lse
        query, key, value, out = (each[rows] for each in call[:4])
        own = AttentionExtras(
            lse=None if lse is None else lse[rows], writes=False, up_projection=extras.up_projection
        )
        part = AttentionCall(query, key, value, out, call.cache, None)
        run_absorbed(self._absorbed.forward_extended, rest.metadata, rest.step, part, own)
        if not isinstance(rows, slice):  # they were copies
            call.out[rows] = out
            if lse is not None and own.lse is not None:
                lse[rows] = own.lse

    @functools.cached_property
    def _absorbed(self) -> AttentionBackend[Any]:
        return self.absorbed_backend()

    def _split(self, step: Step) -> Split | None:
        """A step's first layer plans for all, so a model that absorbs by itself pays nothing."""
        if step.shape.captured:
            return None
        if not self._is_planned:
            self._planned = self._warm_up(step) if self.is_warming_up else self._plan(step)
            self._is_planned = True
        return self._planned

    def _plan(self, step: Step) -> Split | None:
        shape, indexer = step.shape, self.spec.indexer
        is_sparse = indexer and shape.max_seq_len > indexer.top_k
        least = max(sizes.LEAST_TOKENS, self.context.config.query_len + 1)  # drafts may be a tree
        if shape.max_query_len < least or is_sparse:
            return None
        new = np.diff(step.host.query_starts)
        past = step.host.seq_lens - new
        chosen = [
            request
            for request in np.flatnonzero(new >= least).tolist()
            if sizes.is_worth_expanding(
                self.spec, int(new[request]), int(past[request]), self.busy_rows
            )
        ]
        if not chosen:
            return None
        limits = self._piece_tokens, self.most_requests
        fresh, cached = (
            pack([Stretch(request, 0, int(lengths[request])) for request in chosen], *limits)
            for lengths in (new, past)
        )
        runs = [self._run(index, step, each) for index, each in enumerate(fresh)]
        pieces = [self._piece(index, step, each) for index, each in enumerate(cached, len(runs))]
        others = np.setdiff1d(np.arange(shape.requests), chosen)
        rest = self._rest(step, others) if len(others) else None
        wide_sums = sizes.needs_wide_sums(self.context.config, self.spec, int(past[chosen].max()))
        return Split(runs, pieces, rest, wide_sums)

    def _warm_up(self, step: Step) -> Split:
        """A step of nothing but padding builds every kernel, on the scratch page."""
        rows, own = _rows(np.array([0, step.shape.tokens], np.int32), 0, 0)
        slots, size = step.slot_mapping.long(), self.context.page_size
        run = Run(rows, self.plan_ragged(0, own, own, True))
        piece = Piece(rows, self.plan_ragged(1, own, own, False), slots // size, slots % size)
        return Split([run], [piece], Rest(rows, step, self._load_absorbed(step)))

    def _run(self, index: int, step: Step, stretches: Sequence[Stretch]) -> Run:
        rows, own = _rows(step.host.query_starts, stretches[0].request, stretches[-1].request)
        return Run(rows, self.plan_ragged(index, own, own, True))

    def _piece(self, index: int, step: Step, stretches: Sequence[Stretch]) -> Piece:
        size, table = self.context.page_size, step.page_table
        positions = [
            torch.arange(s.start, s.start + s.length, device=table.device) for s in stretches
        ]
        pages = [table[s.request][at // size] for s, at in zip(stretches, positions, strict=True)]
        rows, own = _rows(step.host.query_starts, stretches[0].request, stretches[-1].request)
        attend = self.plan_ragged(index, own, _starts([s.length for s in stretches]), False)
        return Piece(rows, attend, torch.cat(pages).long(), torch.cat(positions) % size)

    def _rest(self, step: Step, requests: npt.NDArray[Any]) -> Rest:
        host, device = step.host, step.device
        new, lengths = np.diff(host.query_starts)[requests], host.seq_lens[requests]
        starts = _starts(new)
        tokens = np.repeat(host.query_starts[requests] - starts[:-1], new) + np.arange(starts[-1])
        own, own_starts, counts, rows = upload(
            self.context, requests, starts, [len(requests), len(tokens)], tokens
        )
        is_run = tokens[-1] - tokens[0] == len(tokens) - 1
        where = slice(int(tokens[0]), int(tokens[-1]) + 1) if is_run else rows.long()
        # Kernels that take a flat page list read only where each request's pages start.
        page_starts = host.page_starts[[*requests, -1]] if len(host.page_starts) else starts[:0]
        rest = replace(
            step,
            shape=step.shape._replace(
                tokens=len(tokens),
                requests=len(requests),
                max_query_len=int(new.max()),
                max_seq_len=int(lengths.max()),
            ),
            num_requests=len(requests),
            num_tokens=len(tokens),
            host=HostLengths(starts, lengths, page_starts, host.state_slots),
            device=device._replace(
                counts=counts,
                positions=device.positions[where],
                query_starts=own_starts,
                seq_lens=device.seq_lens[own],
                slots=device.slots[where],
            ),
            page_table=step.page_table[own],
            page_range=step.page_range[own],
            min_query_len=int(new.min()),
            tree_mask=step.tree_mask[where] if step.tree_mask.numel() else step.tree_mask,
        )
        return Rest(where, rest, self._load_absorbed(rest))

    def _load_absorbed(self, step: Step) -> Any:
        metadata = self._absorbed.eager(step)
        self._absorbed.derive(metadata, step)
        return metadata


def run_absorbed(
    forward: Callable[[Metadata, Step, AttentionCall, AttentionExtras], None],
    metadata: Metadata,
    step: Step,
    call: AttentionCall,
    extras: AttentionExtras,
) -> None:
    """Serve any call with a `forward_extended` that knows only the absorbed form."""
    if (up := extras.up_projection) is None:
        return forward(metadata, step, call, extras)
    out = call.out.new_empty((*call.out.shape[:2], call.value.shape[2]))
    absorbed = call._replace(query=up.absorb(call.query), out=out)
    forward(metadata, step, absorbed, replace(extras, up_projection=None))
    return up.project(out, call.out)


def pack(stretches: Sequence[Stretch], capacity: int, most: int) -> Iterator[list[Stretch]]:
    """Pieces of up to `capacity` tokens, each of up to `most` requests that are neighbours."""
    piece: list[Stretch] = []
    room = capacity
    for request, start, left in stretches:
        while left:
            if piece and not (room and len(piece) < most and piece[-1].request == request - 1):
                yield piece
                piece, room = [], capacity
            piece.append(Stretch(request, start, taken := min(left, room)))
            start, left, room = start + taken, left - taken, room - taken
    if piece:
        yield piece


def upload(context: BackendContext, *lists: npt.ArrayLike) -> list[torch.Tensor]:
    """Lists of integers on the device, in one copy. Each starts at a multiple of 16 bytes."""
    arrays = [np.asarray(each, np.int32) for each in lists]
    padded = [np.pad(each, (0, -len(each) % 4)) for each in arrays]
    packed = torch.from_numpy(np.concatenate(padded)).to(context.driver.device, non_blocking=True)
    parts = packed.split([len(each) for each in padded])
    return [part[: len(array)] for part, array in zip(parts, arrays, strict=True)]


def _rows(starts: Ints, first: int, last: int) -> tuple[slice, Ints]:
    """The rows of a run of requests, and where each starts among them."""
    own = starts[first : last + 2]
    return slice(int(own[0]), int(own[-1])), own - own[0]


def _starts(lengths: npt.ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _shaped(buffer: torch.Tensor, *shape: int) -> torch.Tensor:
    return buffer[: math.prod(shape)].view(shape)
