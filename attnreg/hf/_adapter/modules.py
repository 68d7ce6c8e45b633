"""Working on a model's modules without touching the model."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from transformers import PreTrainedConfig

from attnreg._runner.verify import row_errors
from attnreg.hf._adapter.contents import contents


def clone(model: nn.Module) -> Any:
    """New modules and configs around the same tensors, in evaluation mode and not compiled."""
    memo: dict[int, Any] = {
        id(each): each for _, each in contents(model) if isinstance(each, torch.Tensor)
    }
    for module in reversed(list(model.modules())):
        if isinstance(module, OptimizedModule):
            memo[id(module)] = copy.deepcopy(module._orig_mod, memo)
    cloned = copy.deepcopy(model, memo)
    for module in cloned.modules():
        # A compiled method is a function, which a copy leaves bound to the original module.
        for name, method in _compiled_methods(module).items():
            setattr(module, name, copy.deepcopy(method, memo))
    return cloned.eval()


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has been applied to any part of it."""
    return any(
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or _compiled_methods(module)
        for module in model.modules()
    )


def _compiled_methods(module: nn.Module) -> dict[str, Callable[..., Any]]:
    functions = {name: each for name, each in vars(module).items() if inspect.isfunction(each)}
    return {
        name: innermost_fn(each)
        for name, each in functions.items()
        if innermost_fn(each) is not each
    }


def set_attention(model: nn.Module, implementation: str) -> None:
    """In each module's config: a layer that was copied, as PEFT copies some, has its own."""
    configs = (vars(module).get("config") for module in model.modules())
    for config in {id(each): each for each in configs}.values():
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = implementation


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
