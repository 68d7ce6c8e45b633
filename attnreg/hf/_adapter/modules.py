"""Working on a model's modules without touching the model."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from attnreg._runner.verify import row_errors


def clone(model: nn.Module) -> Any:
    """New modules and configs, in evaluation mode, around the same parameters and buffers."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in tensors(model)}
    return copy.deepcopy(model, shared).eval()


def tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


@contextlib.contextmanager
def intercept(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each module's calls to `handler(module, forward, *args, **kwargs)`."""
    own = {module: vars(module).get("forward") for module in modules}
    for module in own:
        module.forward = functools.update_wrapper(
            functools.partial(handler, module, module.forward), module.forward, updated=()
        )
    try:
        yield
    finally:
        for module, forward in own.items():
            del module.forward
            if forward is not None:
                module.forward = forward


def row_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The median of the rows' relative errors, which one token's change of expert cannot move."""
    return row_errors(actual, expected).median()
