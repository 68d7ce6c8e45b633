"""Finding the code that waits for the device, which no graph can hold."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from attnreg._errors import HostReadError
from attnreg._graphs.drivers.reads import forbid_host_reads, is_host_read, with_host_reads
from attnreg.hf._adapter.modules import intercept


def reads_host(run: Callable[[], object], device: torch.device) -> bool:
    try:
        with forbid_host_reads(device):
            run()
    except HostReadError:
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
            if not is_host_read(error):
                raise
            result = with_host_reads(device, functools.partial(forward, *args, **kwargs))
            if module is not root and not _has_fixed_form(result, tokens):
                raise
        readers[module] = None
        return result

    with intercept(root.modules(), watch), forbid_host_reads(device):
        run()
    inner = {part for module in readers for part in module.modules() if part is not module}
    return [module for module in readers if module not in inner]


def _has_fixed_form(result: object, tokens: int) -> bool:
    """Host values, and sizes other than the batch's, may change from step to step."""
    leaves = (leaf for leaf in tree_leaves(result) if leaf is not None)
    return all(isinstance(leaf, torch.Tensor) and tokens in leaf.shape[:2] for leaf in leaves)
