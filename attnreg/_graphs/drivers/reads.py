"""Catching code that makes the host wait for a tensor's values, on any device."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from attnreg._errors import HostReadError
from attnreg._graphs.drivers.watch import Watcher, opaque, watch

R = TypeVar("R")


@contextlib.contextmanager
def forbid_host_reads(device: torch.device) -> Iterator[None]:
    """A scope in which a read raises. The error leaves it as a `HostReadError`."""
    try:
        # A device's own check also sees blocking uploads, and the reads inside an operator.
        with _syncs(device, "error") if _reports_syncs(device) else watch(Watcher()):
            yield
    except Exception as error:
        if is_host_read(error) and not isinstance(error, HostReadError):
            raise HostReadError("an operation made the host wait for the device") from error
        raise


def is_host_read(error: Exception) -> bool:
    """Whether an error that was caught inside `forbid_host_reads` is its doing."""
    return isinstance(error, HostReadError) or "called a synchronizing" in str(error)


def with_host_reads(device: torch.device, function: Callable[[], R]) -> R:
    """Make one call to which the scope does not apply."""
    with _syncs(device, "default") if _reports_syncs(device) else contextlib.nullcontext():
        return opaque(function)


def _reports_syncs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "set_sync_debug_mode")


@contextlib.contextmanager
def _syncs(device: torch.device, mode: str) -> Iterator[None]:
    module: Any = torch.get_device_module(device)
    before = module.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        module.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        module.set_sync_debug_mode(before)
