"""The model's inputs, at addresses that graphs can rely on."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._metadata.input_buffer import InputBuffer, InputValues
from attnreg._runner.prepared import PreparedStep
from attnreg._specs.config import Config
from attnreg._specs.validate import check_count

RESERVED_NAMES = ("positions", "variant")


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
    dtype, shape, padding = declared.dtype, declared.shape, declared.padding
    if not isinstance(dtype, torch.dtype):
        raise ConfigError(f"an input's dtype must be a torch.dtype, not {dtype!r}")
    sizes = shape if isinstance(shape, Iterable) else [shape]
    shape = tuple(check_count("each size in an input's shape", n, least=0) for n in sizes)
    object.__setattr__(declared, "shape", shape)
    try:
        held = torch.full((), padding, dtype=dtype, device="cpu").item()
    except (TypeError, RuntimeError, OverflowError):
        held = None
    if held is None or (held != padding and not (dtype.is_floating_point or dtype.is_complex)):
        raise ConfigError(f"an input's padding must be a number that {dtype} holds: {padding!r}")


class Inputs:
    """One buffer for each input, sized for the largest step.

    Attributes:
        by_request: The names of those that have a row for each request.
        no_values: What a step of nothing but padding loads.
    """

    def __init__(self, declared: Mapping[str, Input], config: Config, driver: Driver) -> None:
        self.declared, self._device = dict(declared), driver.device
        self._buffers: dict[str, InputBuffer] = {}
        for name, each in declared.items():
            if not isinstance(name, str) or name in RESERVED_NAMES or not isinstance(each, Input):
                raise ConfigError(
                    f"inputs[{name!r}] must be a TokenInput or a RequestInput, under a name other "
                    f"than {' or '.join(RESERVED_NAMES)}"
                )
            by_request = isinstance(each, RequestInput)
            rows = config.max_seqs if by_request else config.step_tokens
            with torch.inference_mode(False):
                tensor = torch.empty((rows, *each.shape), dtype=each.dtype, device=driver.device)
            self._buffers[name] = InputBuffer(tensor, each.padding, by_request)
        self.by_request = {name for name, buffer in self._buffers.items() if buffer.by_request}
        self.no_values: InputValues = [(each, np.empty(0)) for each in self._buffers.values()]

    @property
    def nbytes(self) -> int:
        return sum(buffer.rows.tensor.nbytes for buffer in self._buffers.values())

    def check(self, given: Mapping[str, Any], tokens: int, requests: int) -> InputValues:
        if given.keys() != self.declared.keys():
            raise StepError(f"the inputs are {list(self.declared)}; the step has {list(given)}")
        checked = []
        for name, value in given.items():
            wanted, buffer = self.declared[name], self._buffers[name]
            if not isinstance(value, torch.Tensor):
                value, dtype = _from_host(name, value, wanted), wanted.dtype
            elif value.device == self._device:
                dtype = value.dtype
            else:
                raise StepError(
                    f"{name} is a tensor on {value.device}, not on {self._device}; "
                    "give host values as a list or an array"
                )
            shape = (requests if buffer.by_request else tokens, *wanted.shape)
            if dtype != wanted.dtype or value.shape != shape:
                why = f"query_lens {'has' if buffer.by_request else 'add up to'} {shape[0]}"
                raise StepError(
                    f"{name} must be {wanted.dtype} of shape {shape}, as {why}; "
                    f"it is {dtype} of {tuple(value.shape)}"
                )
            checked.append((buffer, value))
        return checked

    def views(self, step: PreparedStep) -> dict[str, torch.Tensor]:
        return {
            name: each.rows.tensor[
                : step.padded_requests if each.by_request else step.padded_tokens
            ]
            for name, each in self._buffers.items()
        }

    def clear(self, step: PreparedStep) -> None:
        """Fill all of a step's rows with padding."""
        for name, view in self.views(step).items():
            view.fill_(self.declared[name].padding)


def _from_host(name: str, values: Any, wanted: Input) -> npt.NDArray[Any]:
    """An array whose elements have the bytes of the input's."""
    try:
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise StepError(f"{name} is not an array of numbers: {error}") from None
    if given.dtype.kind not in ("biufc" if wanted.dtype.is_complex else "biuf"):
        raise StepError(f"{name} is not an array of numbers for {wanted.dtype}, but {given.dtype}")
    if not given.size:
        return np.empty((0, *wanted.shape))
    dtype = _numpy_dtype(wanted.dtype)
    if dtype is None:
        rounded = torch.from_numpy(given.astype(np.float32)).to(wanted.dtype)
        return rounded.view(torch.int16 if rounded.itemsize == 2 else torch.int8).numpy()
    if given.dtype == dtype:
        return given
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if dtype.kind in "biu" and (array != given).any():
        raise StepError(f"{name} has values that {wanted.dtype} cannot hold")
    return array


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    """NumPy has no bfloat16 and no fp8."""
    is_foreign = dtype.is_floating_point and dtype.itemsize <= 2 and dtype != torch.float16
    return None if is_foreign else np.dtype(str(dtype).removeprefix("torch."))
