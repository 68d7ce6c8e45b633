"""Finding the transformers model inside the wrappers of `torch.compile` and PEFT."""

from typing import Any

import torch
from torch._dynamo import OptimizedModule
from transformers import PreTrainedModel

from attnreg._errors import ModelError
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._adapter.probe import TOLERANCE

# By `peft_type`: adapters whose wrapper takes part in each forward pass.
_NOT_IN_THE_LAYERS = {
    "ADAPTION_PROMPT": "attends to prompts of its own",
    "POLY": "needs a task id for each request",
    "XLORA": "runs the model twice for each token",
}


def unwrap(model: Any) -> Any:
    """PEFT puts most adapters into the model's own layers, so they run without their wrapper."""
    while not isinstance(model, PreTrainedModel):
        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, torch.nn.Module) and hasattr(model, "peft_config"):
            _check_adapters(model)
            inner = model._modules.get("base_model", model._modules.get("model"))
            if inner is None:
                break
            model = inner
        else:
            break
    return model


def check_wrapper(wrapper: Any, token_ids: torch.Tensor, logits: torch.Tensor) -> None:
    """Refuse a wrapper that adds something to the `logits` of the model inside it."""
    wrapped = wrapper(input_ids=token_ids[None], use_cache=True, return_dict=True).logits[0]
    if wrapped.shape != logits.shape or row_error(wrapped, logits) > TOLERANCE[wrapper.dtype]:
        raise ModelError("its wrapper changes the logits, and only the model inside it can be run")


def _check_adapters(wrapper: Any) -> None:
    for name, config in wrapper.peft_config.items():
        kind = getattr(config.peft_type, "value", config.peft_type)
        cause = _NOT_IN_THE_LAYERS.get(kind)
        if config.is_prompt_learning:
            cause = "puts virtual tokens before each prompt"
        elif getattr(config, "alora_invocation_tokens", None):
            cause = "is switched on by tokens in the prompt (alora_invocation_tokens)"
        if cause:
            raise ModelError(f"its {kind} adapter {name!r} {cause}")
