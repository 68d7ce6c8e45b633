"""When latent attention is worth expanding, and the room for it. Plugins read this, so no torch."""

from typing import NamedTuple

from attnreg import AttentionSpec, Config

LEAST_TOKENS = 64
"""A shorter chunk would gain less than the launches of a second form cost."""
PAST_BYTES = 64 * 2**20
"""What a piece of the cached past may take, if that is more than the largest step does."""

_FEW_PIECES = 4
_ALIGNMENT = 256


class Buffers(NamedTuple):
    """The bytes of each part of the workspace."""

    latents: int
    heads: int
    out: int
    sums: int
    lses: int


def can_expand(config: Config, spec: AttentionSpec) -> bool:
    """Whether a step can hold a prompt that is worth it, and its scores are plain ones."""
    is_plain = not {*spec.features} - {"indexer"}
    fits = min(config.step_tokens, config.max_seq_len) >= LEAST_TOKENS
    # A model that absorbs by itself may declare any head size.
    has_heads = spec.latent is not None and spec.head_dim > spec.latent.rope_dim
    return has_heads and is_plain and fits and _saving(spec) > 0


def is_worth_expanding(spec: AttentionSpec, new: int, past: int, busy_rows: int = 0) -> bool:
    """Whether one request takes less arithmetic expanded.

    A kernel that cannot split a context takes as long over a past as if it had `busy_rows` queries.
    """
    idle = max(busy_rows - new, 0) * (spec.head_dim + spec.head_value_dim)
    rope_dim = spec.key_dim - spec.value_dim
    expansion = spec.value_dim * (spec.head_dim - rope_dim + spec.head_value_dim)
    # Gathering the past and merging the pieces' results cost about a quarter as much again.
    cost = past * (1.25 * expansion + idle)
    return new >= LEAST_TOKENS and new * (past + new / 2) * _saving(spec) > cost


def piece_tokens(config: Config, spec: AttentionSpec) -> int:
    """The most tokens that are expanded at once."""
    fitting = PAST_BYTES // (_head_values(spec) * _item_bytes(config))
    return max(config.step_tokens, min(fitting, config.max_seq_len))


def needs_wide_sums(config: Config, spec: AttentionSpec, past: int) -> bool:
    """Whether a past has so many pieces that rounding after each merge would add up."""
    return config.dtype != "float32" and past > _FEW_PIECES * piece_tokens(config, spec)


def buffers(config: Config, spec: AttentionSpec) -> Buffers:
    tokens, rows = piece_tokens(config, spec), config.step_tokens * spec.num_heads
    item = _item_bytes(config)
    sizes = (
        tokens * spec.key_dim * item,
        tokens * max(_head_values(spec) * item, spec.key_dim),  # fp8 latents pass through it
        rows * spec.head_value_dim * item,
        rows * spec.head_value_dim * 4 * needs_wide_sums(config, spec, config.max_seq_len),
        2 * rows * 4,
    )
    return Buffers(*(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))


def expansion_bytes(config: Config, spec: AttentionSpec) -> int:
    """What to add to the workspace. The buffers lie at its end."""
    return sum(buffers(config, spec)) + _ALIGNMENT


def buffers_start(config: Config, spec: AttentionSpec, workspace_bytes: int) -> int:
    return (workspace_bytes - sum(buffers(config, spec))) // _ALIGNMENT * _ALIGNMENT


def _saving(spec: AttentionSpec) -> int:
    """The products that one head spares for each query and key."""
    return spec.key_dim + spec.value_dim - spec.head_dim - spec.head_value_dim


def _head_values(spec: AttentionSpec) -> int:
    return spec.num_heads * (spec.head_dim + spec.head_value_dim)


def _item_bytes(config: Config) -> int:
    return 4 if config.dtype == "float32" else 2
