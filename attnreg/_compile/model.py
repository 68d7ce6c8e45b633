"""A forward function with its traces, and the choice between them for each step."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from attnreg._compile.partition import SplitOps
from attnreg._compile.stitch import PieceCompiler, inductor
from attnreg._compile.trace import Trace, why_untraceable
from attnreg._errors import AttnregWarning, CaptureError
from attnreg._forward.tape import rehearse
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.stats import Stats
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode

DummyStep = Callable[[int, str | None], AbstractContextManager[dict[str, Any]]]
"""Given a size and a variant: the scope of a pass over padding, and the model's arguments."""


class CompiledModel:
    """Holds compiled code for each variant, where the model allows it."""

    def __init__(
        self,
        forward: Callable[..., Any],
        config: Config,
        stats: Stats,
        split_ops: SplitOps,
        compiler: PieceCompiler | None,
    ) -> None:
        self._forward, self._config, self._stats = forward, config, stats
        self._split_ops, self._compiler = split_ops, compiler or inductor
        self._traces: dict[str | None, list[Trace]] = {}
        self._failures: dict[str | None, str] = {}
        self._choices: dict[tuple[int, str | None], Trace | str] = {}

    def compile(self, dummy_step: DummyStep, keys: Sequence[GraphKey]) -> None:
        """Trace each variant, and report all graphs that will hold uncompiled code."""
        started, config = time.perf_counter(), self._config
        on_gpu = config.device.platform == "cuda" and config.step_tokens > 1
        tuned = {(key.tokens, key.variant) for key in keys if on_gpu}
        for variant in (None, *config.variants):
            traces = self._traces[variant] = []
            # Tracing at the largest size has the compiler choose indices that are wide enough.
            self._trace(dummy_step, config.step_tokens, variant)
            # Some models treat one token apart, and on a GPU code made for it is a tenth faster.
            if traces and (traces[0].misfit(1) or (1, variant) in tuned):
                self._trace(dummy_step, 1, variant)
        self._stats.compile_seconds = time.perf_counter() - started

        for key in keys:
            if isinstance(reason := self.choose(key.tokens, key.variant), str):
                if self._split_ops and key.mode is GraphMode.PIECEWISE:
                    raise CaptureError(f"split_ops needs compiled code, and {key} is {reason}")
                self._report(reason)

    def choose(self, tokens: int, variant: str | None) -> Trace | str:
        """The compiled code for a step, or the reason that it has none."""
        if (tokens, variant) not in self._choices:
            traces = self._traces.get(variant, [])
            misfits = [trace.misfit(tokens) for trace in traces]
            self._choices[tokens, variant] = (
                traces[misfits.index(None)]
                if None in misfits
                else f"not compiled: {misfits[-1] if misfits else self._failures.get(variant)}"
            )
        return self._choices[tokens, variant]

    def _trace(self, dummy_step: DummyStep, tokens: int, variant: str | None) -> None:
        def run(tokens: int) -> None:
            with dummy_step(tokens, variant) as arguments:
                self._forward(**arguments)

        try:
            calls = rehearse(run, tokens)
            with dummy_step(tokens, variant) as arguments:
                trace = Trace(self._forward, arguments, calls, self._split_ops, self._compile)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._failures[variant] = why_untraceable(error)
            self._report(f"not compiled: {self._failures[variant]}", error)
        else:
            self._traces[variant].insert(0, trace)

    def _compile(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._stats.compilations += 1
        return self._compiler(module, inputs)

    def _report(self, reason: str, cause: Exception | None = None) -> None:
        if self._config.strict:
            raise CaptureError(f"strict is set, and the model is {reason}") from cause
        if reason not in self._stats.not_compiled:
            self._stats.not_compiled.append(reason)
            warnings.warn(f"the model is {reason}", AttnregWarning, stacklevel=2)
