"""The attention function that transformers calls."""

from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

import attnreg
from attnreg._specs.layers import AttentionSpec
from attnreg.hf._adapter.latents import keep_latent, missing_rotary, up_projection

# transformers treats names with "flash" or "sdpa" specially, and builds no mask for this one.
IMPLEMENTATION = "attnreg"
# Under any other kind of name, a sparse layer makes a square mask of its indices.
SPARSE_IMPLEMENTATION = "attnreg_flash"


def bind(module: Any, layer: int, spec: AttentionSpec) -> None:
    """Send an attention module's calls to one of the plan's layers."""
    module.attnreg_layer, module.attnreg_latent = layer, spec.latent is not None
    if spec.latent:
        module.attnreg_zeros = missing_rotary(module, spec.latent)
        keep_latent(module, spec.latent)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    s_aux: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`. The spec holds the options."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    layer, chosen = module.attnreg_layer, None if indices is None else indices[0]
    if module.attnreg_latent:
        query = functional.pad(query, (0, module.attnreg_zeros)) if module.attnreg_zeros else query
        tensors = query, key[:, 0], up_projection(module.kv_b_proj, value)
        out = attnreg.latent_attention(*tensors, layer=layer, sinks=s_aux, indices=chosen)
    else:
        out = attnreg.attention(query, key, value, layer=layer, sinks=s_aux, slopes=slopes)
    return out[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionInterface.register(SPARSE_IMPLEMENTATION, _attend)
