"""Finding the modules that wait for the device, which no graph can hold."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from attnreg._errors import HostReadError
from attnreg._runtime.drivers.watch import forbid_host_reads, opaque
from attnreg.hf._adapter.modules import intercept


def find_host_readers(
    modules: Iterable[nn.Module], run: Callable[[], object], device: torch.device
) -> list[nn.Module]:
    """The innermost of `modules` around each read that `run` makes."""
    readers: dict[nn.Module, None] = {}

    def watch(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except (HostReadError, RuntimeError) as error:
            if not isinstance(error, HostReadError) and "synchronizing CUDA" not in str(error):
                raise
        readers[module] = None
        with _cuda_syncs(device, "default"):
            return opaque(forward, *args, **kwargs)

    # CUDA's own check also sees blocking uploads, and the reads inside an operator.
    guard = _cuda_syncs(device, "error") if device.type == "cuda" else forbid_host_reads()
    with intercept(modules, watch), guard:
        run()
    inner = {part for module in readers for part in module.modules() if part is not module}
    return [module for module in readers if module not in inner]


@contextlib.contextmanager
def _cuda_syncs(device: torch.device, mode: str) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
