"""Host-to-device copies that neither block nor race."""

import itertools
from typing import Any, NamedTuple

import numpy.typing as npt
import torch

from attnreg._contract.driver import Driver, Event

# Pinned buffers come in two banks of this many. The host waits when it is a bank or more ahead.
_BANK = 2
# Sizes are rounded up to this many elements, so that growing requests reuse the same views.
_GRAIN = 1024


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


class Pinned(NamedTuple):
    """One pinned buffer of a ring.

    The device reads it only when it reaches the copy. So an event is recorded behind each bank's
    last copy, and waited for before that bank is written again.

    Attributes:
        wait: The event to wait for before writing to it, if any.
        record: The event to record behind the device's use of it, if any.
    """

    memory: torch.Tensor
    wait: Event | None
    record: Event | None


def pinned_ring(target: torch.Tensor, driver: Driver) -> list[Pinned]:
    """Buffers like the flat tensor `target`, to be used in turn."""
    return [
        Pinned(
            driver.host_buffer(target.nbytes).view(target.dtype).zero_(),
            *(event if place == at else None for at in (0, _BANK - 1)),
        )
        for event, place in itertools.product((driver.event(), driver.event()), range(_BANK))
    ]


class Upload:
    """Fills the start of one flat device buffer, through a ring of pinned buffers."""

    def __init__(self, target: torch.Tensor, driver: Driver) -> None:
        self._target, self._driver = FirstRows(target), driver
        ring = pinned_ring(target, driver)
        self._ring = itertools.cycle(
            [(FirstRows(each.memory), each.memory.numpy(), each.wait, each.record) for each in ring]
        )

    def send(self, values: npt.NDArray[Any]) -> None:
        """Queue a flat array of the target's dtype. Stale values may follow it."""
        source, memory, wait, record = next(self._ring)
        if wait is not None:
            wait.synchronize()
        size = len(values)
        memory[:size] = values
        size = -(-size // _GRAIN) * _GRAIN
        self._driver.upload(self._target[size], source[size], record)
