"""Running one case: capture, then each step against the rules."""

import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import torch

from attnreg._errors import AttnregError, HostReadError, describe
from attnreg._graphs.drivers.reads import forbid_host_reads
from attnreg._registry.registry import Registry
from attnreg._runner import Driver, PreparedStep, Runner
from attnreg._specs.layers import Spec, StateSpec
from attnreg.kit._attention_rig import AttentionRig
from attnreg.kit._recurrence_rig import RecurrenceRig
from attnreg.kit._report import Failure
from attnreg.kit._rig import TOLERANCE, Rig, Staged
from attnreg.kit._scenes import Scene
from attnreg.kit._setups import Setup
from attnreg.kit._spy import SpiedPlugin, Spy
from attnreg.kit._state_rig import StateRig

Buffers: TypeAlias = dict[tuple[str, int], torch.Tensor]
"""Tensors by their name and address."""

SHRINK_ATTEMPTS = 60
STALL_CYCLES = 100_000_000

CAUSES = {
    "capture": "the backend cannot be built, warmed up or captured at the level that it reports",
    "runs": "the report accepts a config or a batch that the backend does not handle",
    "host_reads": "lengths are read from step.device, or a copy blocks; "
    "report Need.HOST_LENGTHS and take them from step.host",
    "addresses": "a hook binds a new tensor, and the graph still uses the old one; copy in place",
    "stray_writes": "a write ignores step.slot_mapping, or takes its slots from an earlier step",
    "writes": "new tokens are not stored, or not with the cache's strides and scales; "
    "or a new request's state does not start from zeros, or rejected drafts are kept",
    "eager": "the kernel's lengths, pages, mask or heads are wrong, whether in a graph or not",
    "replay": "a host value or a kernel choice froze at capture, or replay misses a buffer",
    "mixed_replay": "query offsets or a plan froze at capture; if they must, report UNIFORM_BATCH",
    "padding": "clears_padding is set, and forward leaves padding rows unwritten or NaN",
    "overlap": "a hook rewrites host memory that an earlier step's queued copy has yet to read",
}
NAN_CAUSE = "it reads padding, the scratch page or an unused page, or leaves real rows unwritten"


class Trial:
    """One case's runner and rig.

    Attributes:
        steps: Steps found right so far.
        worst_error: The largest error among those.
    """

    def __init__(self, setup: Setup, registry: Registry, driver: Driver) -> None:
        self._setup, self._driver = setup, driver
        self._tolerance = TOLERANCE[setup.plan.config.kv_dtype]
        self._spies: list[Spy] = []
        names = setup.plan.workspaces
        self._registry = Registry(SpiedPlugin(registry[name], self._spies) for name in names)
        self.steps, self.worst_error = 0, 0.0

    def run(self) -> Failure | None:
        """The first failure, if there is one."""
        rig_type = _rig_for(self._setup.layers[0])
        try:
            self._rig = rig = rig_type(self._setup, self._driver.device)
            rig.stage(())
            self._runner = Runner(
                rig.plan,
                rig.forward,
                rig.cache,
                inputs=rig.inputs,
                mixers=rig.mixers,
                registry=self._registry,
                driver=self._driver,
                progress=False,
            )
        except Exception as error:
            return _raised("capture", error)
        failure = None
        try:
            with self._runner:
                failure = self._first_failure()
        except Exception as error:  # a device reports a kernel's fault at some later call
            return failure or _raised("runs", error)
        return failure

    def _first_failure(self) -> Failure | None:
        # A graph may still use one that the backend drops, so these are kept alive.
        self._captured_buffers = self._buffers()
        if failure := self._memory_fault():
            return replace(failure, detail=f"{failure.detail} during warm-up or capture")
        for scenes in self._setup.script.rounds:
            if failure := self._play(scenes):
                return self._reduce(scenes, failure)
        return None

    def _reduce(self, scenes: Sequence[Scene], failure: Failure) -> Failure:
        """Find the plainest rule and the smallest batch that show a failure."""
        if len(scenes) > 1:
            return failure
        (scene,), counts = scenes, (self.steps, self.worst_error)
        if failure.check in ("eager", "replay", "mixed_replay"):
            for change in ({"eager": True}, {"frees": False}):
                plainer = replace(scene, **change)  # type: ignore[arg-type]
                if also := self._play([plainer]):
                    scene, failure = plainer, also
        # After a kernel's fault, a device fails whatever it is given.
        poisoned = failure.check == "runs" and self._driver.device.type != "cpu"
        attempts = 0 if poisoned else SHRINK_ATTEMPTS
        candidates = scene.smaller()
        while attempts and (candidate := next(candidates, None)):
            attempts -= 1
            found = self._play([candidate])
            if found and found.check == failure.check:
                # The larger batch tells causes apart better, unless it told none.
                cause = min(failure, found, key=_is_vague).cause
                failure, candidates = replace(found, cause=cause), candidate.smaller()
        self.steps, self.worst_error = counts
        return failure

    def _play(self, scenes: Sequence[Scene]) -> Failure | None:
        """Queue the scenes' steps, and only then look at what they did."""
        staged = self._rig.stage(scenes)
        steps = [self._runner.prepare(each.batch) for each in staged]
        buffers = self._buffers()
        if len(steps) > 1 and self._driver.device.type == "cuda":
            torch.cuda._sleep(STALL_CYCLES)  # so that the host runs ahead
        try:
            with forbid_host_reads(self._driver.device):
                results = list(map(self._queue, steps, staged))
            if failure := self._moved(buffers) or self._memory_fault():
                return _at(scenes[-1], failure)
        except Exception as error:
            return _at(scenes[-1], self._moved(buffers) or _raised("runs", error))
        for scene, step, each, result in zip(scenes, steps, staged, results, strict=True):
            if failure := self._judge(step, each, *result):
                if len(scenes) > 1 and not self._play([scene]):
                    failure = _failure("overlap", f"with later steps queued, {failure.detail}")
                return _at(scene, failure)
        return None

    def _queue(self, step: PreparedStep, staged: Staged) -> tuple[list[torch.Tensor], torch.Tensor]:
        outputs = self._runner.run(step, **dict(zip(self._rig.inputs, staged.inputs, strict=True)))
        return [output.clone() for output in outputs], self._rig.finite.clone()

    def _judge(
        self, step: PreparedStep, staged: Staged, outputs: list[torch.Tensor], finite: torch.Tensor
    ) -> Failure | None:
        where = step.key or "an eager step"
        errors = list(map(_error, outputs, staged.expected))
        for layer, error in enumerate(errors):
            if error <= self._tolerance:
                continue
            check = "eager" if not step.key else "replay" if step.key.decode else "mixed_replay"
            detail = f"in {where}, layer {layer}'s output"
            if not outputs[layer].isfinite().all():
                cause = f"{CAUSES[check]}; or {NAN_CAUSE}" if step.key else NAN_CAUSE
                return Failure(check, f"{detail} is not finite", cause)
            detail += f" is off by {error:.3g} (tolerance {self._tolerance:g})"
            mistakes = staged.mistakes().items() if layer == 0 else ()
            causes = (why for why, out in mistakes if _error(outputs[0], out) <= self._tolerance)
            return Failure(check, detail, next(causes, CAUSES[check]))
        if not finite:
            return _failure("padding", f"in {where}, the output's padding rows are not finite")
        self.steps, self.worst_error = self.steps + 1, max(self.worst_error, *errors)
        return None

    def _buffers(self) -> Buffers:
        """Holding the tensors also keeps a new one from landing at an old address."""
        spies = self._spies if self._setup.plan.mode.has_decode_graphs else []
        return {(path, each.data_ptr()): each for spy in spies for path, each in spy.buffers()}

    def _moved(self, before: Buffers) -> Failure | None:
        now = self._buffers()
        for path, address in before:
            if (path, address) not in now:
                return _failure("addresses", f"{path} has moved since capture")
        return None

    def _memory_fault(self) -> Failure | None:
        for memory in self._rig.all_memory:
            match memory.wrong_slot():
                case (place, True):
                    return _failure("stray_writes", f"{place}, which is no new token's, changed")
                case (place, False):
                    return _failure("writes", f"{place} does not hold the step's new values")
        return None


def _rig_for(spec: Spec) -> type[Rig]:
    if isinstance(spec, StateSpec):
        return RecurrenceRig if spec.recurrence else StateRig
    return AttentionRig


def _is_vague(failure: Failure) -> bool:
    return failure.cause.endswith((CAUSES[failure.check], NAN_CAUSE))


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    difference = actual.to(expected.device).double() - expected
    errors = difference.norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.max()) if errors.numel() else 0.0


def _failure(check: str, detail: str) -> Failure:
    return Failure(check, detail, CAUSES[check])


def _at(scene: Scene, failure: Failure) -> Failure:
    detail = failure.detail + scene.shared * ", with the first page shared"
    lengths = {"query_lens": scene.query_lens, "computed_lens": scene.computed_lens}
    return replace(failure, detail=detail, **lengths)  # type: ignore[arg-type]


def _raised(check: str, error: BaseException) -> Failure:
    """An exception as a failure, with the last line that was neither ours nor torch's."""
    detail = str(error) if isinstance(error, AttnregError) else describe(error)
    check = "host_reads" if isinstance(error, HostReadError) else check
    while error.__cause__:
        error = error.__cause__
    ours = (Path(__file__).parents[1], Path(torch.__file__).parent)
    stdlib = Path(sysconfig.get_path("stdlib"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.parent != stdlib and not any(map(path.is_relative_to, ours)):
            return _failure(check, f"{detail} (in {frame.name}, {path.name}:{frame.lineno})")
    return _failure(check, detail)
