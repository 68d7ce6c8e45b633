"""Faults that only the device can see, on their way to an error on the host."""

import enum

import torch

from attnreg._contract.driver import Driver
from attnreg._errors import StepError

# A fault is one 64-bit word, which the device stores whole, so the host never reads half of one.
KIND_SHIFT, GROUP_SHIFT, REQUEST_SHIFT = 57, 42, 24


class Fault(enum.IntEnum):
    """What is wrong with a request. Of several in one place, the highest is reported."""

    SHARED_PAGE = 1
    OTHER_GROUP = 2
    PAGE_TWICE = 3
    SAME_SLOT = 4
    WRONG_SLOT = 5
    BAD_PAGE = 6
    BAD_LENGTH = 7
    BAD_PARENT = 8
    NOT_HELD = 9
    BAD_REJECTED = 10
    BAD_NODE = 11


_PLACE = "column {column} of its page_table row"
_CAUSES = {
    Fault.SHARED_PAGE: f"{_PLACE} has a page that another request writes, which this backend "
    "cannot take in a decode; give that step's table on the host, and it runs as a mixed step",
    Fault.OTHER_GROUP: f"{_PLACE} has a page that another group writes; groups that share memory "
    "need page ids and state slots of their own",
    Fault.PAGE_TWICE: f"{_PLACE} has a page that the row lists twice; has it too few pages?",
    Fault.SAME_SLOT: f"{_PLACE} puts two new tokens in one slot",
    Fault.WRONG_SLOT: f"slot_mapping does not agree with {_PLACE}",
    Fault.BAD_PAGE: f"{_PLACE} has a page id out of range",
    Fault.BAD_LENGTH: "its entry in seq_lens is below its query's length, past max_seq_len or the "
    "page table, or at odds with host_seq_lens",
    Fault.BAD_PARENT: "parents is out of range at its token {column}: a parent is an earlier one "
    "of its new tokens or -1, and only a chain may have more than 1 + speculative_tokens",
    Fault.NOT_HELD: "it has rejected more tokens than its state can take back, which is "
    "speculative_tokens below the greatest length that it has had",
    Fault.BAD_REJECTED: "its entry in rejected is out of range: it must be 0, or positive and "
    "below its computed_lens",
    Fault.BAD_NODE: "the node given to accept is out of range",
}


class FaultLog:
    """A word of pinned memory for each step in flight, which the host reads without waiting.

    Attributes:
        words: Where the device reports.
        pending: Faults that have been found and not yet raised.
    """

    def __init__(self, size: int, driver: Driver) -> None:
        self._driver, self._event = driver, driver.event()
        self.words = driver.host_buffer(8 * size).view(torch.int64).zero_()
        self._steps = [0] * size
        self.pending: list[str] = []
        self._array, self._clear = self.words.numpy(), bytes(8 * size)
        self._word_values = self._array.data

    def start(self, turn: int, step: int) -> None:
        """Give a word to the step of this number. Its last step must have ended."""
        if self._word_values[turn]:
            self._collect()
        self._steps[turn] = step

    def _collect(self) -> None:
        """Take in what the device has reported so far."""
        self.wait()  # or a step that is still running could report the same fault again
        for step, word in sorted(zip(self._steps, self._array.tolist(), strict=True)):
            if word:
                self.pending.append(_describe(step, word))
        self._array.fill(0)

    def wait(self) -> None:
        """Wait until the device has checked every step that was loaded."""
        self._driver.record(self._event)
        self._event.synchronize()

    def raise_any(self) -> None:
        if self._array.tobytes() != self._clear:
            self._collect()
        if self.pending:
            faults, self.pending = self.pending, []
            raise StepError("\n".join(faults))


def _describe(step: int, word: int) -> str:
    kind, word = divmod(word, 1 << KIND_SHIFT)
    group, word = divmod(word, 1 << GROUP_SHIFT)
    request, column = divmod(word, 1 << REQUEST_SHIFT)
    cause = _CAUSES[Fault(kind)].format(column=column)
    where = f" in group {group}" * (kind <= Fault.BAD_LENGTH)  # the others concern every group
    return f"step {step} has no valid result: for request {request}{where}, {cause}"
