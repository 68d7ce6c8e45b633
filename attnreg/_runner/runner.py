"""Running each batch through a model's graphs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from attnreg._compile.partition import SplitOps, check_split_ops
from attnreg._compile.stitch import PieceCompiler
from attnreg._contract.backend import Mixer
from attnreg._contract.cache import Cache
from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.stats import Stats
from attnreg._metadata.batch import Batch
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Plan
from attnreg._runner.model import Forward, Model
from attnreg._runner.runtime import PreparedStep, Runtime
from attnreg._runner.startup import start
from attnreg._runner.tensors import TokenInput
from attnreg._runner.verify import Probe
from attnreg._specs.modes import GraphMode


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
        self._has_peers = data_parallel is not None
        self._model: Model | None = None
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
            self._model = Model(forward, inputs or {}, self._runtime)
            start(self._model, self.stats, split_ops, compiler, progress)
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
        model = self._open_model()
        if not isinstance(step, PreparedStep):
            # Other ranks must hear of a bad input before they start the step.
            check = functools.partial(model.inputs.check, inputs) if self._has_peers else None
            step = self._runtime.prepare(step, check=check)
        if model.compiled is None:
            result = self._execute(model, model.forward, step, inputs)
        elif callable(choice := model.compiled.choose(step.padded_tokens, step.variant)):
            result = self._execute(model, choice, step, inputs)
            self.stats.compiled_steps += 1
        elif self.plan.config.strict:
            raise StepError(f"strict is set, and a step of {step.num_tokens} tokens is {choice}")
        else:
            result = self._execute(model, model.forward, step, inputs)
            self.stats.reasons[choice] += 1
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
        model, keys, config = self._open_model(), self._runtime.keys, self.plan.config
        probe = Probe(self._runtime, self.cache, model.inputs.declared, samples or {}, tolerance)
        if model.compiled and not keys:
            tokens = min(8, config.step_tokens)
            keys = [GraphKey(GraphMode.NONE, tokens, False, v) for v in (None, *config.variants)]

        def execute(step: PreparedStep, inputs: Mapping[str, Any]) -> Any:
            return self._execute(
                model, model.code_for(step) if step.key else model.forward, step, inputs
            )

        for key in keys:
            probe.compare(key, execute)

    def close(self) -> None:
        """Release the graphs, their pool and all buffers. The cache stays the caller's."""
        if self._model:
            self._model.close()
            self._model = None
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open_model(self) -> Model:
        if self._model is None:
            raise StepError("close() has been called")
        return self._model

    def _execute(
        self, model: Model, code: Forward, step: PreparedStep, inputs: Mapping[str, Any]
    ) -> Any:
        model.load(step, model.inputs.check(inputs, step.num_tokens))
        if step.key is None or step.mode is GraphMode.NONE:
            with self._runtime.forward(step):
                result = model.call(code, step)
            # Out of inference mode, so that callers can write to it, as they can to a graph's.
            return tree_map_only(torch.Tensor, torch.clone, result.first_rows(step.num_tokens))
        captured = model.graphs[step.key]
        if step.mode is GraphMode.FULL:
            captured.program[0]()
        else:
            with self._runtime.forward(step):
                for item in captured.program:
                    item()
        return captured.result.first_rows(step.num_tokens)


def count_step(stats: Stats, step: PreparedStep) -> None:
    stats.steps[step.mode] += 1
    stats.tokens += step.num_tokens
    stats.padding_tokens += step.padded_tokens - step.num_tokens
    if step.reason:
        stats.reasons[step.reason] += 1
