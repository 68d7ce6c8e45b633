"""Dispatch and the backends' hooks, for an engine that captures its own graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch.distributed import ProcessGroup

from attnreg._contract.backend import Mixer
from attnreg._contract.cache import Cache, check_cache
from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, StepError
from attnreg._forward.context import ForwardPass, Layers, running
from attnreg._forward.group_backend import LoadedLane, build_lanes
from attnreg._graphs.dispatch import Demand, Dispatcher, GraphKey, Route
from attnreg._graphs.drivers import driver_for
from attnreg._metadata.batch import Batch
from attnreg._metadata.checker import BatchChecker, CheckedBatch
from attnreg._metadata.staging import Stage, Staged
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.plan import Plan
from attnreg._runner.fitness import check_plan
from attnreg._runner.ranks import DataParallel, starting_together
from attnreg._specs.layers import StateSpec
from attnreg._specs.modes import GraphMode


@dataclass(slots=True)
class PreparedStep:
    """A batch that has been checked, dispatched and packed. It shares no memory with the batch.

    Attributes:
        mode: `FULL`, `PIECEWISE` or `NONE`.
        key: The graph to replay, or `None`.
        num_tokens: Real tokens.
        padded_tokens: Rows that the model sees.
        variant: The batch's.
        reason: Why the step is eager, or was kept out of a full graph.
    """

    mode: GraphMode
    key: GraphKey | None
    num_tokens: int
    padded_tokens: int
    variant: str | None
    reason: str | None
    _staged: list[Staged] = field(repr=False)
    _runtime: "Runtime" = field(repr=False)


class Runtime:
    """Builds a plan's backends and keeps their metadata right for each step.

    A step is `prepare`, then `load`, then either the replay of a graph or the model's call inside
    `forward`. To capture a graph, take the step from `prepare_capture` instead.

    Args:
        plan: What to run.
        cache: The layers' memory.
        mixers: Each state layer's code, by layer index.
        registry: The one that the plan was resolved with; by default, the installed plugins.
        driver: By default, one for the current device of the plan's platform.
        process_group: Ranks whose plans must agree. All of them must construct a runtime.
        data_parallel: A CPU process group whose ranks have batches of their own and must run
            each step in one mode and at one size. All of them must prepare every step.
    """

    def __init__(
        self,
        plan: Plan,
        cache: Cache,
        *,
        mixers: Mapping[int, Mixer] | None = None,
        registry: Registry | None = None,
        driver: Driver | None = None,
        process_group: ProcessGroup | None = None,
        data_parallel: ProcessGroup | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ConfigError(f"plan must be what attnreg.resolve returns, not {plan!r}")
        self.plan = plan
        self._loaded: tuple[PreparedStep, list[LoadedLane]] | None = None
        self._keys_without_hooks: set[GraphKey | None] = set()
        self._closed = False
        with starting_together(plan, [each for each in (process_group, data_parallel) if each]):
            self._peers = DataParallel(data_parallel) if data_parallel else None
            self._build(cache, mixers or {}, registry_or_installed(registry), driver)

    def _build(
        self, cache: Cache, mixers: Mapping[int, Mixer], registry: Registry, driver: Driver | None
    ) -> None:
        plan = self.plan
        check_plan(plan, registry, driver)
        _check_mixers(plan, mixers)
        self.driver = driver or driver_for(plan.config.device.platform, registry)
        device = self.driver.device
        self._capacity = [check_cache(cache, plan, group, device) for group in plan.groups]
        self._checker = BatchChecker(plan, self._capacity, device)
        self._dispatcher = Dispatcher(plan)
        self._layers = Layers(plan, cache, mixers, device)
        with self.driver.on_device(), torch.inference_mode(False):
            lanes = build_lanes(plan, cache, registry, self.driver)
            parts = zip(plan.groups, lanes, self._capacity, strict=True)
            self._stages = [Stage(plan, *each, self.driver) for each in parts]

    @property
    def keys(self) -> list[GraphKey]:
        """Every graph that steps may be dispatched to, in the order to capture them in."""
        self._check_open()
        return list(self._dispatcher.keys)

    def prepare(
        self, batch: Batch, *, check: Callable[[int], object] | None = None
    ) -> PreparedStep:
        """Check, dispatch, pad and pack a batch. This changes nothing, so it can run ahead.

        Args:
            batch: The step's requests.
            check: A check of the caller's own, given the number of tokens. If it raises, the
                other data-parallel ranks are told, as they are of a bad batch.

        Raises:
            StepError: The batch is not valid.
        """
        self._check_open()
        try:
            checked = self._checker.check(batch)
            tokens = checked.lengths.tokens
            if check:
                check(tokens)
        except Exception:
            if self._peers:
                self._peers.refuse()
            raise
        demand = Demand(tokens, checked.decode, batch.no_full_graph)
        if self._peers:
            demand = self._peers.agree(demand)
        route = self._dispatcher.dispatch(demand, batch.variant)
        if checked.lengths.is_decode and not checked.decode and self.plan.decode_sizes:
            route = route._replace(reason="one request reads a page that another writes")
        return self._pack(checked, route, batch.variant)

    def prepare_capture(
        self, key: GraphKey, batch: Batch | None = None, *, eager: bool = False
    ) -> PreparedStep:
        """A step of `key`'s shape, to warm up and capture its graph with.

        Args:
            key: One of `keys`.
            batch: By default the step is all padding. To test a graph, give a batch that fits
                it, which may use the scratch pages and slots after the first.
            eager: Make the same step for running with no graph.
        """
        self._check_open()
        if key.mode is not GraphMode.NONE and key not in self.keys:
            raise StepError(f"{key} is not one of the plan's")
        checker = BatchChecker(self.plan, self._capacity, self.driver.device, on_scratch=True)
        checked = checker.check(batch or Batch((), ()))
        if checked.lengths.tokens > key.tokens or key.decode > checked.decode:
            raise StepError(f"the batch does not fit {key}")
        checked.decode = key.decode
        return self._pack(checked, Route(None if eager else key, key.tokens), key.variant)

    def load(self, step: PreparedStep) -> None:
        """Queue the step's metadata for the device, and run the backends' hooks."""
        self._check_step(step)
        self._loaded = None
        self.driver.start_step()
        for index, stage in enumerate(self._stages):
            stage.send(step._staged[index])
        self._loaded = step, [] if step.key in self._keys_without_hooks else self._run_hooks(step)

    def positions(self, step: PreparedStep) -> torch.Tensor:
        """Where `load` puts the step's int32 token positions. The address is always the same."""
        self._check_step(step)
        return self._stages[0].buffer[: step.padded_tokens]

    @contextlib.contextmanager
    def forward(self, step: PreparedStep) -> Iterator[None]:
        """The scope of one call of the model on the loaded step, in inference mode.

        It queues device work, so enter it inside the capture of a full graph.
        """
        self._check_step(step)
        if self._loaded is None or self._loaded[0] is not step:
            raise StepError("this step is not the one that was loaded last; call load(step) first")
        lanes = self._loaded[1] or self._run_hooks(step)
        forward_pass = ForwardPass(self._layers, lanes, step.padded_tokens)
        with self.driver.on_device(), torch.inference_mode(), running(forward_pass):
            for lane in lanes:
                lane.derive()
            yield
        forward_pass.check_complete()

    def close(self) -> None:
        """Release the backends and their buffers. The cache stays the caller's."""
        if self._closed:
            return
        self._closed = True
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.driver.close)
            for lane in {lane for stage in self._stages for lane in stage.lanes}:
                cleanup.callback(lane.guard, lane.backend.close)
            del self._stages, self._layers, self._loaded

    def _pack(self, checked: CheckedBatch, route: Route, variant: str | None) -> PreparedStep:
        staged = [stage.pack(checked, route) for stage in self._stages]
        tokens, (key, padded_tokens, reason) = checked.lengths.tokens, route
        return PreparedStep(route.mode, key, tokens, padded_tokens, variant, reason, staged, self)

    def _run_hooks(self, step: PreparedStep) -> list[LoadedLane]:
        groups = zip(self._stages, step._staged, strict=True)
        with self.driver.on_device(), torch.inference_mode():
            loaded = [stage.run_hook(staged, step.key) for stage, staged in groups]
        # Calling hooks that do nothing would add a tenth to a step's host time.
        if step.mode is GraphMode.FULL and not any(each.lane.has_replay_hook for each in loaded):
            self._keys_without_hooks.add(step.key)
        return loaded

    def _check_open(self) -> None:
        if self._closed:
            raise StepError("close() has been called")

    def _check_step(self, step: PreparedStep) -> None:
        self._check_open()
        if not isinstance(step, PreparedStep) or step._runtime is not self:
            raise StepError("the step was not prepared by this runner")


def _check_mixers(plan: Plan, mixers: Mapping[int, Mixer]) -> None:
    groups = [group for group in plan.groups if isinstance(group.spec, StateSpec)]
    layers = sorted(layer for group in groups for layer in group.layers)
    if set(layers) != set(mixers):
        raise ConfigError(f"mixers has layers {list(mixers)}; the plan's state layers are {layers}")
