"""The model's inputs and outputs, at addresses that graphs can rely on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._metadata.upload import FirstRows, Upload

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
        if not isinstance(self.dtype, torch.dtype):
            raise ConfigError(f"an input's dtype must be a torch.dtype, not {self.dtype!r}")
        object.__setattr__(self, "shape", tuple(self.shape))


class Inputs:
    """One buffer for each input, sized for the largest step."""

    def __init__(self, declared: Mapping[str, TokenInput], tokens: int, driver: Driver) -> None:
        for name, each in declared.items():
            if name in RESERVED_NAMES or not isinstance(each, TokenInput):
                raise ConfigError(
                    f"inputs[{name!r}] must be a TokenInput, under a name other than "
                    f"{' or '.join(RESERVED_NAMES)}"
                )
        self.declared = dict(declared)
        self._driver = driver
        self._uploads: dict[str, Upload] = {}
        with torch.inference_mode(False):
            self._buffers = {
                name: FirstRows(
                    torch.empty((tokens, *each.shape), dtype=each.dtype, device=driver.device)
                )
                for name, each in declared.items()
            }

    def check(self, given: Mapping[str, Any], tokens: int) -> CheckedInputs:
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
            if value.dtype != wanted.dtype or value.shape != (tokens, *wanted.shape):
                raise StepError(
                    f"{name} must be {wanted.dtype} of shape {(tokens, *wanted.shape)}, as "
                    f"query_lens add up to {tokens}; it is {value.dtype} of {tuple(value.shape)}"
                )
            value = value.detach() if value.requires_grad else value
            checked[name] = _bytes(value).numpy() if on_host else value
        return checked

    def load(self, checked: CheckedInputs, tokens: int, padded: int) -> None:
        """Queue the copies, and reset the padding, which the model may have written to."""
        for name, rows in self._buffers.items():
            if tokens:
                if isinstance(value := checked[name], np.ndarray):
                    self._upload(name).send(value)
                else:
                    rows[tokens].copy_(value)
            if padded > tokens:
                rows.tensor[tokens:padded].fill_(self.declared[name].padding)

    def views(self, tokens: int) -> dict[str, torch.Tensor]:
        return {name: rows.tensor[:tokens] for name, rows in self._buffers.items()}

    def _upload(self, name: str) -> Upload:
        """Made at first use: most inputs never come from the host, and need no pinned memory."""
        if name not in self._uploads:
            with torch.inference_mode(False):
                self._uploads[name] = Upload(_bytes(self._buffers[name].tensor), self._driver)
        return self._uploads[name]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8)


def _from_host(name: str, values: Any, wanted: TokenInput) -> torch.Tensor:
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


class Result:
    """A forward function's result: any nesting of tensors that have a row for each token."""

    def __init__(self, result: Any, tokens: int) -> None:
        leaves, self._structure = tree_flatten(result)
        self._is_bare = self._structure.is_leaf()
        for leaf in leaves:
            if leaf is not None and getattr(leaf, "shape", ())[:1] != (tokens,):
                found = tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
                raise StepError(
                    f"the forward function must return tensors with a row for each of its {tokens} "
                    f"tokens, and it returned {found}"
                )
        self.leaves = [None if leaf is None else FirstRows(leaf) for leaf in leaves]

    def first_rows(self, tokens: int) -> Any:
        # Detached, so that a caller who reshapes one in place cannot spoil the view that is kept.
        if self._is_bare and self.leaves[0] is not None:
            return self.leaves[0][tokens].detach()
        rows = [None if leaf is None else leaf[tokens].detach() for leaf in self.leaves]
        return tree_unflatten(rows, self._structure)


class Outputs:
    """Buffers that all graphs write their results to, so that no graph keeps its own alive."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._buffers: dict[object, FirstRows] = {}

    def store(self, result: Result) -> None:
        """Point `result` at copies of its tensors. The first call allocates, so warm up with it."""
        for index, leaf in enumerate(result.leaves):
            if leaf is None:
                continue
            tensor = leaf.tensor
            kind = (index, tensor.shape[1:], tensor.dtype)
            if kind not in self._buffers:
                with torch.inference_mode(False):
                    buffer = tensor.new_empty((self._tokens, *tensor.shape[1:]))
                self._buffers[kind] = FirstRows(buffer)
            result.leaves[index] = rows = self._buffers[kind]
            rows.tensor[: len(tensor)].copy_(tensor)
