"""A model input's memory on the device, which is filled together with the step's metadata."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy.typing as npt
import torch

from attnreg._metadata.pinned import PinnedRing

Source: TypeAlias = torch.Tensor | npt.NDArray[Any]
"""An input's real rows: a tensor on the device, or an array of their bytes."""


class FirstRows(dict[int, torch.Tensor]):
    """A tensor's first rows, by their number. Making a view takes as long as queueing a copy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __missing__(self, rows: int) -> torch.Tensor:
        if len(self) >= 512:
            self.clear()
        with torch.inference_mode(False):
            view = self[rows] = self.tensor[:rows]
        return view


class InputBuffer:
    """Rows at a fixed address: first the real ones, then padding.

    Attributes:
        by_request: Whether there is a row for each request, and not for each token.
        padding_bits: Eight bytes of padding, for a kernel that copies words; `None` if none may.
    """

    def __init__(self, tensor: torch.Tensor, padding: float, by_request: bool) -> None:
        self.rows, self.padding, self.by_request = FirstRows(tensor), padding, by_request
        self.address, self.row_bytes = tensor.data_ptr(), tensor[0].nbytes
        filled = torch.full((8,), padding, dtype=tensor.dtype, device="cpu")
        # A complex tensor's memory may hold its conjugate.
        self.padding_bits = None if tensor.is_complex() else int(filled.view(torch.int64)[0])

    def fill(self, source: Source, real: int, padded: int, ring: PinnedRing) -> None:
        if isinstance(source, torch.Tensor):
            self.rows[real].copy_(source.detach())
        elif source.size:
            ring.upload(self.rows[real], source)
        if padded > real:  # the model may have written to these rows
            self.rows.tensor[real:padded].fill_(self.padding)


InputValues: TypeAlias = Sequence[tuple[InputBuffer, Source]]
