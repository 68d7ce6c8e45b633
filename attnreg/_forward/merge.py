"""Joining the results of attention over parts of a context."""

from collections.abc import Sequence

import torch

from attnreg._errors import StepError


def merge_attention(
    outs: torch.Tensor | Sequence[torch.Tensor], lses: torch.Tensor | Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over a whole context, from the same queries' attention over disjoint parts of it.

    It is plain torch, so it can be captured and compiled. It sums in float32.

    Args:
        outs: Each part's `[tokens, heads, dim]`, as a list or stacked.
        lses: Each part's `[tokens, heads]`. Where that is `-inf` the part is empty, and its
            output is ignored.

    Returns:
        The output and the log-sum-exp. Where every part is empty they are 0 and `-inf`.
    """
    out, lse = _stacked("outs", outs), _stacked("lses", lses).float()
    if out.dim() != 4 or lse.shape != out.shape[:3] or not len(out):
        raise StepError(
            "merge_attention needs [tokens, heads, dim] and [tokens, heads] for each part; "
            f"stacked, they are {tuple(out.shape)} and {tuple(lse.shape)}"
        )
    total, is_empty = lse.logsumexp(0), lse.isneginf()[..., None]
    weighted = (out * (lse - total).exp()[..., None]).masked_fill(is_empty, 0)
    return weighted.sum(0).to(out.dtype), total


def _stacked(name: str, parts: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    if isinstance(parts, torch.Tensor):
        return parts
    if not parts or any(part.shape != parts[0].shape for part in parts):
        shapes = [tuple(part.shape) for part in parts]
        raise StepError(f"{name} must hold one or more tensors of one shape, not {shapes}")
    return torch.stack(list(parts))
