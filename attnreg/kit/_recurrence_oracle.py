"""The recurrences in float64, one token at a time, written apart from every backend."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

Named: TypeAlias = Mapping[str, Tensor]


def conv_step(window: Tensor, token: Named, weights: Named, silu: bool) -> tuple[Tensor, Tensor]:
    """The token's output and the state after it. So do the others return."""
    window = torch.cat([window[:, 1:], token["x"][:, None]], 1)
    out = (window * weights["weight"]).sum(1) + weights.get("bias", 0)
    return out * out.sigmoid() if silu else out, window


def mamba_step(
    state: Tensor, token: Named, weights: Named, limit: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Mamba-1 is taken as Mamba-2 with heads of one channel."""
    heads, size = len(state), state.shape[-1]
    step = (token["dt"] + weights.get("dt_bias", 0)).exp().log1p().clamp(*limit).view(heads, 1, 1)
    x = token["x"].view(heads, -1, 1)
    B, C = (_for_each_head(token[name].view(-1, size), heads)[:, None] for name in "BC")
    after = state.view(heads, -1, size) * (step * weights["A"].view(heads, 1, -1)).exp()
    after += step * x * B
    out = (after * C).sum(2) + (x[..., 0] * weights["D"][:, None] if "D" in weights else 0)
    return out, after.view(state.shape)


def delta_step(state: Tensor, token: Named, scale: float, normalize: bool) -> tuple[Tensor, Tensor]:
    query, key = (_for_each_head(token[name], len(state))[..., None] for name in ("query", "key"))
    if normalize:
        query, key = (t / (t.square().sum(1, keepdim=True) + 1e-6).sqrt() for t in (query, key))
    state = state * token["decay"].view(len(state), -1, 1).exp()
    surprise = token["value"] - (state * key).sum(1)
    state = state + key * (token["beta"][:, None] * surprise)[:, None]
    return scale * (state * query).sum(1), state


def _for_each_head(groups: Tensor, heads: int) -> Tensor:
    return groups[torch.arange(heads, device=groups.device) * len(groups) // heads]
