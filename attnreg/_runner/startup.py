"""A runner's start: warm-up, compiling, and the capture of every graph."""

import time
from contextlib import AbstractContextManager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from attnreg._compile.partition import SplitOps
from attnreg._compile.stitch import PieceCompiler
from attnreg._errors import CaptureError, HostReadError, describe
from attnreg._forward.context import current_context
from attnreg._forward.tape import Rows
from attnreg._graphs.capture import Capture
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.stats import Stats
from attnreg._runner.model import Captured, Model
from attnreg._runner.outputs import Result
from attnreg._specs.modes import GraphMode


def start(
    model: Model, stats: Stats, split_ops: SplitOps, compiler: PieceCompiler | None, progress: bool
) -> None:
    """Do all that must never happen during a step."""
    started, runtime = time.perf_counter(), model.runtime
    config = runtime.plan.config
    with _progress_bar(progress) as bar, runtime.driver.capturing():
        _warm_up_eager_steps(model)
        if config.compile:
            from attnreg._compile.model import CompiledModel  # imports Dynamo

            model.compiled = CompiledModel(model.forward, config, stats, split_ops, compiler)
            task = bar.add_task("Compiling", total=None)
            steps = {key: runtime.prepare_capture(key) for key in runtime.keys}
            graphs = {key: Rows(s.padded_tokens, s.padded_requests) for key, s in steps.items()}
            model.compiled.compile(model.dummy_step, graphs, model.inputs.by_request)
            bar.remove_task(task)
        for key in bar.track(runtime.keys, description="Capturing graphs"):
            try:
                model.graphs[key] = _capture(model, key, stats)
            except Exception as error:
                kind = HostReadError if isinstance(error, HostReadError) else CaptureError
                raise kind(f"cannot capture {key}: {describe(error)}") from error
    stats.capture_seconds = time.perf_counter() - started - stats.compile_seconds
    stats.graph_pool_bytes = runtime.driver.pool_bytes()
    stats.buffer_bytes = model.inputs.nbytes + model.outputs.nbytes


def _warm_up_eager_steps(model: Model) -> None:
    """Build the kernels that steps outside graphs use, and check the model's calls."""
    config = model.runtime.plan.config

    def run(rows: Rows, variant: str | None, decode: bool) -> bool:
        with model.dummy_step(rows, variant, decode) as arguments:
            Result(model.forward(**arguments), rows)
            return bool(model.inputs.by_request or current_context().per_request)

    for variant in (None, *config.variants):
        for decode in (False, True):
            uses_requests = run(Rows(config.query_len, 1), variant, decode)
        # With more tokens than requests, a result that has the other one's rows shows.
        if uses_requests and config.query_len == 1 < config.step_tokens:
            run(Rows(2, 1), variant, False)


def _capture(model: Model, key: GraphKey, stats: Stats) -> Captured:
    runtime = model.runtime
    step = runtime.prepare_capture(key)
    code = model.code_for(step)
    runtime._load(step, model.inputs.no_values)
    # Libraries pick and build kernels for each new shape, which cannot be done in a capture.
    with runtime.forward(step):
        model.outputs.store(model.call(code, step))
    model.inputs.clear(step)

    piecewise, stitched = key.mode is GraphMode.PIECEWISE, code is not model.forward
    capture = Capture(runtime.driver, piecewise=piecewise, stitched=stitched)
    # The backends' shared device work belongs inside a full graph, and before the pieces.
    scopes: list[AbstractContextManager[object]] = [capture, runtime.forward(step)]
    outer, inner = reversed(scopes) if piecewise else scopes
    with outer, inner:
        result = model.call(code, step)
        if any(leaf is not None for leaf in result.leaves):
            capture.resume()  # compiled code may end on an eager piece
        model.outputs.store(result)
    stats.graphs += capture.graphs
    return Captured(capture.program, result, capture.buffers)


def _progress_bar(wanted: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shown = wanted and console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=not shown)
