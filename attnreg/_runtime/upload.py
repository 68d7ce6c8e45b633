"""Host-to-device copies that neither block nor race."""

import itertools
from typing import Any

import numpy.typing as npt
import torch

from attnreg._runtime.drivers.base import Driver

# How many steps the host may run ahead of the device before it waits.
DEPTH = 4
# Sizes are rounded up to this many bytes, so that growing requests reuse the same views.
_GRAIN = 4096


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


class Upload:
    """Fills the start of one device buffer, through a ring of pinned buffers.

    A copy reads its source only when the device reaches it, so each source is guarded by an event.
    """

    def __init__(self, target: torch.Tensor, driver: Driver) -> None:
        self._target = FirstRows(target.view(-1).view(torch.uint8))
        self._driver = driver
        sources = [driver.host_buffer(target.nbytes) for _ in range(DEPTH)]
        self._ring = itertools.cycle(
            [(FirstRows(each), each.numpy().data, driver.event()) for each in sources]
        )

    def send(self, values: npt.NDArray[Any]) -> None:
        """Queue the bytes of a flat, contiguous array. Stale ones may follow them."""
        source, memory, copied = next(self._ring)
        size = values.nbytes
        copied.synchronize()
        memory[:size] = values.data.cast("B")
        size = -(-size // _GRAIN) * _GRAIN
        self._driver.upload(self._target[size], source[size], copied)
