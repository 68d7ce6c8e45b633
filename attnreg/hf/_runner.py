"""A runner for a transformers model, with the output head in its graphs where that pays."""

import functools
from typing import Any

import torch

from attnreg._contract.cache import Cache
from attnreg._forward.ops import last_tokens, per_request
from attnreg._metadata.batch import Batch
from attnreg._resolver.plan import Plan
from attnreg._runner.inputs import TokenInput
from attnreg._runner.runner import Runner
from attnreg._runner.runtime import PreparedStep
from attnreg._specs.config import Config
from attnreg.hf._adapter.model import AdaptedModel

# A graph computes and keeps logits for all the requests that it could hold, though a prefill
# often has one. A GPU takes as long for a few hundred rows as for one, and a CPU does not.
MOST_LOGITS = 2**25
MOST_CPU_LOGITS = 2**21


class ModelRunner(Runner):
    """Returns hidden states, and through `run_with_head` also the last tokens' logits."""

    def __init__(self, plan: Plan, model: AdaptedModel, cache: Cache, **options: Any) -> None:
        super().__init__(
            plan,
            functools.partial(_forward, model, _captures_head(model, plan.config)),
            cache,
            inputs={"token_ids": TokenInput(torch.int64)},
            mixers=model.mixers,
            **options,
        )

    def run(self, step: Batch | PreparedStep, /, **inputs: Any) -> Any:
        return super().run(step, **inputs)[0]

    def run_with_head(
        self, batch: Batch, token_ids: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Hidden states, and a row of logits for each request if the graphs hold the head."""
        hidden, logits = super().run(batch, token_ids=token_ids)
        return hidden, logits


def _captures_head(model: AdaptedModel, config: Config) -> bool:
    if config.speculative_tokens:  # checking drafts takes every token's logits
        return False
    most = MOST_CPU_LOGITS if model.device.type == "cpu" else MOST_LOGITS
    requests = min(config.max_seqs, config.step_tokens)
    return requests * model.vocab_size <= most and model.can_capture_head()


def _forward(
    model: AdaptedModel, with_head: bool, *, positions: torch.Tensor, token_ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    hidden = model.forward(positions=positions, token_ids=token_ids)
    return hidden, per_request(model.logits(last_tokens(hidden))) if with_head else None
