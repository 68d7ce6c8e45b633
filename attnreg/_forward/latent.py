"""What a model with latent attention calls."""

from typing import Any, Literal, overload

import torch

from attnreg._contract.extras import UpProjection
from attnreg._errors import StepError
from attnreg._forward.context import current_context
from attnreg._forward.ops import (
    define_layer_op,
    dense_rows,
    floats,
    new_lse,
    run_layer,
)


@overload
def latent_attention(
    query: torch.Tensor,
    latent: torch.Tensor,
    up_projection: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def latent_attention(
    query: torch.Tensor,
    latent: torch.Tensor,
    up_projection: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def latent_attention(
    query: torch.Tensor,
    latent: torch.Tensor,
    up_projection: torch.Tensor,
    *,
    layer: int,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Store one layer's new latents, and attend in whichever form is faster for each request.

    Decodes run absorbed. Prompts run on expanded heads, where the backend can do that.

    Args:
        query: `[tokens, num_heads, head_dim]`, each head ending with its rotary part.
        latent: `[tokens, rank + rope_dim]`.
        up_projection: `[num_heads * (head_dim - rope_dim + v_head_dim), rank]`: for each head, the
            rows that make its key, and then its value. It is the weight of DeepSeek's `kv_b_proj`.
        layer: The layer's index in the plan.
        sinks: As in `attention`.
        indices: As in `attention`.
        return_lse: As in `attention`.

    Returns:
        `[tokens, num_heads, v_head_dim]`, with finite padding rows.
    """
    if (query.dim(), latent.dim(), up_projection.dim()) != (3, 2, 2):
        raise StepError(
            f"layer {layer}: query must be [tokens, heads, dim], latent [tokens, rank + rope_dim] "
            "and up_projection [heads * width, rank]"
        )
    (tokens, heads, head_dim), (rows, rank) = query.shape, up_projection.shape
    plain = head_dim - (latent.shape[1] - rank)
    if not heads or rows % heads or not 0 < plain < min(head_dim, rows // heads):
        raise StepError(
            f"layer {layer}: an up_projection of {(rows, rank)} cannot turn a latent of "
            f"{latent.shape[1]} into {heads} keys of {head_dim} and their values"
        )
    out, lse = query.new_empty((tokens, heads, rows // heads - plain)), new_lse(query, return_lse)
    run = torch.ops.attnreg.latent_attention if torch.compiler.is_compiling() else _latent_attention
    tensors = dense_rows(query), dense_rows(latent), up_projection
    run(out, *tensors, plain, floats(sinks), layer, lse, indices)
    return out if lse is None else (out, lse)


def select_tokens(
    query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, *, layer: int, top_k: int
) -> torch.Tensor:
    """Store the new keys of one layer's indexer, and choose the tokens that each query attends to.

    A key's score is the sum, over the indexer's heads, of `weight * relu(query @ key)`.

    Args:
        query: `[tokens, indexer.num_heads, indexer.head_dim]`.
        key: `[tokens, indexer.head_dim]`.
        weights: `[tokens, indexer.num_heads]`.
        layer: The layer's index in the plan.
        top_k: That of the layer's indexer.

    Returns:
        int32 `[tokens, top_k]`: the positions of the best keys among those that each token sees,
        in order of position, and then -1. Give it to attention, unchanged, as `indices`.
    """
    if (query.dim(), key.dim(), weights.dim()) != (3, 2, 2):
        raise StepError(
            f"layer {layer}: an indexer's query must be [tokens, heads, dim], "
            "its key [tokens, dim] and its weights [tokens, heads]"
        )
    out = query.new_empty((query.shape[0], top_k), dtype=torch.int32)
    run = torch.ops.attnreg.select_tokens if torch.compiler.is_compiling() else _select_tokens
    run(out, dense_rows(query), dense_rows(key), dense_rows(weights.float()), layer)
    return out


def _attend(
    out: torch.Tensor,
    query: torch.Tensor,
    latent: torch.Tensor,
    weight: torch.Tensor,
    plain: int,
    sinks: torch.Tensor | None,
    layer: int,
    lse: torch.Tensor | None,
    indices: torch.Tensor | None,
) -> None:
    up = UpProjection(weight=weight.unflatten(0, (query.shape[1], -1)), plain_dim=plain)
    key = latent[:, None]
    tensors = query, key, key[..., : weight.shape[1]], out, sinks
    current_context().attend(layer, *tensors, lse=lse, indices=indices, up_projection=up)


def _select(out: torch.Tensor, query: Any, key: Any, weights: Any, layer: int) -> None:
    current_context().select(layer, query, key, weights, out)


def _latent_attention(out: torch.Tensor, *args: object) -> None:
    run_layer(_attend, out, *args)


def _select_tokens(out: torch.Tensor, *args: object) -> None:
    run_layer(_select, out, *args)


define_layer_op(
    _latent_attention,
    "Tensor(a!) out, Tensor query, Tensor latent, Tensor up_projection, int plain, Tensor? sinks, "
    "int layer, Tensor(b!)? lse, Tensor? indices",
)
define_layer_op(
    _select_tokens, "Tensor(a!) out, Tensor query, Tensor key, Tensor weights, int layer"
)
