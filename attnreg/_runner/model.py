"""A forward function with its buffers, its compiled code and its graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from attnreg._graphs.dispatch import GraphKey
from attnreg._runner.runtime import PreparedStep, Runtime
from attnreg._runner.tensors import CheckedInputs, Inputs, Outputs, Result, TokenInput
from attnreg._specs.modes import GraphMode

if TYPE_CHECKING:
    from attnreg._compile.model import CompiledModel

Forward: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Captured:
    """One key's `Capture.program`, where it leaves its result, and the memory that it needs."""

    program: list[Callable[[], object]]
    result: Result
    buffers: list[torch.Tensor]


class Model:
    """The model as steps call it.

    Attributes:
        compiled: Its compiled forms, once there are any.
    """

    def __init__(
        self, forward: Forward, inputs: Mapping[str, TokenInput], runtime: Runtime
    ) -> None:
        self.forward, self.runtime = forward, runtime
        plan = runtime.plan
        self.inputs = Inputs(inputs, plan.config.step_tokens, runtime.driver)
        self.outputs = Outputs(max((0, *plan.decode_sizes, *plan.mixed_sizes)))
        self.graphs: dict[GraphKey, Captured] = {}
        self.compiled: CompiledModel | None = None

    def load(self, step: PreparedStep, checked: CheckedInputs) -> None:
        self.runtime.load(step)
        self.inputs.load(checked, step.num_tokens, step.padded_tokens)

    def code_for(self, step: PreparedStep) -> Forward:
        """The compiled code for the step if there is any, or else the forward function."""
        choice = self.compiled and self.compiled.choose(step.padded_tokens, step.variant)
        return choice if callable(choice) else self.forward

    def call(self, code: Forward, step: PreparedStep) -> Result:
        return Result(code(**self._arguments(step)), step.padded_tokens)

    @contextlib.contextmanager
    def dummy_step(
        self, tokens: int, variant: str | None, decode: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The scope of one eager pass over padding. Yields the model's arguments."""
        key = GraphKey(GraphMode.NONE, tokens, decode, variant)
        step = self.runtime.prepare_capture(key, eager=True)
        self.load(step, {})
        with self.runtime.forward(step):
            yield self._arguments(step)

    def close(self) -> None:
        """Let go of all memory, though a traceback may still hold this object."""
        del self.inputs, self.outputs, self.graphs, self.compiled

    def _arguments(self, step: PreparedStep) -> dict[str, Any]:
        arguments: dict[str, Any] = self.inputs.views(step.padded_tokens)
        if self.runtime.plan.config.variants:
            arguments["variant"] = step.variant
        return {"positions": self.runtime.positions(step), **arguments}
