"""DeepSeek-V3.2's indexer, under whichever name a family has it.

Its scoring is written out inside its `forward`, which therefore has to be replaced. The replacement
is used only if it chooses the tokens that the module does.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import attnreg
from attnreg._errors import ModelError
from attnreg.hf._adapter.attention import SPARSE_IMPLEMENTATION
from attnreg.hf._adapter.modules import intercept
from attnreg.hf._adapter.probe import TOLERANCE

TRIAL_TOKENS, TRIAL_TOP_K = 24, 6
_PARTS = ("wq_b", "wk", "k_norm", "weights_proj", "index_topk", "n_heads", "qk_rope_head_dim")
_OPTIONAL_PARTS = ("q_input_norm", "softmax_scaling")
_ROTATIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")


@dataclass(frozen=True)
class Projection:
    """How one family makes an indexer's query, key and weights. Positive factors do not matter.

    Attributes:
        names: Those of the parameters of the module's `forward`.
        rotate: Its rotary embedding, if it has one.
        rotary_first: Whether the rotary part opens a head, or ends it.
    """

    names: tuple[str, ...]
    rotate: Callable[..., Any] | None
    rotary_first: bool = True

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        hidden = given["hidden_states"]
        source = given["q_resid"] if "q_resid" in given else module.q_input_norm(hidden)
        query = module.wq_b(source).unflatten(2, (module.n_heads, -1))
        if hasattr(module, "softmax_scaling"):
            query = module.softmax_scaling(query, given["position_ids"], head_dim_first=False)
        key = module.k_norm(module.wk(hidden).to(module.k_norm.weight.dtype))
        key = key.to(query.dtype)[:, :, None]
        if self.rotate:
            width = module.qk_rope_head_dim
            part = slice(width) if self.rotary_first else slice(-width, None)
            query[..., part], key[..., part] = self.rotate(
                query[..., part], key[..., part], *given["position_embeddings"], unsqueeze_dim=2
            )
        weights = module.weights_proj(hidden.to(module.weights_proj.weight.dtype))
        return [query[0], key[0, :, 0], weights[0]]


def find_projections(body: Any, layers: list[Any], ids: torch.Tensor) -> dict[Any, Projection]:
    """For the indexer of each of the attention modules `layers`, the projection that it uses."""
    found = {}

    def trial(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        top_k, module.index_topk = module.index_topk, TRIAL_TOP_K
        try:
            chosen = forward(*args, **kwargs)
        finally:
            module.index_topk = top_k
        for projection in _candidates(module):
            if _agrees(chosen[0], *projection(module, *args, **kwargs)):
                found[module] = projection
                return chosen
        raise _unknown(module)

    indexers = [layer.indexer for layer in layers]
    for module in indexers:
        # A short trial may not show what another weight does, such as one that grows with position.
        weighted = {name.partition(".")[0] for name, _ in module.named_parameters()}
        if weighted - {*_PARTS, *_OPTIONAL_PARTS} or not all(hasattr(module, n) for n in _PARTS):
            raise _unknown(module)
    with intercept(indexers, trial):
        body(input_ids=ids[None], use_cache=False, return_dict=True)
    return found


def bind(module: Any, layer: int, projections: Mapping[Any, Projection]) -> None:
    """Send an attention module's indexer, if it has its own, to one of the plan's layers."""
    if projection := projections.get(getattr(module, "indexer", None)):
        module.indexer.forward = functools.partial(_select, module.indexer, projection, layer)
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = SPARSE_IMPLEMENTATION
    # Some releases slice the mask, for the indexer alone to read.
    unread = torch.zeros(1, 1, 1, 1, device=module.kv_b_proj.weight.device)
    module.forward = functools.partial(_with_mask, module.forward, unread)


def _with_mask(
    forward: Callable[..., Any], mask: torch.Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    return forward(*args, **{**kwargs, "attention_mask": mask})


def _select(module: Any, projection: Projection, layer: int, /, *args: Any, **kwargs: Any) -> Any:
    tensors = projection(module, *args, **kwargs)
    return attnreg.select_tokens(*tensors, layer=layer, top_k=module.index_topk)[None]


def _candidates(module: nn.Module) -> Iterator[Projection]:
    names = tuple(inspect.signature(type(module).forward).parameters)[1:]
    code = vars(sys.modules[type(module).__module__])
    for rotate in (code[name] for name in _ROTATIONS if name in code):
        yield from (Projection(names, rotate, first) for first in (True, False))
    yield Projection(names, None)


def _agrees(
    chosen: torch.Tensor, query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor
) -> bool:
    """Scores are compared, and not positions, since keys may tie."""
    scores = (weights.float()[:, None] @ (query.float() @ key.float().T).relu())[:, 0]
    size = scores.abs().amax(1, keepdim=True)[TRIAL_TOP_K:]
    is_later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    scores, chosen = scores.masked_fill(is_later, -torch.inf)[TRIAL_TOP_K:], chosen[TRIAL_TOP_K:]
    if chosen.shape[1] != TRIAL_TOP_K or bool((chosen < 0).any()):
        return False
    theirs = scores.gather(1, chosen.long()).sort(descending=True).values
    shortfall = scores.topk(TRIAL_TOP_K).values - theirs
    return bool((shortfall <= TOLERANCE[query.dtype] * size).all())


def _unknown(module: nn.Module) -> ModelError:
    return ModelError(
        f"{type(module).__name__} does not choose tokens as DeepSeek-V3.2's indexer does, "
        "and attnreg knows no other sparse attention"
    )
