"""Running one case: capture, then each step against the rules."""

import contextlib
import math
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from attnreg._errors import AttnregError, ConfigError, HostReadError, describe
from attnreg._registry.registry import Registry
from attnreg._resolver.explain import explain_bytes
from attnreg._runner import Driver, PreparedStep, Runner
from attnreg._specs.layers import StateSpec
from attnreg.kit._attention_harness import AttentionHarness
from attnreg.kit._batches import BatchSpec, Request
from attnreg.kit._causes import (
    CAUSES,
    NOT_FINITE,
    OUT_OF_MEMORY,
    READER_WRITES,
    ROUNDED_LSE,
    UNSTABLE_BUILD,
    WRONG_LSE,
    failure,
)
from attnreg.kit._footprint import peak_bytes
from attnreg.kit._harness import Harness, Named, StagedStep
from attnreg.kit._latent_harness import ExpandedHarness, SparseHarness
from attnreg.kit._memory_checks import MemoryAudit, temporaries_allowed
from attnreg.kit._mixer_harness import MixerHarness
from attnreg.kit._planner import PlannedCase
from attnreg.kit._recurrence_harness import RecurrenceHarness
from attnreg.kit._report import Failure
from attnreg.kit._shrinking import shrink_batch
from attnreg.kit._spy import SpiedPlugin
from attnreg.kit._workloads import GROWTH_CYCLES

Buffers: TypeAlias = dict[tuple[str, int], torch.Tensor]
"""Tensors by their name and address."""

_STARTS = 3
_STALL_CYCLES = 100_000_000
# Sinks can take all of a head's weight. Below this size an output's error counts as absolute.
_LEAST_OUTPUT = 1e-3


class CannotRunError(Exception):
    """The case needs a cache that this machine cannot hold, or that the backend refuses."""


class _Outcome(NamedTuple):
    outputs: list[torch.Tensor]
    arguments: list[Named]
    finite: torch.Tensor


class CaseRunner:
    """Puts a backend through one case.

    Args:
        new_driver: Makes a driver for each runner.
        shrinks: Whether to look for a smaller batch that fails.

    Attributes:
        steps: Steps found right so far.
        worst_error: The largest error among those.
        failed_batch: The smallest one that failed, if the failure took just one.
    """

    def __init__(
        self,
        case: PlannedCase,
        registry: Registry,
        new_driver: Callable[[], Driver],
        *,
        shrinks: bool = True,
    ) -> None:
        self._case, self._registry = case, registry
        self._new_driver, self._shrinks = new_driver, shrinks
        self.steps, self.worst_error = 0, 0.0
        self.failed_batch: BatchSpec | None = None
        self._kept_outputs: list[torch.Tensor] | None = None

    def run(self) -> Failure | None:
        """The first failure, if there is one."""
        outline = self._case.outline
        # A backend that copies its cache must be found out before it is given a huge one.
        if outline.measures_memory or outline.cache != "small":
            allowed = temporaries_allowed(self._case.layers[0], self._case.plan.page_size)
            if found := self._with_runner(lambda: self._temporaries(allowed), 2 * allowed):
                return found
        return self._across_starts() if outline.restarts else self._with_runner(self._first_failure)

    def _across_starts(self) -> Failure | None:
        """Run the case a few times over, each with a backend that is built anew."""
        runs: list[list[torch.Tensor]] = []
        for _ in range(_STARTS):
            kept: list[torch.Tensor] = []
            runs.append(kept)
            self._kept_outputs = kept
            with _one_thread():
                if found := self._with_runner(self._first_failure):
                    return found
            if not all(map(torch.equal, kept, runs[0])):
                detail = "a backend that is built anew gives other bits for the same steps"
                return Failure("determinism", detail, UNSTABLE_BUILD)
        return None

    def _with_runner(
        self, work: Callable[[], Failure | None], cache_bytes: int = 0
    ) -> Failure | None:
        case, driver = self._case, self._new_driver()
        is_huge = case.outline.cache != "small" and not cache_bytes
        self._device = driver.device
        try:
            self._harness = harness = _harness_for(case)(case, driver.device, cache_bytes)
        except (OSError, torch.OutOfMemoryError) as error:
            raise CannotRunError(f"its cache cannot be allocated: {describe(error)}") from None
        nan_slot = harness.last_slot if case.outline.table == "rows" else None
        self._plugins = [
            SpiedPlugin(self._registry[name], nan_slot=nan_slot) for name in case.plan.workspaces
        ]
        harness.stage(())
        try:
            self._runner = Runner(
                harness.plan,
                harness.forward,
                harness.cache,
                inputs=harness.inputs,
                mixers=harness.mixers,
                registry=Registry(self._plugins),
                driver=driver,
                progress=False,
            )
        except Exception as error:
            if is_huge and isinstance(error, ConfigError):
                raise CannotRunError(f"it refuses so large a cache: {error}") from None
            return _raised("capture", error)
        found = None
        try:
            with self._runner:
                found = work()
        except Exception as error:  # a device reports a kernel's fault at some later call
            return found or _raised("runs", error)
        finally:
            del self._harness, self._runner, self._plugins
        return found

    def _temporaries(self, allowed: int) -> Failure | None:
        query_len, longest = self._case.plan.config.query_len, self._case.plan.config.max_seq_len
        for request in (Request(query_len, min(5, longest - query_len)), Request(1, 0)):
            batch = BatchSpec((request,), eager=True)
            (staged,) = self._harness.stage([batch])
            self._queue(self._runner.prepare(staged.batch), staged)  # libraries set up at first use
            self._harness.reset()
            step = self._runner.prepare(staged.batch)
            peak = peak_bytes(self._device, lambda: self._queue(step, staged))  # noqa: B023
            if peak > allowed:
                detail = f"one request's step allocates {explain_bytes(peak)}"
                return _at(batch, failure("temporaries", detail))
        return None

    def _first_failure(self) -> Failure | None:
        # A graph may still use one that the backend drops, so these are kept alive.
        self._captured_buffers = self._buffers()
        audit, rounds = MemoryAudit(self._harness, self._plugins), self._case.workload.rounds
        if found := self._cache_fault() or self._overrun():
            return replace(found, detail=f"{found.detail} during warm-up or capture")
        if found := audit.undeclared(lambda spy: spy.built):
            return found
        self._changed_metadata()  # forget the steps of start-up
        cycle = len(rounds) // GROWTH_CYCLES if self._case.outline.measures_memory else 0
        for done, batches in enumerate(rounds, 1):
            if found := self._run_round(batches):
                return self._shrink(batches, found)
            # A bounded cache stops growing in the end, and most backends do after one cycle.
            if cycle and done % cycle == 0 and not (found := audit.growth(cycle)):
                return audit.undeclared(lambda spy: spy.holdings(graphs=True))
        return found or audit.undeclared(lambda spy: spy.holdings(), masks=True)

    def _shrink(self, batches: Sequence[BatchSpec], found: Failure) -> Failure:
        # After a kernel's fault, a device fails whatever it is given. A guard stays overwritten.
        is_spoilt = found.check == "runs" and self._device.type != "cpu"
        if len(batches) > 1 or is_spoilt or found.check == "workspace" or not self._shrinks:
            return found
        counts = self.steps, self.worst_error
        self.failed_batch, found = shrink_batch(lambda b: self._run_round([b]), batches[0], found)
        self.steps, self.worst_error = counts
        return found

    def _run_round(self, batches: Sequence[BatchSpec]) -> Failure | None:
        """Queue the steps, and only then look at what they did."""
        staged = self._harness.stage(batches)
        steps = [self._runner.prepare(each.batch) for each in staged]
        buffers = self._buffers()
        if len(steps) > 1 and self._device.type == "cuda":
            torch.cuda._sleep(_STALL_CYCLES)  # so that the host runs ahead
        try:
            with self._no_host_reads():
                outcomes = list(map(self._queue, steps, staged))
            if found := self._side_effect(buffers, staged, outcomes):
                return _at(batches[-1], found)
        except Exception as error:
            self._changed_metadata()
            return _at(batches[-1], self._moved(buffers) or _raised("runs", error))
        for batch, step, each, outcome in zip(batches, steps, staged, outcomes, strict=True):
            if found := self._judge(step, each, outcome):
                if len(batches) > 1 and not self._run_round([batch]):
                    found = failure("overlap", f"with later steps queued, {found.detail}")
                return _at(batch, found)
        if (
            len(batches) == 1
            and self._case.workload.repeats
            and self._varies(staged[0], outcomes[0])
        ):
            detail = f"in {_where(steps[0])}, the same step on the same cache gives other bits"
            return _at(batches[0], failure("determinism", detail))
        return None

    @contextlib.contextmanager
    def _no_host_reads(self) -> Iterator[None]:
        spies = [spy for plugin in self._plugins for spy in plugin.spies]
        for spy in spies:
            spy.may_read = False
        try:
            yield
        finally:
            for spy in spies:
                spy.may_read = True

    def _queue(self, step: PreparedStep, staged: StagedStep) -> _Outcome:
        names, inputs = self._harness.inputs, (each.clone() for each in staged.inputs)
        outputs, arguments = self._runner.run(step, **dict(zip(names, inputs, strict=True)))
        return _Outcome(
            [output.clone() for output in outputs],
            [{name: tensor.clone() for name, tensor in each.items()} for each in arguments],
            self._harness.finite.clone(),
        )

    def _judge(self, step: PreparedStep, staged: StagedStep, outcome: _Outcome) -> Failure | None:
        outputs, tolerance = outcome.outputs, staged.tolerance
        measure = _error_with_lse if staged.ends_with_lse else _error
        errors = list(map(measure, outputs, staged.expected))
        check = "eager" if not step.key else "replay" if step.key.decode else "mixed_replay"
        for layer, error in enumerate(errors):
            if error <= tolerance and math.isfinite(error):
                continue
            detail = f"in {_where(step)}, layer {layer}'s output"
            if not outputs[layer].isfinite().all():
                cause = f"{CAUSES[check]}; or {NOT_FINITE}" if step.key else NOT_FINITE
                return Failure(check, f"{detail} is not finite", cause)
            detail += f" is off by {error:.3g} (tolerance {tolerance:g})"
            but_last = (each[layer][..., :-1] for each in (outputs, staged.expected))
            if staged.ends_with_lse and _error(*but_last) <= tolerance:
                return Failure(check, detail.replace("output", "log-sum-exp"), WRONG_LSE)
            mistakes = staged.mistakes().items() if layer == 0 else ()
            causes = (why for why, out in mistakes if measure(outputs[0], out) <= tolerance)
            return Failure(check, detail, next(causes, CAUSES[check]))
        if staged.ends_with_lse and any(
            _is_rounded(out[..., -1], right[..., -1], self._harness.dtype)
            for out, right in zip(outputs, staged.expected, strict=True)
        ):
            detail = f"in {_where(step)}, the log-sum-exp has only half precision"
            return Failure(check, detail, ROUNDED_LSE)
        if not outcome.finite:
            return failure(
                "padding", f"in {_where(step)}, the output's padding rows are not finite"
            )
        self.steps += 1
        if self._kept_outputs is not None:
            self._kept_outputs += outputs
        if math.isfinite(tolerance):
            self.worst_error = max(self.worst_error, *errors)
        return None

    def _varies(self, staged: StagedStep, first: _Outcome) -> bool:
        """Whether the step, run again, gives another output or leaves another state."""
        states = [each for each in self._harness.all_tracked if each.tolerance]

        def again() -> list[torch.Tensor]:
            self._harness.reset()
            outcome = self._queue(self._runner.prepare(staged.batch), staged)
            self._changed_metadata()
            return [*outcome.outputs, *(each.read() for each in states)]

        def differ(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
            return not all(map(torch.equal, one, other))

        if not differ([*first.outputs, *(each.read() for each in states)], again()):
            return False
        if self._device.type != "cpu" or torch.get_num_threads() == 1:
            return True
        # torch's own threads race to write one row twice, with values that differ in a last bit.
        with _one_thread():
            alone = again()
            return any(differ(alone, again()) for _ in range(8))

    def _side_effect(
        self, buffers: Buffers, staged: Sequence[StagedStep], outcomes: Sequence[_Outcome]
    ) -> Failure | None:
        """What the steps did besides their outputs."""
        changed = self._changed_metadata() * (len(staged) == 1)  # later steps rewrite the buffers
        weights = self._harness.weights.items()
        changed += [name for name, (live, right) in weights if not torch.equal(live, right)]
        for step, outcome in zip(staged, outcomes, strict=True):
            for layer, (rows, after) in enumerate(zip(step.inputs, outcome.arguments, strict=True)):
                before = self._harness.arguments(layer, rows)
                names = (name for name in before if not torch.equal(before[name], after[name]))
                changed += (f"{name} of layer {layer}" for name in names)
        overwritten = failure("inputs", f"{changed[0]} was overwritten") if changed else None
        return self._moved(buffers) or overwritten or self._overrun() or self._cache_fault()

    def _changed_metadata(self) -> list[str]:
        return [name for p in self._plugins for spy in p.spies for name in spy.changed_metadata()]

    def _overrun(self) -> Failure | None:
        for plugin in self._plugins:
            if plugin.overran_workspace():
                size = self._case.plan.workspaces[plugin.name]
                return failure("workspace", f"{plugin.name} wrote outside its {size:,} bytes")
        return None

    def _buffers(self) -> Buffers:
        """Holding the tensors also keeps a new one from landing at an old address."""
        plugins = self._plugins if self._case.plan.mode.has_decode_graphs else []
        found = (each for plugin in plugins for spy in plugin.spies for each in spy.buffers())
        return {(path, tensor.data_ptr()): tensor for path, tensor in found}

    def _moved(self, before: Buffers) -> Failure | None:
        now = self._buffers()
        for path, address in before:
            if (path, address) not in now:
                return failure("addresses", f"{path} has moved since capture")
        return None

    def _cache_fault(self) -> Failure | None:
        for tensor in self._harness.all_tracked:
            match tensor.wrong_slot():
                case (place, True):
                    return failure("stray_writes", f"{place}, which is no new token's, changed")
                case (place, False):
                    found = failure("writes", f"{place} does not hold the step's new values")
                    if any(group.shares_kv for group in self._case.plan.groups):
                        return replace(found, cause=f"{READER_WRITES}; or {found.cause}")
                    return found
        return None


def _harness_for(case: PlannedCase) -> type[Harness]:
    spec = case.layers[0]
    if isinstance(spec, StateSpec):
        return RecurrenceHarness if spec.recurrence else MixerHarness
    if spec.indexer:
        return SparseHarness
    return ExpandedHarness if case.outline.situation == "expanded_latent" else AttentionHarness


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    difference = actual.to(expected.device).double() - expected
    least = _LEAST_OUTPUT * math.sqrt(expected.shape[-1])
    errors = difference.norm(dim=-1) / expected.norm(dim=-1).clamp(min=least)
    return float(errors.max()) if errors.numel() else 0.0


def _error_with_lse(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """A logarithm's error counts as it is, until its own rounding would outweigh that."""
    lse = expected[..., -1]
    errors = (actual[..., -1].to(lse) - lse).abs() / (lse.abs() / 8).clamp(min=1)
    output_error = errors.new_tensor([_error(actual[..., :-1], expected[..., :-1])])
    return float(torch.cat([errors.flatten(), output_error]).max())  # unlike Python's, it keeps NaN


def _is_rounded(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether float32 numbers all lie on a coarser dtype's grid, though many right ones do not.

    No tolerance shows this, since a sound kernel's scores may be off by as much.
    """
    if dtype is torch.float32 or not torch.equal(actual, actual.to(dtype).float()):
        return False
    # Hard numbers tie, and equal ones could all reach the grid by one chance.
    gaps = (expected - expected.to(dtype)).abs()[expected.abs() < 1000]
    return len(gaps[gaps > 1e-4].round(decimals=5).unique()) >= 8


def _where(step: PreparedStep) -> str:
    return str(step.key or "an eager step")


def _at(batch: BatchSpec, found: Failure) -> Failure:
    traits = " and ".join(batch.traits())
    detail = f"{found.detail}, with {traits}" if traits else found.detail
    return Failure(found.check, detail, found.cause, batch.query_lens, batch.computed_lens)


def _raised(check: str, error: BaseException) -> Failure:
    """An exception as a failure, with the last line that was neither ours nor torch's."""
    detail = str(error) if isinstance(error, AttnregError) else describe(error)
    check = "host_reads" if isinstance(error, HostReadError) else check
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, torch.OutOfMemoryError):
        return Failure(check, detail, OUT_OF_MEMORY)
    ours = (Path(__file__).parents[1], Path(torch.__file__).parent)
    stdlib = Path(sysconfig.get_path("stdlib"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.parent != stdlib and not any(map(path.is_relative_to, ours)):
            return failure(check, f"{detail} (in {frame.name}, {path.name}:{frame.lineno})")
    return failure(check, detail)
