"""A forward function with its buffers, its compiled code and its graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from attnreg._forward.tape import Rows
from attnreg._graphs.dispatch import GraphKey
from attnreg._runner.inputs import Input, Inputs
from attnreg._runner.outputs import Outputs, Result
from attnreg._runner.runtime import PreparedStep, Runtime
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

    def __init__(self, forward: Forward, inputs: Mapping[str, Input], runtime: Runtime) -> None:
        self.forward, self.runtime = forward, runtime
        plan = runtime.plan
        self.inputs = Inputs(inputs, plan.config, runtime.driver)
        self.outputs = Outputs(
            max((0, *plan.decode_sizes, *plan.mixed_sizes)), plan.config.max_seqs
        )
        self.graphs: dict[GraphKey, Captured] = {}
        self.compiled: CompiledModel | None = None

    def execute(self, code: Forward, step: PreparedStep, inputs: Mapping[str, Any]) -> Any:
        """Load a step, and replay its graphs or else call `code`."""
        self.runtime._load(step, self.inputs.check(inputs, step.num_tokens, step.num_requests))
        if step.key is None or step.mode is GraphMode.NONE:
            with self.runtime.forward(step):
                result = self.call(code, step)
            # Out of inference mode, so that callers can write to it, as they can to a graph's.
            return tree_map_only(torch.Tensor, torch.clone, result.real_rows(step))
        captured = self.graphs[step.key]
        if step.mode is GraphMode.FULL:
            captured.program[0]()
        else:
            with self.runtime.forward(step):
                for item in captured.program:
                    item()
        return captured.result.real_rows(step)

    def choose(self, step: PreparedStep) -> Forward | str:
        """The code for a step, or the reason that it cannot be compiled code as was asked."""
        if self.compiled is None:
            return self.forward
        return self.compiled.choose(Rows(step.padded_tokens, step.padded_requests), step.variant)

    def code_for(self, step: PreparedStep) -> Forward:
        """The compiled code for the step if there is any, or else the forward function."""
        return self.forward if isinstance(choice := self.choose(step), str) else choice

    def call(self, code: Forward, step: PreparedStep) -> Result:
        return Result(code(**self._arguments(step)), Rows(step.padded_tokens, step.padded_requests))

    @contextlib.contextmanager
    def dummy_step(
        self, rows: Rows, variant: str | None, decode: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The scope of one eager pass over padding. Yields the model's arguments."""
        step = self.runtime._prepare_dummy(rows.tokens, rows.requests, decode, variant)
        self.runtime._load(step, self.inputs.no_values)
        with self.runtime.forward(step):
            yield self._arguments(step)

    def close(self) -> None:
        """Let go of all memory, though a traceback may still hold this object."""
        del self.inputs, self.outputs, self.graphs, self.compiled

    def _arguments(self, step: PreparedStep) -> dict[str, Any]:
        arguments: dict[str, Any] = self.inputs.views(step)
        if self.runtime.plan.config.variants:
            arguments["variant"] = step.variant
        return {"positions": self.runtime.positions(step), **arguments}
