"""Latent attention modules, made to hand over their latent and not the heads that it expands to."""

import functools
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from attnreg._errors import AttnregWarning, ModelError
from attnreg._specs.layers import Latent
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._adapter.probe import TOLERANCE


def check_latent(name: str, module: Any, latent: Latent, like: torch.Tensor) -> None:
    """Its `kv_b_proj` must be one matrix, whatever stands around the weight."""
    refusal = f"{name} has a latent cache, but no expand_kv with a plain kv_b_proj to absorb"
    if not (hasattr(module, "kv_b_proj") and hasattr(module, "expand_kv")):
        raise ModelError(refusal)
    if _is_plain(projection := module.kv_b_proj):
        return
    sample = torch.randn(4, latent.rank, generator=torch.Generator().manual_seed(0)).to(like)
    absorbed = sample @ up_projection(projection, sample).T
    error = row_error(absorbed, projection(sample[None])[0])
    if projection(torch.zeros_like(sample[None])).any() or not error <= TOLERANCE[like.dtype]:
        raise ModelError(f"{refusal}: it is not linear")
    message = (
        "kv_b_proj is wrapped or quantised, so each step multiplies its matrix out, which is slow; "
        "an adapter can be merged into it with merge_and_unload()"
    )
    warnings.warn(message, AttnregWarning, stacklevel=6)


def up_projection(projection: Any, latents: torch.Tensor) -> torch.Tensor:
    """Its matrix, as it is now, for rows like `latents`."""
    if _is_plain(projection):
        weight: torch.Tensor = projection.weight
        return weight
    unit = torch.eye(latents.shape[-1], dtype=latents.dtype, device=latents.device)
    columns: torch.Tensor = projection(unit[None])[0]
    return columns.T.contiguous()


def missing_rotary(module: Any, latent: Latent) -> int:
    """The zeros that stand in for a rotary part, in a layer that leaves it out."""
    return latent.rope_dim if getattr(module, "qk_rope_head_dim", None) == 0 else 0


def keep_latent(module: Any, latent: Latent) -> None:
    """Make the latent, with its rotary part, the module's key, and without that its value."""
    module.expand_kv = functools.partial(_unexpanded, missing_rotary(module, latent))


def _unexpanded(
    zeros: int, latent: torch.Tensor, rotary: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    key = functional.pad(latent, (0, zeros)) if zeros else torch.cat((latent, rotary), dim=-1)
    return key, key[..., : latent.shape[-1]]


def _is_plain(projection: Any) -> bool:
    is_hooked = projection._forward_hooks or projection._forward_pre_hooks
    return type(projection) is nn.Linear and projection.bias is None and not is_hooked
