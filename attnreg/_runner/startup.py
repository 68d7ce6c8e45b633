"""A runner's start: warm-up, compiling, and the capture of every graph."""

import functools
import itertools
import time
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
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
from attnreg._runner.loop import Loop, LoopCapture
from attnreg._runner.model import Captured, Forward, Model
from attnreg._runner.outputs import Result
from attnreg._runner.ranks import Ranks, together
from attnreg._runner.survey import Survey
from attnreg._specs.modes import GraphMode


def start(
    model: Model,
    ranks: Ranks,
    stats: Stats,
    loop: Loop | None,
    split_ops: SplitOps,
    compiler: PieceCompiler | None,
    progress: bool,
) -> None:
    """Do all that must never happen during a step."""
    started, runtime = time.perf_counter(), model.runtime
    # Entering and leaving these can fail too, so both are part of a stage that all ranks hear of.
    with ExitStack() as scopes:
        with together(ranks):
            bar = scopes.enter_context(_progress_bar(progress))
            scopes.enter_context(runtime.driver.capturing())
            scopes.enter_context(model.as_at_start())
            _warm_up_eager_steps(model)
            if loops := loop and LoopCapture(loop, model):
                loops.warm_up()
        if runtime.plan.config.compile:
            task = bar.add_task("Compiling", total=None)
            with together(ranks):
                _compile(model, stats, split_ops, compiler)
            bar.remove_task(task)
        for key in bar.track(runtime.keys, description="Capturing graphs"):
            with together(ranks):
                try:
                    model.graphs[key] = _capture(model, key, stats)
                    if loops and loops.fits(key):
                        model.loop_graphs[key] = loops.capture(key)
                        stats.graphs += 1
                except Exception as error:
                    kind = HostReadError if isinstance(error, HostReadError) else CaptureError
                    raise kind(f"cannot capture {key}: {describe(error)}") from error
        with together(ranks):
            if model.graphs or model.compiled:
                _watch_weights(model)
            scopes.close()
    stats.capture_seconds = time.perf_counter() - started - stats.compile_seconds
    stats.graph_pool_bytes = runtime.driver.pool_bytes()
    stats.buffer_bytes = model.inputs.nbytes + model.outputs.nbytes + (loops.nbytes if loops else 0)


def _warm_up_eager_steps(model: Model) -> None:
    """Build the kernels that steps outside graphs use, and check the model's calls."""
    config = model.runtime.plan.config

    def run(rows: Rows, variant: str | None, decode: bool, ragged: bool = False) -> bool:
        with model.dummy_step(rows, variant, decode, ragged) as arguments:
            version = arguments["positions"]._version
            Result(model.forward(**arguments), rows)
            if arguments["positions"]._version != version:
                model.forward = functools.partial(_on_copied_positions, model.forward)
            return bool(model.inputs.by_request or current_context().per_request)

    for variant in (None, *config.variants):
        for decode in (False, True):
            uses_requests = run(Rows(config.query_len, 1), variant, decode)
        if model.runtime._preparer.takes_ragged:
            run(Rows(config.query_len, 1), variant, False, ragged=True)
        # With more tokens than requests, a result that has the other one's rows shows. And a
        # single row may have other strides than several, which a state kernel is built for.
        if (
            uses_requests or model.runtime.plan.scratch_slots
        ) and config.query_len == 1 < config.step_tokens:
            run(Rows(2, 1), variant, False)


def _on_copied_positions(forward: Forward, /, *, positions: torch.Tensor, **inputs: Any) -> Any:
    """For a model that writes to its positions, which backends read too."""
    return forward(positions=positions.clone(), **inputs)


def _compile(
    model: Model, stats: Stats, split_ops: SplitOps, compiler: PieceCompiler | None
) -> None:
    from attnreg._compile.model import CompiledModel  # imports Dynamo

    runtime = model.runtime
    model.compiled = CompiledModel(model.forward, runtime.plan.config, stats, split_ops, compiler)
    steps = {key: runtime.prepare_capture(key) for key in runtime.keys}
    graphs = {key: Rows(step.padded_tokens, step.padded_requests) for key, step in steps.items()}
    model.compiled.compile(model.dummy_step, graphs, model.inputs.by_request)


def _watch_weights(model: Model) -> None:
    """Watch what the graphs read, as seen at the largest size and the smallest."""
    runtime, config = model.runtime, model.runtime.plan.config
    keys = runtime.keys or [GraphKey(GraphMode.NONE, config.query_len, False, None)]
    mixers = {
        layer: (mixer, [torch.zeros_like(tensor[:1]) for tensor in state])
        for layer, (mixer, state) in runtime._mixers.items()
        if any(key.mode is GraphMode.FULL for key in keys)
    }
    survey = Survey(runtime.driver, mixers)
    for key, variant in itertools.product(keys[:: len(keys) - 1 or 1], (None, *config.variants)):
        step = runtime.prepare_capture(key._replace(variant=variant))
        model.inputs.clear(step)
        survey.run(model.forward, model.arguments(step), step.padded_requests)
    for weight in survey.weights:
        runtime._tensors.add_weight(weight)
    runtime._tensors.add_modules(survey.modules.values())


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
    load = runtime._load_in_graph(key)
    with outer:
        if load:
            load()
        with inner:
            result = model.call(code, step)
            if any(leaf is not None for leaf in result.leaves):
                capture.resume()  # compiled code may end on an eager piece
            model.outputs.store(result)
    stats.graphs += capture.graphs
    return Captured(capture.program, result, capture.buffers, loads=load is not None)


def _progress_bar(wanted: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shown = wanted and console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=not shown)
