"""A padded batch, as a backend sees it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from attnreg._errors import PluginError


class StepShape(NamedTuple):
    """What a graph freezes. These alone may decide grids, kernels and buffer sizes.

    Attributes:
        tokens: Rows of the query, padding included.
        requests: Requests, padding included.
        decode: Whether every request has `max_query_len` tokens and, if real, a context.
        max_query_len: A bound on query lengths; under a graph, for all replays.
        max_seq_len: A bound on `seq_lens`, which no request need reach; under a graph, for all
            replays.
        captured: Whether the backend's calls are inside a graph.
    """

    tokens: int
    requests: int
    decode: bool
    max_query_len: int
    max_seq_len: int
    captured: bool


class HostLengths(NamedTuple):
    """Host copies of the `StepTensors` of the same names, under `Need.HOST_LENGTHS`.

    Read them; never write to them.
    """

    query_starts: npt.NDArray[np.int32]
    seq_lens: npt.NDArray[np.int32]
    page_starts: npt.NDArray[np.int32]
    state_slots: npt.NDArray[np.int32]


class StepTensors(NamedTuple):
    """A step's int32 metadata on the device. For one graph, their addresses never change.

    Real requests come first. In a decode, each padding request has the full query length. In
    other steps the first one owns all spare tokens and the rest have none.

    Attributes:
        counts: `[2]`: the real requests and the real tokens.
        positions: `[tokens]`: each token's position; 0 for padding.
        query_starts: `[requests + 1]`: each request's first token, then `tokens`.
        seq_lens: `[requests]`: lengths with the new tokens. See `Padding` for padding's.
        page_starts: Under `Need.PAGE_LIST`, `[requests + 1]`: where each request's pages start in
            `pages`, then the end. Otherwise empty.
        pages: Under `Need.PAGE_LIST`, kernel page ids, request after request. Entries past the end
            are stale. A page that has left a window is replaced with the request's last.
        slots: `[tokens]`: the slot mapping, `page * page_size + offset`. Padding has the scratch
            page's first slot, so no entry is negative.
        state_slots: `[requests]` in a state group: each one's slot; for padding, a scratch slot.
    """

    counts: torch.Tensor
    positions: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    page_starts: torch.Tensor
    pages: torch.Tensor
    slots: torch.Tensor
    state_slots: torch.Tensor

    def page_table(self, width: int) -> torch.Tensor:
        """`Step.dense_page_table`, made from the page list."""
        starts = self.page_starts
        if not len(starts):
            raise PluginError("the page list needs Need.PAGE_LIST; or use step.dense_page_table")
        index = starts[:-1, None] + torch.arange(width, dtype=torch.int32, device=starts.device)
        return self.pages[torch.minimum(index, (starts[1:, None] - 1).clamp(min=0))]


def _no_tensor() -> torch.Tensor:
    return torch.empty(0, dtype=torch.int32, device="cpu")


@dataclass(slots=True)
class Step:
    """One KV group's view of one step.

    Under a graph, `forward` and `derive` see the step that was captured, so all but `shape` and
    the tensors would be stale there. The hooks see each step afresh.

    Attributes:
        num_requests: Real requests.
        num_tokens: Real tokens.
        host: Only under `Need.HOST_LENGTHS`. Otherwise, reading from it is an error.
        page_table: int32 `[requests, columns]`, the block table, in kernel pages. Only the columns
            in a request's `page_range` may be read. It may be the engine's own tensor, with any
            row stride; then it may lack the rows of `Padding.EMPTY` requests.
        page_range: `[requests, 2]`: the first and last column that the request's new tokens see.
            Earlier pages have left its window, and the engine may have given them away.
        shares_pages: `[requests]`: in a decode, uniform or ragged, nonzero where a request reads a
            page that another writes. Only a kernel that writes and attends in one pass has to care.
        min_query_len: No real request has fewer new tokens.
        has_context: If false, no request has tokens in the cache yet. Under a graph it is true.
        ragged_decode: Each real request has a context and at most `Config.query_len` tokens; under
            a graph, in all replays. It is a mixed step in shape and padding, so a backend may
            ignore this, or use it to choose its decode kernels.
        tree_mask: With `Config.tree_drafts`, int32 `[tokens, ceil(query_len / 32)]`. Bit `j` of a
            row is set if that token sees its request's new token `j`, the window included. It sees
            the context as its entry in `positions` allows, and is stored in the order given. A
            request of more than `Config.query_len` tokens is a chain; its rows, and padding's, are
            stale.
        lookahead: For a spec with `spans`, int32 `[tokens]`: how many of the tokens after it each
            one also sees. They are new tokens of its request, and a decode has none.
    """

    shape: StepShape
    num_requests: int
    num_tokens: int
    host: HostLengths
    device: StepTensors
    page_table: torch.Tensor = field(default_factory=_no_tensor, kw_only=True)
    page_range: torch.Tensor = field(default_factory=_no_tensor, kw_only=True)
    shares_pages: torch.Tensor = field(default_factory=_no_tensor, kw_only=True)
    min_query_len: int = field(default=1, kw_only=True)
    has_context: bool = field(default=True, kw_only=True)
    ragged_decode: bool = field(default=False, kw_only=True)
    tree_mask: torch.Tensor = field(default_factory=_no_tensor, kw_only=True)
    lookahead: torch.Tensor = field(default_factory=_no_tensor, kw_only=True)

    @property
    def slot_mapping(self) -> torch.Tensor:
        """`[tokens]`: where each new token's key and value go. The same as `device.slots`."""
        return self.device.slots

    def dense_page_table(self, width: int, *, from_window: bool = False) -> torch.Tensor:
        """A new `[requests, width]` table, for kernels that read past `page_range` and mask.

        Every entry is a page that the request sees, so what it holds is finite. With
        `from_window`, each row starts at the first such page. This is device work, so it belongs
        in `Backend.derive`.
        """
        table, first = self.page_table, self.page_range[:, :1]
        columns = torch.arange(width, device=table.device) + first * from_window
        rows = torch.arange(len(first), device=table.device).clamp(max=len(table) - 1)
        return table[rows[:, None], visible_columns(columns, self.page_range)]


def visible_columns(columns: torch.Tensor, page_range: torch.Tensor) -> torch.Tensor:
    """The rule for pages that a request does not see: its last page stands in for each of them.

    A kernel's tile may reach into one and weigh it by zero, so it must be finite. A page that was
    given away need not be, and nor need the scratch page, where padding lands.
    """
    first, last = page_range[:, :1], page_range[:, 1:]
    return torch.where((first <= columns) & (columns <= last), columns, last)
