"""A forward pass with stand-ins for attention and state, which shows what the model asks of them.

Each token is in it twice, at one position but with other neighbours. Attention and state are the
only ways in which tokens may meet, so without them the twins must stay equal.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnreg._errors import ModelError
from attnreg.hf._adapter.masks import marked_mask
from attnreg.hf._adapter.modules import intercept, row_error, set_attention

IMPLEMENTATION = "attnreg_probe"
TWINS = (2, 0, 3, 1)
# Twins go through the same kernels, so they are nearly always equal to the last bit.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class ProbedCall:
    """One call of the attention function. Its tensors are `[1, heads, tokens, dim]`."""

    module: Any
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    options: dict[str, Any]


@dataclass(frozen=True)
class Probe:
    """The calls of the attention function, in order, and the hidden states that came out."""

    calls: list[ProbedCall]
    hidden: torch.Tensor

    def check_tokens_stay_apart(self, names: dict[nn.Module, str]) -> None:
        places = {
            f"before {names[call.module]} attends": torch.cat(
                [each[0].transpose(0, 1).flatten(1) for each in (call.query, call.key, call.value)],
                dim=1,
            )
            for call in self.calls
        }
        places["in its last layers"] = self.hidden[0]
        twins = torch.tensor(TWINS, device=self.hidden.device)
        errors = [row_error(rows[len(TWINS) :], rows[twins]) for rows in places.values()]
        for place, error in zip(places, torch.stack(errors).tolist(), strict=True):
            if error > TOLERANCE[self.hidden.dtype]:
                raise ModelError(
                    f"packed requests would leak into each other: {place}, a token depends on "
                    "its neighbours or on its row, and not through attention or a cached state"
                )


def run_probe(model: Any, body: nn.Module, mixers: Iterable[nn.Module], ids: torch.Tensor) -> Probe:
    positions = torch.tensor([[*range(len(TWINS)), *TWINS]], device=ids.device)
    set_attention(model, IMPLEMENTATION)
    token = _calls.set(calls := list[ProbedCall]())
    try:
        with intercept(mixers, lambda _, forward, hidden_states, *args, **kwargs: hidden_states):
            output = body(
                input_ids=ids[positions],
                position_ids=positions,
                # Without this, transformers would mask wherever the positions jump.
                attention_mask=torch.ones_like(positions),
                use_cache=False,
                return_dict=True,
            )
    finally:
        _calls.reset(token)
    return Probe(calls, output.last_hidden_state)


_calls: ContextVar[list[ProbedCall]] = ContextVar("attnreg_probed_calls")


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    _calls.get().append(ProbedCall(module, query, key, value, attention_mask, options))
    return value.transpose(1, 2).repeat_interleave(query.shape[1] // value.shape[1], dim=2), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, marked_mask)
