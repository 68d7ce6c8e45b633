"""Position encodings that do not follow from a token's position alone.

Some change once the longest request in a batch passes some length, so packed requests would change
each other's answers. Below that length the encoding is fixed, so it is frozen in that form and the
length becomes a limit.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from attnreg._errors import ModelError
from attnreg.hf._adapter.baseline import Baseline
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._adapter.probe import TOLERANCE


class LengthLimit(NamedTuple):
    """The most tokens that a request may have, and why."""

    tokens: int
    reason: str


def freeze_positions(model: Any, declared_len: int | None) -> LengthLimit | None:
    """Make each token's encoding depend on its own position only. Returns the tightest limit."""
    limits = []
    for module in model.modules():
        limits += [*_freeze_phimoe(module), *_freeze_rope(module), *_freeze_temperature(module)]
    if declared_len and not _has_rope(model):
        limits.append(LengthLimit(declared_len, "it has no positions past that"))
    return min(limits, default=None)


def check_first_position(model: Any, baseline: Baseline, token_ids: torch.Tensor) -> None:
    """Refuse a model that by itself takes other positions than 0, 1 and so on.

    Both runs use the same kernels, so this shows a shift that half precision would hide later.
    """
    if _has_rope(model) or baseline.mixers:  # neither kind has a table of positions
        return
    positions = torch.arange(len(token_ids), device=token_ids.device)
    output = baseline.body(
        input_ids=token_ids[None], position_ids=positions[None], use_cache=True, return_dict=True
    )
    expected = baseline.hidden[0]
    if row_error(output.last_hidden_state[0, : len(expected)], expected) > TOLERANCE[model.dtype]:
        raise ModelError(
            "its positions do not start at 0, so its logits for a sample prompt differ from those "
            "of its own eager attention"
        )


def _has_rope(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "rope_parameters", None))


def _freeze_phimoe(module: Any) -> Iterator[LengthLimit]:
    """It builds its frequencies on the host at each call, and picks a scale by the length."""
    if type(module).__name__ != "PhimoeRotaryEmbedding":
        return
    rope = module.config.rope_parameters
    frequencies, scale = module.rope_init_fn(module.config)
    frequencies = frequencies.to(module.inv_freq.device)
    if rope["rope_type"] != "default":
        scale = rope["short_mscale"]
        reason = f"past that its {rope['rope_type']} RoPE follows the batch's longest request"
        yield LengthLimit(rope["original_max_position_embeddings"], reason)
    module.config = copy.copy(module.config)
    module.config.rope_parameters = {**rope, "rope_type": "default"}
    module.rope_type, module.rope_init_fn = "default", lambda _: (frequencies, scale)


def _freeze_rope(module: Any) -> Iterator[LengthLimit]:
    kinds = vars(module).get("rope_type", {})
    for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
        if kind == "longrope":
            rope = module.config.rope_parameters
            tokens = rope.get(layer_type, rope)["original_max_position_embeddings"]
        elif "dynamic" in str(kind):
            tokens = module.original_max_seq_len
        else:
            continue
        prefix = f"{layer_type}_" if layer_type else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
        module.rope_type = {**module.rope_type, layer_type: "default"} if layer_type else "default"
        yield LengthLimit(tokens, f"past that its {kind} RoPE follows the batch's longest request")


def _freeze_temperature(module: Any) -> Iterator[LengthLimit]:
    if vars(module).get("attn_temperature_tuning") and not module.use_rope:
        module.attn_temperature_tuning = False
        reason = "past that its attn_temperature_tuning follows a token's row in the batch"
        yield LengthLimit(module.floor_scale - 1, reason)
