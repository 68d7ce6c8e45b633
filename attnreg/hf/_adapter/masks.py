"""Reading which tokens a mask lets a query see. Often only the mask knows of a window."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode


class Reach(NamedTuple):
    """A causal mask, in the terms of `AttentionSpec`."""

    window: int | None
    chunked: bool = False

    def sees(self, query: int, key: int) -> bool:
        if not self.window:
            return key <= query
        first = query - query % self.window if self.chunked else query - self.window + 1
        return first <= key <= query

    def __str__(self) -> str:
        shape = "chunks" if self.chunked else "a window"
        return f"{shape} of {self.window}" if self.window else "no window"


def marked_mask(
    *, q_length: int, mask_function: Any, dtype: Any, device: Any = None, **options: Any
) -> torch.Tensor:
    """Stands in for transformers' mask, and carries its `reach`."""
    with torch.inference_mode(False):  # so that views know their base, and writes are counted
        mask = torch.zeros((1, 1, q_length, q_length), dtype=dtype, device=device)
    vars(mask)["reach"] = _reach(mask_function, options.get("local_size"), mask.device)
    return mask


def marked_source(mask: torch.Tensor) -> torch.Tensor | None:
    """The marked mask of which this is the whole, unchanged. Gemma 4 passes on a full slice."""
    source = mask if mask._base is None else mask._base
    is_intact = "reach" in vars(source) and mask.is_set_to(source) and not source._version
    return source if is_intact else None


def _reach(
    visible: Callable[..., torch.Tensor], window: int | None, device: torch.device
) -> Reach | None:
    span = window or 2**20
    edges = [0, 1, 2, span - 1, span, span + 1, 2 * span - 1, 2 * span]
    key = torch.tensor(edges, device=device)
    with _ClampedLookups():
        seen = visible(key[:1], key[:1], key[:, None], key).expand(len(key), -1).tolist()
    for reach in (Reach(window), Reach(window, chunked=True)):
        if seen == [[reach.sees(q, k) for k in edges] for q in edges]:
            return reach
    return None


class _ClampedLookups(TorchFunctionMode):
    """A mask may look tokens up in a table, such as of images. Far tokens take its last entry."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            if all(isinstance(index, torch.Tensor) for index in indices):
                pairs = zip(indices, table.shape, strict=False)
                return table[tuple(index.clamp(max=size - 1) for index, size in pairs)]
        return func(*args, **(kwargs or {}))
