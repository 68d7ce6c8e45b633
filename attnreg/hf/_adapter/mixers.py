"""Mamba, convolution and linear-attention modules, run on state that attnreg keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import attnreg
from attnreg._specs.layers import StateSpec
from attnreg._specs.state_tensor import StateTensor


class StateMixer:
    """An `attnreg.Mixer` that calls the module's own code.

    It lends the state to the transformers cache that the module once filled. That cache says that
    there is a past, and a past of zeros is the same as none.

    Args:
        forward: The module's code.
        cache: The cache that it has filled.
        keyword: The name under which it takes the cache.
        layer: Its index in the cache.

    Attributes:
        stepwise: Whether it is given one token at a time.
    """

    def __init__(self, forward: Callable[..., Any], cache: Any, keyword: str, layer: int) -> None:
        self._forward, self._arguments = forward, {keyword: cache}
        self._places = state_places(cache, layer)
        self.layer, self.stepwise = layer, False
        state = [states[index] for states, index in self._places]
        self.spec = StateSpec(tuple(StateTensor(t.shape[1:], str(t.dtype)) for t in state))

    def __call__(self, hidden: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.stepwise and hidden.shape[1] > 1:
            return torch.cat([self(token, state) for token in hidden.split(1, dim=1)], dim=1)
        for (states, index), tensor in zip(self._places, state, strict=True):
            states[index] = tensor
        out: torch.Tensor = self._forward(hidden, **self._arguments)
        for (states, index), tensor in zip(self._places, state, strict=True):
            if states[index] is not tensor:
                tensor.copy_(states[index])
            states[index] = None
        return out

    def new_state(self, device: torch.device) -> list[torch.Tensor]:
        """One request's state before its first token."""
        return [
            torch.zeros((1, *each.shape), dtype=getattr(torch, str(each.dtype)), device=device)
            for each in self.spec.tensors
        ]

    def resumes(self, hidden: torch.Tensor) -> bool:
        """Whether a call on `hidden` reads all of the state. A NaN in each part shows."""
        for index in range(len(self._places)):
            state = self.new_state(hidden.device)
            state[index].fill_(torch.nan)
            if not self(hidden, state).isnan().any():
                return False
        return True


@dataclass(frozen=True)
class RecurrentCall:
    """Takes the place of a mixer module's `forward`."""

    layer: int

    def __call__(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return attnreg.recurrent(hidden_states[0], layer=self.layer)[None]


def state_places(cache: Any, layer: int) -> list[tuple[dict[int, Any], int]]:
    """Where a transformers cache holds one layer's state, if it has any so far."""
    layers = getattr(cache, "layers", ())
    holder = layers[layer] if layer < len(layers) else None
    return [
        (states, index)
        for states in (getattr(holder, name, {}) for name in ("conv_states", "recurrent_states"))
        for index, tensor in states.items()
        if tensor is not None
    ]
