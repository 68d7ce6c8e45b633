"""BLOOM and MPT, whose attention with ALiBi is written out and calls no attention function."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def use_attention_interface(model: Any, body: Any) -> None:
    """Give such layers a `forward` that calls one, with the slopes of the model's own bias."""
    for module in body.modules():
        if known := _FAMILIES.get(type(module).__name__):
            forward, bias = known
            steps = bias(body, model.device).float().diff().flatten()
            module.is_causal = True
            module.register_buffer("attnreg_slopes", steps, persistent=False)
            module.forward = functools.partial(forward, module, model.config)
    if type(body).__name__ == "MptModel":  # it converts its mask, so it must have one
        unread = torch.zeros(1, 1, 1, 1, device=model.device)
        body.forward = functools.partial(body.forward, attention_mask=unread)


def _attend(module: Any, config: Any, heads: torch.Tensor, scale: float) -> torch.Tensor:
    """`heads` is `[3, 1, heads, tokens, dim]`."""
    function = ALL_ATTENTION_FUNCTIONS[config._attn_implementation]
    out: torch.Tensor
    out, _ = function(module, *heads.unbind(), None, scaling=scale, slopes=module.attnreg_slopes)
    return out.flatten(2)


def _bloom(
    module: Any, config: Any, hidden: torch.Tensor, residual: torch.Tensor, **_: Any
) -> tuple[torch.Tensor, None]:
    heads = module.query_key_value(hidden).unflatten(2, (module.num_heads, 3, -1))
    out = _attend(module, config, heads.permute(3, 0, 2, 1, 4), module.inv_norm_factor)
    return module.dense(out) + residual, None


def _mpt(module: Any, config: Any, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
    heads = module.Wqkv(hidden).unflatten(2, (3, module.n_heads, -1))
    heads = heads.clamp(-module.clip_qkv, module.clip_qkv) if module.clip_qkv else heads
    out = _attend(module, config, heads.permute(2, 0, 3, 1, 4), module.softmax_scale)
    return module.out_proj(out), None


def _bloom_bias(body: Any, device: torch.device) -> Any:
    return body.build_alibi_tensor(torch.ones(1, 2, device=device), body.num_heads, torch.float32)


def _mpt_bias(body: Any, device: torch.device) -> Any:
    return body.build_mpt_alibi_tensor(body.num_heads, 2, device=device)


_FAMILIES: dict[str, tuple[Callable[..., Any], Callable[[nn.Module, torch.device], Any]]] = {
    "BloomAttention": (_bloom, _bloom_bias),
    "MptAttention": (_mpt, _mpt_bias),
}
"""By class: its `forward`, and its model's bias for two tokens."""
