"""Choosing, among transformers' forms of a mixture of experts, one that a graph can hold."""

from typing import Any

import torch

# `batched_mm` copies an expert's weights for each token that it serves.
MOST_COPIED_BYTES = 2**32
_OWN_FORMS = (None, "auto", "eager", "grouped_mm", "batched_mm")


def choose_experts(model: Any, step_tokens: int) -> None:
    """Switch to the fastest capturable form. With none, the search for host reads names it."""
    for module in model.modules():
        weights = [each for each in module.parameters(recurse=False) if each.dim() == 3]
        is_plain = weights and all(each.dtype == model.dtype for each in weights)
        switches = is_plain and hasattr(module, "_apply_gate")
        if switches and module.config._experts_implementation in _OWN_FORMS:
            chosen = getattr(module.config, "num_experts_per_tok", None) or len(weights[0])
            if form := _best_form(weights, step_tokens * chosen):
                module.config._experts_implementation = form


def _best_form(weights: list[torch.Tensor], copies: int) -> str | None:
    aligned = all(size * each.itemsize % 16 == 0 for each in weights for size in each.shape[1:])
    if aligned and _groups_without_reading(weights[0]):
        return "grouped_mm"
    if copies * sum(each[0].nbytes for each in weights) <= MOST_COPIED_BYTES:
        return "batched_mm"
    return None


def _groups_without_reading(weight: torch.Tensor) -> bool:
    """Elsewhere `grouped_mm` is a loop that reads the groups' sizes back to the host."""
    if not weight.is_cuda or torch.version.hip:  # an AMD GPU's major version can be 9 too
        return weight.is_cpu
    major, _ = torch.cuda.get_device_capability(weight.device)
    return weight.dtype == torch.bfloat16 and major in (9, 10)
