"""What a backend is given for a named recurrence: one call for the convolution, one for the scan.

A tensor with a row for each token may have any distance between its rows, and each row is
contiguous. So is each slot of the state, each weight, and all of `out`.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class RecurrenceCall:
    """What all of those calls have.

    With `k` speculative tokens, `state` stays up to `k` tokens behind the request, and `drafts`
    holds the inputs of those tokens. A step first drops the ones at or past the request's computed
    length, which were rejected. It appends its own, folds all but the last `k` into `state`, and
    holds the rest.

    Attributes:
        out: `[tokens, ...]`, to be filled.
        state: `[slots, ...]`. A request with no computed tokens starts from zeros and holds
            nothing, whatever is in its slot.
        drafts: `[slots, k, width]`, or `None` without speculation. The token at position `p` is in
            row `p % k`: its `x` for a convolution, and for a scan its `held` inputs side by side.
        lengths: `[slots, 2]`, with `drafts`: the request's length after its last step, and how many
            of those tokens are held.
    """

    out: torch.Tensor
    state: torch.Tensor
    drafts: torch.Tensor | None
    lengths: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class ConvCall(RecurrenceCall):
    """The arguments of `attnreg.causal_conv`."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    silu: bool


@dataclass(frozen=True, kw_only=True)
class MambaCall(RecurrenceCall):
    """The arguments of `attnreg.mamba1` or `attnreg.mamba2`."""

    x: torch.Tensor
    dt: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor | None
    dt_bias: torch.Tensor | None
    dt_limit: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaCall(RecurrenceCall):
    """The arguments of `attnreg.gated_delta`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    decay: torch.Tensor
    beta: torch.Tensor
    scale: float
    normalize: bool
