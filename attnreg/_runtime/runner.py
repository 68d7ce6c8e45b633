"""Capture and replay of a model's forward function."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from attnreg._errors import CaptureError, ConfigError, HostReadError, StepError, describe
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Plan
from attnreg._runtime.backend import Mixer
from attnreg._runtime.batch import Batch
from attnreg._runtime.cache import Cache
from attnreg._runtime.capture import Capture
from attnreg._runtime.compile.partition import SplitOps, check_split_ops
from attnreg._runtime.compile.stitch import PieceCompiler
from attnreg._runtime.dispatch import GraphKey
from attnreg._runtime.drivers.base import Driver
from attnreg._runtime.runtime import PreparedStep, Runtime
from attnreg._runtime.stats import Stats, count_step
from attnreg._runtime.tensors import Inputs, Outputs, Result, TokenInput
from attnreg._runtime.verify import Probe
from attnreg._specs.modes import GraphMode

if TYPE_CHECKING:
    from attnreg._runtime.compile.model import CompiledModel

Model = Callable[..., Any]


@dataclass(frozen=True)
class _Captured:
    program: list[Callable[[], object]]
    result: Result
    buffers: list[torch.Tensor]


class Runner:
    """Captures a model's graphs, then runs each batch in the best way that the plan allows.

    Constructing it warms up and captures; nothing is compiled or captured after that. If that
    fails, all that it allocated is released.

    Args:
        plan: What to run.
        forward: The model. It takes int32 `positions` and each input as keywords, and `variant`
            if the config has any. It calls `attention` or `recurrent` once for each of the plan's
            layers, and returns any nesting of tensors with a row for each token.
        cache: The layers' memory.
        inputs: The forward function's other inputs, by name.
        split_ops: With `Config.compile`, more custom operators to keep out of piecewise graphs.
        compiler: With `Config.compile`, what compiles each piece, in place of Inductor. It is
            called like a `torch.compile` backend.
        progress: Whether to show a bar during capture, when standard error is a terminal.

    The other arguments are those of `Runtime`.

    Attributes:
        stats: Counts of how steps have run.
    """

    def __init__(
        self,
        plan: Plan,
        forward: Callable[..., Any],
        cache: Cache,
        *,
        inputs: Mapping[str, TokenInput] | None = None,
        mixers: Mapping[int, Mixer] | None = None,
        registry: Registry | None = None,
        driver: Driver | None = None,
        process_group: ProcessGroup | None = None,
        data_parallel: ProcessGroup | None = None,
        split_ops: SplitOps = (),
        compiler: PieceCompiler | None = None,
        progress: bool = True,
    ) -> None:
        if (check_split_ops(split_ops) or compiler) and not plan.config.compile:
            raise ConfigError("split_ops and compiler need a plan with compile=True")
        self.plan, self.cache, self.stats = plan, cache, Stats()
        self._forward, self._has_peers = forward, data_parallel is not None
        self._compiled: CompiledModel | None = None
        self._closed = False
        self._graphs: dict[GraphKey, _Captured] = {}
        self._runtime = Runtime(
            plan,
            cache,
            mixers=mixers,
            registry=registry,
            driver=driver,
            process_group=process_group,
            data_parallel=data_parallel,
        )
        try:
            self._inputs = Inputs(inputs or {}, plan.config.step_tokens, self._runtime.driver)
            self._outputs = Outputs(max((0, *plan.decode_sizes, *plan.mixed_sizes)))
            self._start(split_ops, compiler, progress)
        except BaseException:
            self.close()
            raise

    def prepare(self, batch: Batch) -> PreparedStep:
        """Do a step's host work ahead of `run`, for instance while the last step is running."""
        return self._runtime.prepare(batch)

    def run(self, step: Batch | PreparedStep, /, **inputs: Any) -> Any:
        """Queue one step on the current stream.

        Args:
            step: A batch, or what `prepare` made of one.
            **inputs: For each declared input, a tensor on the device, or a list or an array.

        Returns:
            The forward function's result without its padding rows. It is valid until this
            runner's next `run` or `verify`; clone what must last longer.

        Raises:
            StepError: The batch or an input is not valid, or `strict` is set and no compiled code
                fits the step. Nothing has been changed.
        """
        if self._closed:
            raise StepError("close() has been called")
        if not isinstance(step, PreparedStep):
            # Other ranks must hear of a bad input before they start the step.
            check = functools.partial(self._inputs.check, inputs) if self._has_peers else None
            step = self._runtime.prepare(step, check=check)
        if self._compiled:
            return self._run_compiled(step, inputs)
        result = self._execute(step, inputs, self._forward)
        count_step(self.stats, step)
        return result

    def verify(
        self, samples: Mapping[str, Any] | None = None, *, tolerance: float | None = None
    ) -> None:
        """Compare every graph with the eager, uncompiled model, on scratch pages and slots only.

        With several ranks, all must call it.

        Args:
            samples: Rows to draw each input from. By default floating inputs are random, and
                others hold their padding value.
            tolerance: The largest relative error in a token's row; by default, the dtype's.

        Raises:
            VerificationError: Names the first graph that differs.
        """
        keys, config = self._runtime.keys, self.plan.config
        probe = Probe(self._runtime, self.cache, self._inputs.declared, samples or {}, tolerance)
        if self._compiled and not keys:
            tokens = min(8, config.step_tokens)
            keys = [GraphKey(GraphMode.NONE, tokens, False, v) for v in (None, *config.variants)]

        def execute(step: PreparedStep, inputs: Mapping[str, Any]) -> Any:
            return self._execute(step, inputs, self._model(step) if step.key else self._forward)

        for key in keys:
            probe.compare(key, execute)

    def close(self) -> None:
        """Release the graphs, their pool and all buffers. The cache stays the caller's."""
        self._graphs.clear()
        self._compiled = None
        self._inputs, self._outputs = Inputs({}, 0, self._runtime.driver), Outputs(0)
        self._closed = True
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run_compiled(self, step: PreparedStep, inputs: Mapping[str, Any]) -> Any:
        assert self._compiled is not None
        choice = self._compiled.choose(step.padded_tokens, step.variant)
        if not isinstance(choice, str):
            result = self._execute(step, inputs, choice)
            self.stats.compiled_steps += 1
        elif self.plan.config.strict:
            raise StepError(f"strict is set, and a step of {step.num_tokens} tokens is {choice}")
        else:
            result = self._execute(step, inputs, self._forward)
            self.stats.reasons[choice] += 1
        count_step(self.stats, step)
        return result

    def _execute(self, step: PreparedStep, inputs: Mapping[str, Any], model: Model) -> Any:
        self._load(step, self._inputs.check(inputs, step.num_tokens))
        if step.key is None or step.mode is GraphMode.NONE:
            with self._runtime.forward(step):
                result = self._call(model, step)
            # Out of inference mode, so that callers can write to it, as they can to a graph's.
            return tree_map_only(torch.Tensor, torch.clone, result.first_rows(step.num_tokens))
        captured = self._graphs[step.key]
        if step.mode is GraphMode.FULL:
            captured.program[0]()
        else:
            with self._runtime.forward(step):
                for item in captured.program:
                    item()
        return captured.result.first_rows(step.num_tokens)

    def _load(self, step: PreparedStep, inputs: Mapping[str, torch.Tensor]) -> None:
        self._runtime.load(step)
        self._inputs.load(inputs, step.num_tokens, step.padded_tokens)

    def _model(self, step: PreparedStep) -> Model:
        """The compiled code for the step if there is any, or else the forward function."""
        choice = self._compiled and self._compiled.choose(step.padded_tokens, step.variant)
        return choice if callable(choice) else self._forward

    def _call(self, model: Model, step: PreparedStep) -> Result:
        return Result(model(**self._arguments(step)), step.padded_tokens)

    def _arguments(self, step: PreparedStep) -> dict[str, Any]:
        arguments: dict[str, Any] = self._inputs.views(step.padded_tokens)
        if self.plan.config.variants:
            arguments["variant"] = step.variant
        return {"positions": self._runtime.positions(step), **arguments}

    def _start(self, split_ops: SplitOps, compiler: PieceCompiler | None, progress: bool) -> None:
        started, config = time.perf_counter(), self.plan.config
        with _progress_bar(progress) as bar, self._runtime.driver.capturing():
            self._warm_up_eager_steps()
            if config.compile:
                from attnreg._runtime.compile.model import CompiledModel  # imports Dynamo

                self._compiled = CompiledModel(
                    self._forward, config, self.stats, split_ops, compiler
                )
                task = bar.add_task("Compiling", total=None)
                self._compiled.compile(self._dummy_step, self._runtime.keys)
                bar.remove_task(task)
            self._capture_all(bar)
        self.stats.capture_seconds = time.perf_counter() - started - self.stats.compile_seconds

    @contextlib.contextmanager
    def _dummy_step(
        self, tokens: int, variant: str | None, decode: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The scope of one eager pass over padding. Yields the model's arguments."""
        key = GraphKey(GraphMode.NONE, tokens, decode, variant)
        step = self._runtime.prepare_capture(key, eager=True)
        self._load(step, {})
        with self._runtime.forward(step):
            yield self._arguments(step)

    def _capture_all(self, bar: Progress) -> None:
        for key in bar.track(self._runtime.keys, description="Capturing graphs"):
            try:
                self._graphs[key] = self._capture(key)
            except Exception as error:
                kind = HostReadError if isinstance(error, HostReadError) else CaptureError
                raise kind(f"cannot capture {key}: {describe(error)}") from error

    def _warm_up_eager_steps(self) -> None:
        """Build the kernels that steps outside graphs use, and check the model's calls."""
        config = self.plan.config
        for variant in (None, *config.variants):
            for decode in (False, True):
                with self._dummy_step(config.query_len, variant, decode) as arguments:
                    Result(self._forward(**arguments), config.query_len)

    def _capture(self, key: GraphKey) -> _Captured:
        runtime, step = self._runtime, self._runtime.prepare_capture(key)
        model = self._model(step)
        self._load(step, {})
        # Libraries pick and build kernels for each new shape, which cannot be done in a capture.
        with runtime.forward(step):
            self._outputs.store(self._call(model, step))
        self._inputs.load({}, 0, key.tokens)

        piecewise, stitched = key.mode is GraphMode.PIECEWISE, model is not self._forward
        capture = Capture(runtime.driver, piecewise=piecewise, stitched=stitched)
        # The backends' shared device work belongs inside a full graph, and before the pieces.
        scopes: list[AbstractContextManager[object]] = [capture, runtime.forward(step)]
        outer, inner = reversed(scopes) if capture.piecewise else scopes
        with outer, inner:
            result = self._call(model, step)
            if any(leaf is not None for leaf in result.leaves):
                capture.resume()  # compiled code may end on an eager piece
            self._outputs.store(result)
        self.stats.graphs += capture.graphs
        return _Captured(capture.program, result, capture.buffers)


def _progress_bar(wanted: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shown = wanted and console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=not shown)
