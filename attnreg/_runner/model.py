"""A forward function with its buffers, its compiled code and its graphs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from attnreg._errors import AttnregWarning
from attnreg._forward.tape import Rows
from attnreg._graphs.dispatch import GraphKey
from attnreg._metadata.batch import HostInts
from attnreg._runner.inputs import Input, Inputs
from attnreg._runner.outputs import Outputs, Result
from attnreg._runner.prepared import PreparedStep
from attnreg._runner.runtime import Runtime
from attnreg._runner.state_history import SlotNotes, StateHistory
from attnreg._specs.modes import GraphMode

if TYPE_CHECKING:
    from attnreg._compile.model import CompiledModel

Forward: TypeAlias = Callable[..., Any]

_LATE_AUTOCAST = (
    "autocast around a step has no effect: every step computes as the graphs were captured. "
    "Start the runner, or call recapture(), inside the autocast"
)


@dataclass(frozen=True)
class Captured:
    """One key's `Capture.program`, where it leaves its result, and the memory that it needs.

    Attributes:
        loads: Whether it is one graph that also derives the step's metadata.
        more_passes: In a drafter's loop, those after the first.
    """

    program: list[Callable[[], object]]
    result: Result
    buffers: list[torch.Tensor]
    loads: bool
    more_passes: int = 0


Graphs: TypeAlias = dict[GraphKey | None, Captured]


class Model:
    """The model as steps call it.

    Attributes:
        compiled: Its compiled forms, once there are any.
        autocast: The dtype of the autocast that was in force at the start, if any.
    """

    def __init__(
        self,
        forward: Forward,
        inputs: Mapping[str, Input],
        runtime: Runtime,
        slot_notes: SlotNotes | None,
    ) -> None:
        self.forward, self.runtime = forward, runtime
        plan, driver = runtime.plan, runtime.driver
        self.inputs = Inputs(inputs, plan.config, driver)
        largest = max((0, *plan.decode_sizes, *plan.ragged_sizes, *plan.mixed_sizes))
        self.outputs = Outputs(largest, plan.config.max_seqs, driver)
        self.graphs: Graphs = {}
        self.loop_graphs: Graphs = {}
        self.compiled: CompiledModel | None = None
        self._device_type = driver.device.type
        self.autocast = self._current_autocast()
        copier, held = runtime._copy_state, runtime._checker.drafts.held
        most = 0 if held is None else plan.config.speculative_tokens
        self.state_history = StateHistory(copier, held, most) if copier.tensors else None
        if self.state_history:
            runtime._guards.append(self.state_history.check)
            if slot_notes:
                self.state_history.resume(slot_notes)

    def execute(
        self, code: Forward, step: PreparedStep, inputs: Mapping[str, Any], loops: bool = False
    ) -> Any:
        """Load a step, and replay its graphs, or with `loops` its loop's, or else call `code`."""
        is_frozen = self.graphs or self.compiled
        if is_frozen and (autocast := self._current_autocast()) is not self.autocast:
            if autocast:
                warnings.warn(_LATE_AUTOCAST, AttnregWarning, stacklevel=3)
            with self.as_at_start():
                return self.execute(code, step, inputs, loops)
        values = self.inputs.check(inputs, step.num_tokens, step.num_requests)
        self.outputs.reclaim()
        captured = (self.loop_graphs if loops else self.graphs).get(step.key)
        if captured and captured.loads:
            self.runtime._load(step, values, captured.program[0])
            rows = self.outputs.lend(captured.result, step)
        else:
            self.runtime._load(step, values)
            rows = self._replay(captured, step) if captured else self._run_eagerly(code, step)
        if self.state_history:
            self.state_history.record(step._batch, captured.more_passes if captured else 0)
        return rows

    def copy_state(
        self, sources: HostInts | torch.Tensor, targets: HostInts | torch.Tensor
    ) -> None:
        history = self.state_history
        with history.copying(sources, targets) if history else contextlib.nullcontext():
            self.runtime.copy_state(sources, targets)

    def on_scratch(self) -> AbstractContextManager[object]:
        return self.state_history.on_scratch() if self.state_history else contextlib.nullcontext()

    def _replay(self, captured: Captured, step: PreparedStep) -> Any:
        if step.mode is GraphMode.FULL:
            captured.program[0]()
        else:
            with self.runtime.forward(step):
                for item in captured.program:
                    item()
        return self.outputs.lend(captured.result, step)

    def _run_eagerly(self, code: Forward, step: PreparedStep) -> Any:
        with self.runtime.forward(step):
            result = self.call(code, step)
        # Out of inference mode, so that callers can write to it, as they can to a graph's.
        return result.copied(step)

    def as_at_start(self) -> AbstractContextManager[object]:
        """A scope with the start's autocast. Graphs would outlive its cache of cast weights."""
        dtype = self.autocast
        if dtype is None and self._current_autocast() is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, dtype, dtype is not None, cache_enabled=False)

    def _current_autocast(self) -> torch.dtype | None:
        kind = self._device_type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def choose(self, step: PreparedStep) -> Forward | str:
        """The code for a step, or the reason that it cannot be compiled code as was asked."""
        if self.compiled is None:
            return self.forward
        return self.compiled.choose(Rows(step.padded_tokens, step.padded_requests), step.variant)

    def code_for(self, step: PreparedStep) -> Forward:
        """The compiled code for the step if there is any, or else the forward function."""
        return self.forward if isinstance(choice := self.choose(step), str) else choice

    def call(self, code: Forward, step: PreparedStep) -> Result:
        return Result(code(**self.arguments(step)), Rows(step.padded_tokens, step.padded_requests))

    @contextlib.contextmanager
    def dummy_step(
        self, rows: Rows, variant: str | None, decode: bool = False, ragged: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The scope of one eager pass over padding. Yields the model's arguments."""
        step = self.runtime._prepare_dummy(rows.tokens, rows.requests, decode, ragged, variant)
        self.runtime._load(step, self.inputs.no_values)
        with self.runtime.forward(step):
            yield self.arguments(step)

    def close(self) -> None:
        """Let go of all memory, though a traceback may still hold this object."""
        del self.inputs, self.outputs, self.graphs, self.loop_graphs, self.compiled
        del self.state_history

    def arguments(self, step: PreparedStep) -> dict[str, Any]:
        arguments: dict[str, Any] = self.inputs.views(step)
        if self.runtime.plan.config.variants:
            arguments["variant"] = step.variant
        return {"positions": self.runtime.positions(step), **arguments}
