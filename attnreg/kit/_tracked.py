"""Cache memory whose every byte is known, in caches of any size."""

import math
import tempfile
from collections.abc import Sequence

import numpy as np
import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def untouched(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that, on the CPU, takes memory only where it is used. It lies in a sparse file."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, np.uint8, "w+", shape=math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(mapped).view(dtype).view(shape)


class TrackedTensor:
    """One tensor of the cache, with what it holds before a step and must hold after it.

    Args:
        axes: What its leading dimensions count. Together they name a slot.
        ids: The pages or slots to follow. `put` takes places in this list.
        spare: The place of the one slot that padding may write.

    Attributes:
        tolerance: For a state that steps compute, its relative error; `None` if it is exact.
    """

    def __init__(
        self,
        name: str,
        live: torch.Tensor,
        axes: tuple[str, ...],
        ids: Sequence[int],
        spare: tuple[int, ...],
        oracle_device: torch.device,
    ) -> None:
        self.name, self.live, self.dtype = name, live, live.dtype
        self.tolerance: float | None = None
        self._axes, self._spare, self._bytes = axes, spare, live.view(torch.uint8)
        self._ids = torch.tensor(ids, device=live.device)
        self._is_whole = len(ids) == len(live)
        shape = (len(ids), *self._bytes.shape[1:])
        self._before = torch.empty(shape, dtype=torch.uint8, device=oracle_device)
        self._after = torch.empty_like(self._before)

    def clear(self) -> None:
        """All ones: NaN in every dtype, and not the NaN that padding would write over it."""
        self._before.fill_(0xFF)
        self._after.fill_(0xFF)

    def put(self, where: object, before: torch.Tensor, after: torch.Tensor) -> None:
        for shadow, values in ((self._before, before), (self._after, after)):
            self._bits(shadow)[where] = self._bits(values.to(self.dtype))  # type: ignore[index]

    def send(self) -> None:
        if self._is_whole:
            self._bytes.copy_(self._before)
        else:
            self._bytes[self._ids] = self._before.to(self._ids.device)

    def read(self) -> torch.Tensor:
        """The bytes that it now holds, with the spare slot as it was."""
        now = self._bytes.index_select(0, self._ids).to(self._after.device)
        now[self._spare] = self._after[self._spare]
        return now

    def wrong_slot(self) -> tuple[str, bool] | None:
        """The first slot that is wrong, and whether the step should have left it alone."""
        now = self.read()
        if torch.equal(self._bits(now), self._bits(self._after)):
            return None
        wrong = (now != self._after).flatten(len(self._axes)).any(-1)
        if self.tolerance is not None:
            wrong &= ~self._is_near(now, self.tolerance)
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        indices = int(self._ids[at[0]]), *at[1:]
        place = ", ".join(f"{axis} {n}" for axis, n in zip(self._axes, indices, strict=True))
        return f"{self.name} at {place}", torch.equal(self._before[at], self._after[at])

    def _bits(self, values: torch.Tensor) -> torch.Tensor:
        """An integer for each element, so that NaNs and signed zeros are kept and compared."""
        return values.view(_BITS[self.dtype.itemsize])

    def _is_near(self, now: torch.Tensor, tolerance: float) -> torch.Tensor:
        """Where NaN is expected of a slot in use, anything will do."""
        now, after = (each.view(self.dtype).double().flatten(1) for each in (now, self._after))
        errors = (now - after).where(~after.isnan(), 0).norm(dim=1)
        is_near: torch.Tensor = errors <= tolerance * after.nan_to_num().norm(dim=1)
        return is_near & (self._after != 0xFF).flatten(1).any(1)
