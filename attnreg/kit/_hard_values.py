"""Numbers on which a careless softmax or cache write fails, and a sound one loses nothing.

Each function changes random keys, values or queries in place. They use a key's last channels,
which in a latent cache are not part of the value.
"""

import torch
from torch import Tensor

from attnreg._specs.layers import AttentionSpec
from attnreg.kit._batches import Values

# In float32, a score in the hundreds keeps five digits, and a long sum of one sign about as many.
LEAST_TOLERANCE = {
    Values.LARGE_SCORES: 2e-3,
    Values.LARGE_VALUES: 5e-4,
    # A kernel may attend to new tokens before they are rounded, so only the writes are judged.
    Values.OUT_OF_RANGE: float("inf"),
}
_KEY_UNIT = 32
_DIGIT_UNIT = 4096


def harden_cache(
    kind: Values, keys: Tensor, values: Tensor, positions: Tensor, dtype: torch.dtype
) -> None:
    """Both are `[tokens, heads, dim]`, and `positions` has each token's place in its request."""
    positions = positions[:, None]
    if kind is Values.LARGE_SCORES:
        # Stretches of a context differ by as much again, so no maximum holds for another.
        keys[..., -1] = _KEY_UNIT * (1 + (positions + 980) // 1000 % 2)
    elif kind is Values.EXTREME_SCORES:
        for channel, digit in ((-3, positions % 8), (-2, positions // 8 % 8), (-1, 1)):
            keys[..., channel] = _DIGIT_UNIT * digit
    elif kind is Values.SMALL_VALUES:
        values.div_(4).add_(1).mul_(2**-9)
    elif kind is Values.SMALL_WEIGHTS:
        # As in a trained model, the first token draws the weight and adds nothing to the output.
        values.div_(4).add_(1).mul_((positions > 0)[..., None])
        keys[..., -1] = _KEY_UNIT * (positions == 0)
    elif kind is Values.LARGE_VALUES:
        # A few of them overflow a sum in float16, and in the other dtypes one alone does.
        values.div_(4).add_(1).mul_(2**12 if dtype is torch.float16 else 2**20)


def hard_queries(
    kind: Values, spec: AttentionSpec, positions: Tensor, noise: Tensor, dtype: torch.dtype
) -> Tensor | None:
    """Queries for those keys, or `None` where the probing ones will do."""
    turn = positions[:, None] + torch.arange(spec.num_heads, device=noise.device)
    if kind is Values.EXTREME_SCORES:
        return _ranking_queries(turn % 4, torch.zeros_like(noise), dtype) / spec.softmax_scale
    if kind is Values.LARGE_VALUES:
        # Every token weighs about the same, and for half of the heads exactly.
        query: Tensor = noise * (turn % 2)[..., None] / (4 * spec.softmax_scale * spec.key_dim**0.5)
        query[..., : spec.value_dim if spec.latent else 0] = 0
        return query
    if kind is Values.SMALL_WEIGHTS:
        aimed: Tensor = noise / (8 * spec.softmax_scale * spec.key_dim**0.5)
        aimed[..., -1] = 8 / (_KEY_UNIT * spec.softmax_scale)
        return aimed
    return None


def shift_scores(spec: AttentionSpec, query: Tensor, positions: Tensor) -> None:
    """Add one large number to all of a head's scores, or take it from them. It cancels."""
    turn = positions[:, None] + torch.arange(spec.num_heads, device=query.device) // 2
    # Under a cap it must saturate, as the last bits of an approximate tanh would count otherwise.
    shift = max(128, 16 * (spec.soft_cap or 0))
    query[..., -1] = (1 - 2 * (turn % 2)) * shift / (_KEY_UNIT * spec.softmax_scale)


def _ranking_queries(turn: Tensor, query: Tensor, dtype: torch.dtype) -> Tensor:
    """Scores so far apart that one visible key takes all the weight, however they are rounded.

    A hidden key then outscores it by more than a finite mask takes off, or it lies below that mask.
    Half precision stops short of -1e5, where some vendors' kernels start their running maximum.
    """
    lowest = -1.5e6 if dtype is torch.float32 else -88e3
    slope = query.new_tensor([4096, -1024, 256, 256])[turn]
    offset = query.new_tensor([0, 0, -88e3, lowest])[turn]
    query[..., -3:] = torch.stack([slope, 8 * slope, offset], -1) / _DIGIT_UNIT
    return query


def off_the_grid(rows: Tensor, largest: Tensor, chance: Tensor, dtype: torch.dtype) -> Tensor:
    """New tokens that an fp8 cache has to round, and a few that are above its `largest` value."""
    rows = rows * (1 + (2 * chance - 1) / 64)  # nowhere near a tie
    beyond = largest * torch.where(chance < 0.01, 1.25, 3.0)
    is_outlier = (chance < 0.02) & (beyond < torch.finfo(dtype).max)
    return torch.where(is_outlier, beyond.copysign(rows), rows)
