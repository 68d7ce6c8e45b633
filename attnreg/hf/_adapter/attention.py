"""The attention function that transformers calls."""

from typing import Any

import torch
from transformers import AttentionInterface

import attnreg
from attnreg._specs.layers import AttentionSpec

# transformers treats names with "flash" or "sdpa" specially, and builds no mask for this one.
IMPLEMENTATION = "attnreg"


def bind(module: Any, layer: int, spec: AttentionSpec) -> None:
    """Send an attention module's calls to one of the plan's layers."""
    module.attnreg_layer, module.attnreg_latent = layer, spec.latent is not None
    if spec.latent:
        module.expand_kv = _keep_latent


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`. The spec holds the options."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if module.attnreg_latent:
        return _attend_absorbed(module, query, key, value, s_aux)[None], None
    return attnreg.attention(query, key, value, layer=module.attnreg_layer, sinks=s_aux)[None], None


def _keep_latent(latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    key = torch.cat((latent, rotary), dim=-1)
    return key, key[..., : latent.shape[-1]]


def _attend_absorbed(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Rather than expand every cached latent, take queries into its space and results out of it."""
    heads, rank = query.shape[1], value.shape[2]
    plain = query.shape[2] - (key.shape[2] - rank)
    weight = module.kv_b_proj.weight.view(heads, -1, rank)
    absorbed = torch.einsum("thd,hdr->thr", query[..., :plain], weight[:, :plain])
    query = torch.cat((absorbed, query[..., plain:]), dim=-1)
    out = attnreg.attention(query, key, value, layer=module.attnreg_layer, sinks=sinks)
    return torch.einsum("thr,hdr->thd", out, weight[:, plain:])


AttentionInterface.register(IMPLEMENTATION, _attend)
