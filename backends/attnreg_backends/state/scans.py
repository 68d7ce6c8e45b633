"""The scans in float32, on `[requests, tokens, ...]` inputs. Each returns its output and state."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

Scan: TypeAlias = Callable[..., tuple[Tensor, Tensor]]

# A larger loss is as good as total, and would cost the other tokens' decays their precision.
_LEAST_LOG_DECAY = -60.0


def in_chunks(
    scan: Scan, state: Tensor, inputs: Mapping[str, Tensor], chunk: int
) -> tuple[Tensor, Tensor]:
    outputs = []
    for parts in zip(*(each.split(chunk, 1) for each in inputs.values()), strict=True):
        output, state = scan(state, **dict(zip(inputs, parts, strict=True)))
        outputs.append(output)
    return torch.cat(outputs, 1), state


def mamba1(
    state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor
) -> tuple[Tensor, Tensor]:
    decays, states = (dt[..., None] * A).exp(), (dt * x)[..., None] * B[:, :, None]
    for decay, gain in zip(decays.unbind(1), states.unbind(1), strict=True):
        state = gain.addcmul_(decay, state)
    return (states @ C[..., None])[..., 0], state


def mamba2(
    state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor
) -> tuple[Tensor, Tensor]:
    x, B, C = ((x * dt[..., None]).transpose(1, 2), *(_by_head(t, len(A)) for t in (B, C)))
    logs = _running_logs((dt * A).transpose(1, 2)[..., None])
    out = _decayed_products(C, B, logs) @ x + logs.exp() * (C @ state.mT)
    last = logs[:, :, -1:]
    return out.transpose(1, 2), last.exp() * state + x.mT @ (B * (last - logs).exp())


def gated_delta(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value = (_by_head(each, value.shape[2]) for each in (query, key, value))
    logs = _running_logs(decay.reshape(*beta.shape, -1).transpose(1, 2))
    beta = beta.transpose(1, 2)[..., None]
    written = beta * (value - (key * logs.exp()) @ state)
    if key.shape[2] > 1:
        # What a token writes depends on what the earlier ones wrote.
        overlaps = beta * _decayed_products(key, key, logs)
        written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
    out = _decayed_products(query, key, logs) @ written + (query * logs.exp()) @ state
    last = logs[:, :, -1:]
    return out.transpose(1, 2), last.mT.exp() * state + (key * (last - logs).exp()).mT @ written


def _by_head(grouped: Tensor, heads: int) -> Tensor:
    """`[requests, heads, tokens, dim]`, with each group repeated for its heads."""
    grouped = grouped.transpose(1, 2)[:, :, None]
    return grouped.expand(-1, -1, heads // grouped.shape[1], -1, -1).flatten(1, 2)


def _running_logs(logs: Tensor) -> Tensor:
    return logs.clamp(min=_LEAST_LOG_DECAY).cumsum(2)


def _decayed_products(later: Tensor, earlier: Tensor, logs: Tensor) -> Tensor:
    """Each token's product with each one up to itself, times the decay between the two."""
    token = torch.arange(logs.shape[2], device=logs.device)
    between = logs[:, :, :, None] - logs[:, :, None]
    decays = between.masked_fill((token[:, None] < token)[..., None], -math.inf).exp()
    if logs.shape[-1] == 1:
        return later @ earlier.mT * decays[..., 0]
    return ((decays * earlier[:, :, None]) @ later[..., None])[..., 0]
