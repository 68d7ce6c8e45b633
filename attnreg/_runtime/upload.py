"""Host-to-device copies that neither block nor race."""

import itertools
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from attnreg._runtime.drivers.base import Driver

# How many steps the host may run ahead of the device before it waits.
DEPTH = 4


class Upload:
    """Fills the start of one device buffer, through a ring of pinned buffers.

    A copy reads its source only when the device reaches it, so each source is guarded by an event.
    """

    def __init__(self, target: torch.Tensor, driver: Driver) -> None:
        self._target = target.view(-1).view(torch.uint8)
        self._driver = driver
        sources = [driver.host_buffer(len(self._target)) for _ in range(DEPTH)]
        self._ring = itertools.cycle([(each, each.numpy(), driver.event()) for each in sources])

    def send(self, values: npt.NDArray[Any]) -> None:
        """Queue the bytes of a flat, contiguous array."""
        source, array, copied = next(self._ring)
        size = values.nbytes
        copied.synchronize()
        array[:size] = values.view(np.uint8)
        self._driver.upload(self._target[:size], source[:size], copied)
