"""Everything that a model holds, by name."""

from collections.abc import Iterator
from enum import Enum
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo import OptimizedModule

# The first two have no bearing on a forward pass in evaluation mode. The rest are listed by entry.
_SKIPPED = {"training", "generation_config", "_modules", "_parameters", "_buffers"}
_WHOLE = (torch.Tensor, Enum, Logger, type, FunctionType, MethodType, ModuleType)
_CONTAINERS = (dict, list, tuple, set)


def contents(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Its modules, tensors, settings and hooks, however deep in containers and other objects."""
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", model)]
    while pending:
        name, value = pending.pop()
        if not isinstance(value, _CONTAINERS):
            yield name, value
        if id(value) not in seen and (parts := _parts(value)):
            seen.add(id(value))
            prefix = f"{name}." if name else ""
            pending += [
                (f"{prefix}{key}", part)
                for key, part in reversed(parts.items())
                if not isinstance(part, _CONTAINERS) or part  # most are empty tables of hooks
            ]


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set):
        return {repr(each): each for each in value}
    if isinstance(value, OptimizedModule):
        return value._modules
    if isinstance(value, torch.nn.Module):
        own = {key: part for key, part in vars(value).items() if key not in _SKIPPED}
        return {**own, **value._parameters, **value._buffers, **value._modules}
    return None if isinstance(value, _WHOLE) else getattr(value, "__dict__", None)
