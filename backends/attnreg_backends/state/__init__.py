"""State layers in plain torch: a model's own mixer, or a named recurrence."""

from attnreg_backends.state.mixers import StateBackend
from attnreg_backends.state.recurrences import RecurrenceBackend

__all__ = ["RecurrenceBackend", "StateBackend"]
