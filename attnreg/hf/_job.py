"""Prompts to continue, once checked."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from attnreg._errors import ConfigError, StepError
from attnreg._metadata.batch import IntArray
from attnreg._metadata.lengths import host_ints
from attnreg._specs.validate import check_count


@dataclass(frozen=True)
class Job:
    """Prompts, and the most tokens to add to each."""

    prompts: list[IntArray]
    max_new_tokens: int

    @classmethod
    def of(cls, prompts: Any, max_new_tokens: int, vocab_size: int) -> Self:
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, least=0)
        if not isinstance(prompts, list | tuple | np.ndarray | torch.Tensor):
            raise ConfigError(f"prompts must be lists of token ids, not {type(prompts).__name__}")
        checked = []
        for index, prompt in enumerate(prompts):
            on_host = prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt
            checked.append(check_ids(f"prompts[{index}]", on_host, vocab_size))
            if not checked[-1].size:
                raise StepError(f"prompts[{index}] is empty")
        return cls(checked, max_new_tokens)

    @property
    def lengths(self) -> list[int]:
        """Each request's tokens, if it runs to the end."""
        return [len(prompt) + self.max_new_tokens for prompt in self.prompts]

    def check_fits(self, tokens: int, limit: str) -> None:
        for index, length in enumerate(self.lengths):
            if length > tokens:
                raise StepError(
                    f"prompts[{index}] and its {self.max_new_tokens} new tokens "
                    f"come to {length}; {limit}"
                )


def check_ids(field: str, values: object, count: int) -> IntArray:
    """Indices from 0 up to `count`. On a device, one out of range would end the process."""
    ids = host_ints(field, values)
    if ids.size and ids.view(np.uint64).max() >= count:
        bad = ids[(ids < 0) | (ids >= count)][0]
        raise StepError(f"{field} has {bad}, outside 0 to {count - 1}")
    return ids
