"""Running each batch through a model's graphs."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.distributed import ProcessGroup

from attnreg._compile.partition import SplitOps, check_split_ops
from attnreg._compile.stitch import PieceCompiler
from attnreg._contract.backend import Mixer
from attnreg._contract.cache import Cache
from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._graphs.stats import Stats
from attnreg._metadata.batch import Batch, HostInts
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.plan import Plan
from attnreg._runner.inputs import RequestInput, TokenInput
from attnreg._runner.loop import Loop, run_one_by_one
from attnreg._runner.model import Model
from attnreg._runner.prepared import PreparedStep
from attnreg._runner.ranks import Ranks, together
from attnreg._runner.runtime import Runtime
from attnreg._runner.startup import start
from attnreg._runner.state_history import SlotNotes
from attnreg._runner.verify import verify, verifying

_NO_LOOP_GRAPH = (
    "a loop ran pass by pass: one graph needs a full graph for the first pass, backends with no "
    "replay hook, and CUDA or the CPU"
)


class Runner:
    """Captures a model's graphs, then runs each batch in the best way that the plan allows.

    Constructing it warms up and captures; no step compiles or captures anything. If it
    fails, all that it allocated is released. Calls from several threads take turns.

    Args:
        plan: What to run.
        forward: The model. It takes int32 `positions` and each input as keywords, and `variant`
            if the config has any. It runs each of the plan's layers once through attnreg, and
            returns any nesting of tensors with a row for each token, or if marked with
            `per_request`, for each request.
        cache: The layers' memory.
        inputs: The forward function's other inputs, by name.
        loop: For a drafter, what `run_loop` does. It is captured too.
        split_ops: With `Config.compile`, more custom operators to keep out of piecewise graphs.
        compiler: With `Config.compile`, what compiles each piece, in place of Inductor. It is
            called like a `torch.compile` backend.
        progress: Whether to show a bar during capture, when standard error is a terminal.

    The other arguments are those of `Runtime`.

    Attributes:
        cache: The one that the graphs were captured with. After `release`, delete it to free it.
        stats: Counts of how steps have run.
    """

    def __init__(
        self,
        plan: Plan,
        forward: Callable[..., Any],
        cache: Cache,
        *,
        inputs: Mapping[str, TokenInput | RequestInput] | None = None,
        loop: Loop | None = None,
        mixers: Mapping[int, Mixer] | None = None,
        registry: Registry | None = None,
        driver: Driver | None = None,
        process_group: ProcessGroup | None = None,
        data_parallel: ProcessGroup | None = None,
        split_ops: SplitOps = (),
        compiler: PieceCompiler | None = None,
        progress: bool = True,
    ) -> None:
        self._ranks: Ranks = (process_group, data_parallel)
        with together(self._ranks):
            if (check_split_ops(split_ops) or compiler) and not plan.config.compile:
                raise ConfigError("split_ops and compiler need a plan with compile=True")
            if not callable(forward):
                raise ConfigError(f"forward must be a function or a module, not {forward!r}")
            if not isinstance(inputs or {}, Mapping):
                raise ConfigError(f"inputs must be a dict of declarations by name, not {inputs!r}")
            if not isinstance(loop, Loop | None):
                raise ConfigError(f"loop must be an attnreg.Loop, not {type(loop).__name__}")
            self._forward, self._inputs = forward, dict(inputs or {})
            registry = registry_or_installed(registry)
        self._loop = loop
        self.plan, self.cache, self.stats = plan, cache, Stats()
        self._has_peers = data_parallel is not None
        self._model: Model | None = None
        self._captured_cache: Cache | None = None
        self._is_closed, self._lock = False, threading.RLock()
        self._slot_notes: SlotNotes | None = None
        self._start = functools.partial(
            start, loop=loop, split_ops=split_ops, compiler=compiler, progress=progress
        )
        self._new_runtime = functools.partial(
            Runtime,
            plan,
            mixers=mixers,
            registry=registry,
            driver=driver,
            process_group=process_group,
            data_parallel=data_parallel,
        )
        self.recapture(cache)

    def prepare(self, batch: Batch) -> PreparedStep:
        """Do a step's host work ahead of `run`, for instance while the last step is running."""
        return self._open_model(batch).runtime.prepare(batch)

    def run(self, step: Batch | PreparedStep, /, **inputs: Any) -> Any:
        """Queue one step on the current stream.

        Args:
            step: A batch, or what `prepare` made of one.
            **inputs: For each declared input, a tensor on the device, or a list or an array.

        Returns:
            The forward function's result without its padding rows. It is valid until this
            runner's next `run` or `verify`; clone what must last longer.

        Raises:
            StepError: The batch or an input is not valid, `strict` is set and no compiled code
                fits the step, a weight or an entry of the cache has been replaced, or the device
                has found a fault in an earlier step's page table. This step has changed nothing.
        """
        with self._lock:
            return self._run(step, inputs)

    def run_loop(self, batch: Batch, /, **inputs: Any) -> Any:
        """Queue all passes of the runner's `loop`. Each adds a token to each request.

        Args:
            batch: The first pass, of one token a request. Its pages must hold the last pass too.
            **inputs: The first pass's, as for `run`.

        Returns:
            The forward function's result, with each tensor as `[requests, passes, ...]`. It is
            valid for as long as one from `run`.

        Raises:
            StepError: As `run` does.
        """
        with self._lock:
            model, loop, stats = self._open_model(batch), self._loop, self.stats
            if loop is None:
                raise StepError("run_loop needs a runner that was given loop=attnreg.Loop(...)")
            check = (
                functools.partial(_check_inputs, model, batch, inputs) if self._has_peers else None
            )
            step = model.runtime.prepare(batch, check=check, _passes=loop.passes)
            if drafts := step._batch.drafts:
                drafts.rejected = model.outputs.protected(drafts.rejected)
            if step.key not in model.loop_graphs:
                result = run_one_by_one(loop, step, inputs, model.outputs, self._run)
                stats.reasons[_NO_LOOP_GRAPH] += 1
                return result
            result = self._run(step, inputs, loops=True)
            stats.tokens += (loop.passes - 1) * step.num_tokens
            stats.padding_tokens += (loop.passes - 1) * (step.padded_tokens - step.num_tokens)
            return result

    def _run(
        self, step: Batch | PreparedStep, inputs: Mapping[str, Any], loops: bool = False
    ) -> Any:
        model, stats = self._open_model(step), self.stats
        if not isinstance(step, PreparedStep):
            # Other ranks must hear of a bad input before they start the step.
            check = (
                functools.partial(_check_inputs, model, step, inputs) if self._has_peers else None
            )
            step = model.runtime.prepare(step, check=check)
        code = model.choose(step)
        if not isinstance(code, str):
            result = model.execute(code, step, inputs, loops)
            stats.compiled_steps += code is not model.forward
        elif self.plan.config.strict:
            raise StepError(f"strict is set, and a step of {step.num_tokens} tokens is {code}")
        else:
            result = model.execute(model.forward, step, inputs, loops)
            stats.reasons[code] += 1
        stats.steps[step.mode] += 1
        stats.tokens += step.num_tokens
        stats.padding_tokens += step.padded_tokens - step.num_tokens
        if step.reason:
            stats.reasons[step.reason] += 1
        return result

    def accept(self, step: PreparedStep, nodes: HostInts | torch.Tensor) -> None:
        """As `Runtime.accept`: keep one path of each request's tree, after the step's `run`."""
        with self._lock:
            self._open_model().runtime.accept(step, nodes)

    def copy_state(
        self, sources: HostInts | torch.Tensor, targets: HostInts | torch.Tensor
    ) -> None:
        """As `Runtime.copy_state`: start requests from copies of other slots' state."""
        with self._lock:
            self._open_model().copy_state(sources, targets)

    def synchronize(self) -> None:
        """Wait for the steps that have been queued.

        Raises:
            StepError: The device found a fault in the page table of one.
        """
        with self._lock:
            self._open_model().runtime.synchronize()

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
            VerificationError: Names the first graph that differs, or what has been replaced, on
                any rank.
        """
        with self._lock:
            with verifying(self._ranks):
                model = self._open_model()
            with model.on_scratch():
                verify(model, self._ranks, self.cache, samples or {}, tolerance)

    def release(self) -> None:
        """Free the graphs, their pool, the backends and all buffers, until `recapture`.

        The cache and the weights stay the caller's, and may now be moved, freed or replaced.

        Raises:
            StepError: As `synchronize` does, once all has been freed.
        """
        with self._lock:
            if model := self._model:
                self._model = self._captured_cache = None
                if model.state_history:
                    self._slot_notes = model.state_history.notes()
                model.close()
                model.runtime.close()

    def recapture(self, cache: Cache | None = None) -> None:
        """Compile and capture again, over the weights as they now are.

        It releases first. If it fails, the runner stays released. With several ranks, all must
        call it. Steps that were prepared earlier must be prepared again.

        Args:
            cache: A new cache, of any size. By default, `self.cache` again.
        """
        if self._is_closed:
            raise StepError("close() has been called")
        with self._lock:
            with together(self._ranks):
                self.release()
                if cache is None and getattr(self, "cache", None) is None:
                    raise ConfigError("the runner has no cache; give it an attnreg.Cache")
            cache = self.cache if cache is None else cache
            runtime = self._new_runtime(cache)
            self.plan = runtime.plan
            self.stats._reset_start()
            try:
                with together(self._ranks):
                    self._model = Model(self._forward, self._inputs, runtime, self._slot_notes)
                with self._model.on_scratch():
                    self._start(self._model, self._ranks, self.stats)
            except BaseException:
                self.release()
                runtime.close()
                raise
            self.cache = self._captured_cache = cache

    def close(self) -> None:
        """`release`, for good.

        Call it before `destroy_process_group`, which waits for ever on graphs that hold NCCL calls.
        """
        self._is_closed, self._ranks = True, ()
        for name in ("_forward", "_new_runtime"):
            vars(self).pop(name, None)  # they may hold the weights
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open_model(self, step: Batch | PreparedStep | None = None) -> Model:
        if (model := self._model) and getattr(self, "cache", None) is self._captured_cache:
            return model
        with self._lock:  # `prepare` does not hold it, and another thread may be in `recapture`
            model, is_same = self._model, getattr(self, "cache", None) is self._captured_cache
        if model is None:
            cause = "close() has been called" if self._is_closed else "release() has been called"
            raise StepError(cause + "; call recapture() first" * (not self._is_closed))
        if not is_same:
            if isinstance(step, Batch) and (peers := model.runtime._peers):
                peers.refuse()
            raise StepError("runner.cache has been replaced; call recapture() to use the new one")
        return model


def _check_inputs(model: Model, batch: Batch, inputs: Mapping[str, Any], tokens: int) -> None:
    model.inputs.check(inputs, tokens, len(batch.query_lens))
