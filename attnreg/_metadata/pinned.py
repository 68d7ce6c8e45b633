"""The pinned memory through which a step reaches the device, with no wait and no race."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from attnreg._contract.driver import Driver
from attnreg._graphs.drivers.watch import opaque

BANK_STEPS = 8
TURNS = 2 * BANK_STEPS
# A bank that has staged this many words takes no further step.
_BANK_WORDS = 2**18


class PinnedRing:
    """A message buffer for each step in flight, and room for the host's tables and inputs.

    The device reads a step's memory only when it reaches the step. So the memory comes in two
    banks. An event is recorded behind a bank's steps, and waited for before the bank is reused.

    Attributes:
        messages: The parts of `memory`, by turn.
    """

    def __init__(self, message_words: int, driver: Driver) -> None:
        self.memory = driver.host_buffer(4 * TURNS * message_words).view(torch.int32).zero_()
        self.messages = self.memory.view(TURNS, -1).unbind()
        self._driver = driver
        self._bank, self._other = _Bank(0, driver), _Bank(BANK_STEPS, driver)

    def next_turn(self) -> int:
        """Start a step. The host waits only if it is more than a bank ahead of the device."""
        bank = self._bank
        if bank.steps == BANK_STEPS or bank.staged >= _BANK_WORDS:
            self._driver.record(bank.done)
            self._bank, self._other = self._other, bank
            bank = self._bank
            bank.done.synchronize()
            bank.steps = bank.staged = 0
            bank.outgrown.clear()
        bank.steps += 1
        return bank.first_turn + bank.steps - 1

    def stage(self, values: npt.NDArray[Any]) -> torch.Tensor:
        """A copy of an array, as int32 words, that lasts until this step has run."""
        bank, size = self._bank, values.nbytes
        start, words = bank.staged, -(-size // 4)
        bank.staged = start + words
        if bank.staged > len(bank.bytes) // 4:
            # Enough for a step of twice this size, however full the bank is when it starts.
            bank.grow(_BANK_WORDS + 2 * bank.staged)
        bank.bytes[4 * start : 4 * start + size] = values.ravel().view(np.uint8)
        return bank.words[start : bank.staged]

    def upload(self, target: torch.Tensor, values: npt.NDArray[Any]) -> None:
        """Queue a copy of an array's bytes to a contiguous tensor of that size."""
        source = self.stage(values).view(torch.uint8)[: values.nbytes]
        self._driver.upload(target.view(-1).view(torch.uint8), source, None)


class _Bank:
    def __init__(self, first_turn: int, driver: Driver) -> None:
        self.first_turn, self._driver, self.done = first_turn, driver, driver.event()
        self.steps = self.staged = 0
        self.words = torch.empty(0, dtype=torch.int32, device="cpu")
        self.bytes = np.empty(0, np.uint8)
        self.outgrown: list[torch.Tensor] = []

    def grow(self, words: int) -> None:
        self.outgrown.append(self.words)  # the device may have yet to read it
        with torch.inference_mode(False):
            memory = self._driver.host_buffer(4 * words)
            self.words = memory.view(torch.int32)
            self.bytes = opaque(torch.Tensor.numpy, memory)  # no read of the device
