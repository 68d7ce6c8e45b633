"""A padded batch, as a backend sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch


class StepShape(NamedTuple):
    """What a graph freezes. These alone may decide grids, kernels and buffer sizes.

    Attributes:
        tokens: Rows of the query, padding included.
        requests: Requests, padding included.
        decode: Whether every request has `max_query_len` tokens and, if real, a context. In a
            decode no request reads a page that another writes; in other steps one may.
        max_query_len: A bound on query lengths; under a graph, for all replays.
        max_seq_len: A bound on `seq_lens`; under a graph, for all replays.
        captured: Whether the backend's calls are inside a graph.
    """

    tokens: int
    requests: int
    decode: bool
    max_query_len: int
    max_seq_len: int
    captured: bool


class HostLengths(NamedTuple):
    """Host copies of the `StepTensors` of the same names. Read them; never write to them."""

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
        page_starts: `[requests + 1]`: where each request's pages start in `pages`, then the end.
        pages: Kernel page ids, request after request. Entries past the end are stale. A page that
            the engine has freed, having left a window, is replaced with the request's last.
        slots: `[tokens]`: `page * page_size + offset`; for padding, the scratch page's first.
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
        """The pages as a new `[requests, width]` table; a row's spare entries repeat a valid id.

        This is device work, so it belongs in `Backend.derive`.
        """
        starts = self.page_starts
        index = starts[:-1, None] + torch.arange(width, dtype=torch.int32, device=starts.device)
        return self.pages[torch.minimum(index, (starts[1:, None] - 1).clamp(min=0))]


@dataclass(slots=True)
class Step:
    """One KV group's view of one step.

    Under a graph, `forward` and `derive` see the step that was captured, so all but `shape` and
    `device` would be stale there. The hooks see each step afresh.

    Attributes:
        num_requests: Real requests.
        num_tokens: Real tokens.
    """

    shape: StepShape
    num_requests: int
    num_tokens: int
    host: HostLengths
    device: StepTensors
