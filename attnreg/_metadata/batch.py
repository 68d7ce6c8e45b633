"""One step's requests: as an engine describes them, and once they have been checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

IntArray: TypeAlias = npt.NDArray[np.integer[Any]]
HostInts: TypeAlias = Sequence[int] | IntArray
Spans: TypeAlias = Sequence[Sequence[tuple[int, int]]]
PageTable: TypeAlias = Sequence[Sequence[int]] | IntArray | torch.Tensor

INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(slots=True)
class Batch:
    """One step's requests, in the order in which their tokens are packed. It may be empty.

    Attributes:
        query_lens: Each request's new tokens, on the host.
        computed_lens: Each request's earlier tokens, on the host.
        page_table: The block table: each request's pages, in order and covering its new tokens
            too. Give one table for all groups, or one for each group index. Lists and arrays are
            checked at once. A tensor is checked by the device, and a later call raises.
        state_slots: Each request's slot, for a model with state layers.
        variant: One of `Config.variants`, or `None` for the plain forward pass.
        no_full_graph: A reason to keep this batch out of full graphs. It is counted.
        rows: On the host, the row of `page_table` that each request uses. A tensor is then not
            copied: the device reads it where it lies, when the step's turn on the stream comes.
        rejected: An integer tensor on the device: how many of each request's `computed_lens` were
            rejected drafts. It is read when the step's turn on the stream comes.
        parents: With `Config.tree_drafts`, for each new token, its parent's index among its
            request's new tokens, or -1. A parent comes before its children. Give them on the host,
            or as a tensor on the device, which is read as `rejected` is. By default, chains.
        spans: For each request, the `(start, end)` positions of its bidirectional spans, such as
            images, with `end` left out. The step must not end inside one.
    """

    query_lens: HostInts
    computed_lens: HostInts
    page_table: PageTable | Mapping[int, PageTable] | None = None
    state_slots: HostInts | None = None
    variant: str | None = None
    no_full_graph: str | None = None
    rows: HostInts | None = None
    rejected: torch.Tensor | None = None
    parents: HostInts | torch.Tensor | None = None
    spans: Spans | None = None


@dataclass(slots=True, kw_only=True)
class PaddedBatch:
    """One step as an engine has padded it and laid it out on the device, for a `GroupRuntime`.

    Real requests come first. The tensors' lengths are the padded sizes.

    Attributes:
        query_starts: On the host, each real request's first token, then the number of real
            tokens. Padding requests, if they are listed, have no tokens.
        seq_lens: `[requests]` on the device: each request's length with its new tokens.
        page_table: `[requests, columns]` int32 on the device: the block table.
        slot_mapping: `[tokens]` on the device: each new token's `page * page_size + offset`, or -1
            for one that is not to be stored, such as padding.
        decode: Whether the step runs as a uniform decode. Each real request must then bring
            `Config.query_len` tokens.
        ragged_decode: Whether it runs as a ragged decode: each real request has a context, and
            brings at most that many. It needs `GroupRuntime.takes_ragged_decodes`.
        host_seq_lens: `seq_lens` on the host. A backend with `Need.HOST_LENGTHS` must have them,
            exact. For any other they are optional, and may be upper bounds.
    """

    query_starts: HostInts
    seq_lens: torch.Tensor
    page_table: torch.Tensor
    slot_mapping: torch.Tensor
    decode: bool = False
    ragged_decode: bool = False
    host_seq_lens: HostInts | None = None


@dataclass(slots=True)
class HostTable:
    """A page table from the host: the ids in use, request after request.

    Attributes:
        starts: Where each request's ids start, then their number.
    """

    ids: IntArray
    starts: IntArray


Table: TypeAlias = torch.Tensor | HostTable | Callable[[], torch.Tensor] | None
"""A group's table: the engine's own, the host's, or a copy from `Driver.hand_over`."""


@dataclass(slots=True)
class Drafts:
    """What makes a step's lengths and positions differ from those that the host has.

    Attributes:
        held: A state layer's `RecurrenceCall.lengths`, if the device is to check that no request
            goes back past the drafts that its slot holds.
        passes: Those of the drafter's loop that the step is in, or 0.
        advance: The passes before this one. Each has added a token.
        host_rejected: `rejected`, once it has been read back for a backend that plans on the host.
    """

    rejected: torch.Tensor | None = None
    parents: torch.Tensor | IntArray | None = None
    held: torch.Tensor | None = None
    passes: int = 0
    advance: int = 0
    host_rejected: IntArray | None = None


class DeviceDrafts(NamedTuple):
    """`Drafts`, where the device can read them."""

    rejected: torch.Tensor | None = None
    parents: torch.Tensor | None = None
    held: torch.Tensor | None = None
    advance: int = 0


@dataclass(slots=True)
class CheckedBatch:
    """A valid batch, and the one verdict on it that dispatcher and backends share.

    Attributes:
        query_starts: Each request's first token, then `tokens`.
        seq_lens: Lengths with the new tokens. They are upper bounds with `device_seq_lens`, or
            with rejected drafts.
        decode: Every request has a context and brings the config's decode length.
        ragged_decode: It would be a decode, but that some request brings fewer drafts.
        has_context: Some request may have tokens in the cache already.
        shares_pages: A host table shows that one request reads a page that another writes.
        tables: By group.
        is_resident: Whether each of those is the engine's own tensor, read where it lies.
        rows: Each request's row in the tables that are the engine's own.
        last_row: The largest of those.
        on_scratch: Whether ids may name the scratch pages.
    """

    requests: int
    tokens: int
    query_starts: IntArray
    seq_lens: IntArray
    min_query_len: int
    max_query_len: int
    max_seq_len: int
    decode: bool
    ragged_decode: bool = False
    has_context: bool = True
    shares_pages: bool = False
    tables: Sequence[Table] = ()
    is_resident: bool = True
    rows: IntArray | None = None
    last_row: int = 0
    state_slots: IntArray | None = None
    on_scratch: bool = False
    device_seq_lens: torch.Tensor | None = None
    slot_mapping: torch.Tensor | None = None
    drafts: Drafts | None = None
    lookahead: IntArray | None = None
