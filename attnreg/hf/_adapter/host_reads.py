"""Finding the code that waits for the device, which no graph can hold."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from attnreg._errors import HostReadError
from attnreg._runtime.drivers.watch import forbid_host_reads, opaque
from attnreg.hf._adapter.modules import intercept


def reads_host(run: Callable[[], object], device: torch.device) -> bool:
    try:
        with _forbidden(device):
            run()
    except Exception as error:
        if not _is_read(error):
            raise
        return True
    return False


def find_host_readers(
    root: nn.Module, run: Callable[[], object], tokens: int, device: torch.device
) -> list[nn.Module]:
    """Around each read that `run` makes, the smallest module whose results a graph can take."""
    readers: dict[nn.Module, None] = {}

    def watch(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            if not _is_read(error):
                raise
            with _cuda_syncs(device, "default"):
                result = opaque(forward, *args, **kwargs)
            if module is not root and not _has_fixed_form(result, tokens):
                raise
        readers[module] = None
        return result

    with intercept(root.modules(), watch), _forbidden(device):
        run()
    inner = {part for module in readers for part in module.modules() if part is not module}
    return [module for module in readers if module not in inner]


def _has_fixed_form(result: object, tokens: int) -> bool:
    """Host values, and sizes other than the batch's, may change from step to step."""
    leaves = (leaf for leaf in tree_leaves(result) if leaf is not None)
    return all(isinstance(leaf, torch.Tensor) and tokens in leaf.shape[:2] for leaf in leaves)


def _forbidden(device: torch.device) -> AbstractContextManager[None]:
    # CUDA's own check also sees blocking uploads, and the reads inside an operator.
    return _cuda_syncs(device, "error") if device.type == "cuda" else forbid_host_reads()


def _is_read(error: Exception) -> bool:
    return isinstance(error, HostReadError) or "synchronizing CUDA operation" in str(error)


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
