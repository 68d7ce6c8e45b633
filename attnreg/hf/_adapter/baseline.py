"""One run of the model as transformers runs it: the answer to match, and how the model is built."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.utils.generic import ModelOutput

from attnreg._errors import ModelError
from attnreg.hf._adapter.mixers import StateMixer, state_places
from attnreg.hf._adapter.modules import intercept, set_attention


@dataclass(frozen=True)
class Baseline:
    """What a short prompt shows.

    Attributes:
        logits: `[tokens, vocabulary]`, under eager attention.
        body: The part of the model that makes the hidden states.
        output_type: What it returns them in.
        mixers: The modules that keep a state.
        hidden: `[1, 2, width]`: two tokens to try parts of the model on.
    """

    logits: torch.Tensor
    body: nn.Module
    output_type: type
    mixers: dict[nn.Module, StateMixer]
    hidden: torch.Tensor


def run_baseline(model: Any, token_ids: torch.Tensor) -> Baseline:
    bodies: list[tuple[nn.Module, Any]] = []
    mixers: dict[nn.Module, StateMixer] = {}

    def watch(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, ModelOutput) and "last_hidden_state" in output:
            bodies.append((module, output))
        layer = vars(module).get("layer_idx")
        # Inner modules return first, so the first to return with a state in the cache made it.
        if isinstance(layer, int) and all(mixer.layer != layer for mixer in mixers.values()):
            names = inspect.signature(forward).parameters if args[1:] else ()
            for keyword, value in (*zip(names, args, strict=False), *kwargs.items()):
                if isinstance(value, Cache) and state_places(value, layer):
                    if not isinstance(output, torch.Tensor):
                        raise ModelError(
                            f"{type(module).__name__} keeps a state and returns several values; "
                            "a state layer must return one tensor, of its input's shape"
                        )
                    mixers[module] = StateMixer(forward, value, keyword, layer)
        return output

    set_attention(model, "eager")
    parts = [module for module in model.modules() if module is not model and module._modules]
    with intercept(parts, watch):
        logits = model(input_ids=token_ids[None], use_cache=True, return_dict=True).logits
    if not bodies:
        raise ModelError("no part of it returns a last_hidden_state to take the logits from")
    body, output = bodies[-1]
    return Baseline(logits[0], body, type(output), mixers, output.last_hidden_state[:, :2])
