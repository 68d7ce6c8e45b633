"""A forward function with its traces, and the choice between them for each step."""

import time
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo

from attnreg._compile.partition import SplitOps
from attnreg._compile.rehearsal import rehearse
from attnreg._compile.stitch import PieceCompiler, inductor
from attnreg._compile.trace import Trace, why_untraceable
from attnreg._errors import AttnregWarning, CaptureError
from attnreg._forward.tape import Rows
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.stats import Stats
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode
from attnreg._versions import warn_if_untested

DummyStep = Callable[[Rows, str | None], AbstractContextManager[dict[str, Any]]]
"""Given the rows and a variant: the scope of a pass over padding, and the model's arguments."""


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
        warn_if_untested("torch", torch.__version__, "compile=True")
        self._forward, self._config, self._stats = forward, config, stats
        self._split_ops, self._compiler = split_ops, compiler or inductor
        self._traces: dict[str | None, list[Trace]] = {}
        self._failures: dict[str | None, str] = {}
        self._choices: dict[tuple[Rows, str | None], Trace | str] = {}

    def compile(
        self, dummy_step: DummyStep, graphs: Mapping[GraphKey, Rows], by_request: Collection[str]
    ) -> None:
        """Trace each variant, and report all graphs that will hold uncompiled code.

        `by_request` names the inputs that have a row for each request.
        """
        started, config = time.perf_counter(), self._config
        on_gpu = config.device.torch_type == "cuda" and config.step_tokens > 1
        tuned = {(key.tokens, key.variant) for key in graphs if on_gpu}
        largest = Rows(config.step_tokens, min(config.step_tokens, config.max_seqs))
        for variant in (None, *config.variants):
            traces = self._traces[variant] = []
            # Tracing at the largest size has the compiler choose indices that are wide enough.
            self._trace(dummy_step, largest, variant, by_request)
            # Some models treat one token apart, and on a GPU code made for it is a tenth faster.
            if traces and (traces[0].misfit(Rows(1, 1)) or (1, variant) in tuned):
                self._trace(dummy_step, Rows(1, 1), variant, by_request)
        self._stats.compile_seconds = time.perf_counter() - started

        for key, rows in graphs.items():
            if isinstance(reason := self.choose(rows, key.variant), str):
                if self._split_ops and key.mode is GraphMode.PIECEWISE:
                    raise CaptureError(f"split_ops needs compiled code, and {key} is {reason}")
                self._report(reason)

    def choose(self, rows: Rows, variant: str | None) -> Trace | str:
        """The compiled code for a step, or the reason that it has none."""
        if (rows, variant) not in self._choices:
            traces = self._traces.get(variant, [])
            misfits = [trace.misfit(rows) for trace in traces]
            self._choices[rows, variant] = (
                traces[misfits.index(None)]
                if None in misfits
                else f"not compiled: {misfits[-1] if misfits else self._failures.get(variant)}"
            )
        return self._choices[rows, variant]

    def _trace(
        self, dummy_step: DummyStep, rows: Rows, variant: str | None, by_request: Collection[str]
    ) -> None:
        def run(rows: Rows) -> None:
            with dummy_step(rows, variant) as arguments:
                self._forward(**arguments)

        def attempt(*, symbolic: bool) -> Trace:
            calls, ops = rehearse(run, rows), self._split_ops
            with dummy_step(rows, variant) as given:
                return Trace(self._forward, given, by_request, calls, ops, self._compile, symbolic)

        try:
            try:
                trace = attempt(symbolic=False)
            except torch._dynamo.exc.Unsupported:
                if min(rows) > 1:
                    raise
                # torch 2.11 traces some functions of a size, such as `sym_max`, only on symbols.
                trace = attempt(symbolic=True)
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
