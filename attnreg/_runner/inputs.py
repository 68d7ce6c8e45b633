"""The model's inputs, at addresses that graphs can rely on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._metadata.upload import FirstRows, Upload
from attnreg._runner.runtime import PreparedStep
from attnreg._specs.config import Config

RESERVED_NAMES = ("positions", "variant")

CheckedInputs: TypeAlias = Mapping[str, torch.Tensor | npt.NDArray[np.uint8]]
"""Each input as a tensor on the device, or as its bytes on the host."""


@dataclass(frozen=True)
class TokenInput:
    """Declares one of the forward function's inputs, which has a row for each token.

    Attributes:
        dtype: Its element type.
        shape: The shape of one row.
        padding: What padding rows hold.
    """

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    padding: float = 0

    def __post_init__(self) -> None:
        _check_declaration(self)


@dataclass(frozen=True)
class RequestInput:
    """Declares an input that has a row for each request, such as a sampling temperature.

    In the forward function it has as many rows as `attnreg.last_tokens` gives.

    Attributes:
        dtype: Its element type.
        shape: The shape of one row.
        padding: What padding rows hold.
    """

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    padding: float = 0

    def __post_init__(self) -> None:
        _check_declaration(self)


Input: TypeAlias = TokenInput | RequestInput


def _check_declaration(declared: Input) -> None:
    if not isinstance(declared.dtype, torch.dtype):
        raise ConfigError(f"an input's dtype must be a torch.dtype, not {declared.dtype!r}")
    object.__setattr__(declared, "shape", tuple(declared.shape))


class Inputs:
    """One buffer for each input, sized for the largest step.

    Attributes:
        by_request: The names of those that have a row for each request.
    """

    def __init__(self, declared: Mapping[str, Input], config: Config, driver: Driver) -> None:
        for name, each in declared.items():
            if name in RESERVED_NAMES or not isinstance(each, Input):
                raise ConfigError(
                    f"inputs[{name!r}] must be a TokenInput or a RequestInput, under a name other "
                    f"than {' or '.join(RESERVED_NAMES)}"
                )
        self.declared, self._driver = dict(declared), driver
        self.by_request = {name for name in declared if isinstance(declared[name], RequestInput)}
        self._uploads: dict[str, Upload] = {}
        self._buffers: dict[str, FirstRows] = {}
        for name, each in declared.items():
            rows = config.max_seqs if name in self.by_request else config.step_tokens
            with torch.inference_mode(False):
                buffer = torch.empty((rows, *each.shape), dtype=each.dtype, device=driver.device)
            self._buffers[name] = FirstRows(buffer)

    @property
    def nbytes(self) -> int:
        return sum(rows.tensor.nbytes for rows in self._buffers.values())

    def check(self, given: Mapping[str, Any], tokens: int, requests: int) -> CheckedInputs:
        if given.keys() != self.declared.keys():
            raise StepError(f"the inputs are {list(self.declared)}; the step has {list(given)}")
        checked: dict[str, Any] = {}
        for name, value in given.items():
            wanted, device = self.declared[name], self._driver.device
            if on_host := not isinstance(value, torch.Tensor):
                value = _from_host(name, value, wanted)
            elif value.device != device:
                raise StepError(
                    f"{name} is a tensor on {value.device}, not on {device}; "
                    "give host values as a list or an array"
                )
            by_request = name in self.by_request
            shape = (requests if by_request else tokens, *wanted.shape)
            if value.dtype != wanted.dtype or value.shape != shape:
                why = f"query_lens {'has' if by_request else 'add up to'} {shape[0]}"
                raise StepError(
                    f"{name} must be {wanted.dtype} of shape {shape}, as {why}; "
                    f"it is {value.dtype} of {tuple(value.shape)}"
                )
            value = value.detach() if value.requires_grad else value
            checked[name] = _bytes(value).numpy() if on_host else value
        return checked

    def load(self, checked: CheckedInputs, step: PreparedStep) -> None:
        """Queue the copies, and reset the padding, which the model may have written to."""
        for name, rows in self._buffers.items():
            if name in self.by_request:
                real, padded = step.num_requests, step.padded_requests
            else:
                real, padded = step.num_tokens, step.padded_tokens
            if real:
                if isinstance(value := checked[name], np.ndarray):
                    self._upload(name).send(value)
                else:
                    rows[real].copy_(value)
            if padded > real:
                rows.tensor[real:padded].fill_(self.declared[name].padding)

    def views(self, step: PreparedStep) -> dict[str, torch.Tensor]:
        return {
            name: rows.tensor[
                : step.padded_requests if name in self.by_request else step.padded_tokens
            ]
            for name, rows in self._buffers.items()
        }

    def _upload(self, name: str) -> Upload:
        """Made at first use: most inputs never come from the host, and need no pinned memory."""
        if name not in self._uploads:
            with torch.inference_mode(False):
                self._uploads[name] = Upload(_bytes(self._buffers[name].tensor), self._driver)
        return self._uploads[name]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8)


def _from_host(name: str, values: Any, wanted: Input) -> torch.Tensor:
    try:
        exact = torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise StepError(f"{name} is not an array of numbers: {error}") from None
    if not exact.numel():
        return torch.empty((0, *wanted.shape), dtype=wanted.dtype)
    tensor = exact.to(wanted.dtype)
    if tensor is not exact and not tensor.is_floating_point() and (tensor != exact).any():
        raise StepError(f"{name} has values that {wanted.dtype} cannot hold")
    return tensor
