"""A runner for a transformers model, with the output head in its graphs where that pays."""

import functools
from typing import Any, NamedTuple

import torch

from attnreg._contract.cache import Cache
from attnreg._errors import ModelError
from attnreg._forward.ops import last_tokens, per_request
from attnreg._metadata.batch import Batch
from attnreg._resolver.plan import Plan
from attnreg._runner.inputs import TokenInput
from attnreg._runner.loop import Loop
from attnreg._runner.prepared import PreparedStep
from attnreg._runner.runner import Runner
from attnreg._specs.config import Config
from attnreg.hf._adapter.model import AdaptedModel

# A graph computes and keeps logits for all the requests that it could hold, though a prefill
# often has one. A GPU takes as long for a few hundred rows as for one, and a CPU does not.
MOST_LOGITS = 2**25
MOST_CPU_LOGITS = 2**21


class Drafting(NamedTuple):
    """What a draft model must know of its target."""

    tokens: int
    vocab_size: int


class ModelRunner(Runner):
    """Returns hidden states, and through `run_with_head` also the last tokens' logits.

    A draft model's has a loop instead, of one pass more than there are drafts, which stores the
    last. So its lengths are always the target's, and one batch describes a step of both.
    """

    def __init__(
        self,
        plan: Plan,
        model: AdaptedModel,
        cache: Cache,
        drafting: Drafting | None,
        **options: Any,
    ) -> None:
        if drafting is None:
            forward = functools.partial(_forward, model, _captures_head(model, plan.config))
        elif model.can_capture_head():
            forward = functools.partial(_draft, model, drafting.vocab_size)
            options["loop"] = Loop(1 + drafting.tokens, ["token_ids"])
        else:
            raise ModelError(f"cannot draft with {model.name}: a graph cannot hold its output head")
        inputs = {"token_ids": TokenInput(torch.int64)}
        super().__init__(plan, forward, cache, inputs=inputs, mixers=model.mixers, **options)

    def run(self, step: Batch | PreparedStep, /, **inputs: Any) -> Any:
        return super().run(step, **inputs)["hidden"]

    def run_with_head(
        self, batch: Batch, token_ids: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Hidden states, and a row of logits for each request if the graphs hold the head."""
        result = super().run(batch, token_ids=token_ids)
        return result["hidden"], result.get("logits")


def _draft(
    model: AdaptedModel, target_vocab: int, *, positions: torch.Tensor, token_ids: torch.Tensor
) -> dict[str, torch.Tensor | None]:
    """Two models of one tokenizer may pad their vocabularies differently."""
    hidden = model.forward(positions=positions, token_ids=token_ids.clamp(max=model.vocab_size - 1))
    best = model.logits(last_tokens(hidden))[:, :target_vocab].argmax(dim=-1)
    return {"hidden": hidden, "token_ids": per_request(best)}


def _captures_head(model: AdaptedModel, config: Config) -> bool:
    if config.speculative_tokens:  # checking drafts takes every token's logits
        return False
    most = MOST_CPU_LOGITS if model.device.type == "cpu" else MOST_LOGITS
    requests = min(config.max_seqs, config.step_tokens)
    return requests * model.vocab_size <= most and model.can_capture_head()


def _forward(
    model: AdaptedModel, with_head: bool, *, positions: torch.Tensor, token_ids: torch.Tensor
) -> dict[str, torch.Tensor | None]:
    hidden = model.forward(positions=positions, token_ids=token_ids)
    logits = per_request(model.logits(last_tokens(hidden))) if with_head else None
    return {"hidden": hidden, "logits": logits}
