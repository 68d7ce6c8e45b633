"""Dispatch, metadata and the backends' hooks, for an engine that captures its own graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.distributed import ProcessGroup

from attnreg._contract.backend import Mixer
from attnreg._contract.cache import Cache
from attnreg._contract.driver import Driver
from attnreg._errors import StepError
from attnreg._forward.context import ForwardContext, bind_layers, set_forward_context
from attnreg._forward.group_backend import build_backends
from attnreg._graphs.dispatch import GraphKey, Route
from attnreg._graphs.drivers import driver_for
from attnreg._metadata.batch import Batch, CheckedBatch, HostInts
from attnreg._metadata.builder import MetadataBuilder
from attnreg._metadata.checker import BatchChecker
from attnreg._metadata.input_buffer import InputValues
from attnreg._metadata.trees import paged_tensors
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.plan import Plan
from attnreg._runner.cache_check import check_cache
from attnreg._runner.cache_watch import CacheWatch
from attnreg._runner.mixers import check_mixers, fit_to_mixers
from attnreg._runner.plan_check import runnable_plan
from attnreg._runner.prepared import PreparedStep, StepPreparer
from attnreg._runner.ranks import DataParallel, together
from attnreg._runner.state_copy import StateCopier
from attnreg._runner.state_history import held_drafts
from attnreg._runner.tensor_watch import TensorWatch
from attnreg._specs.modes import GraphMode


class Runtime:
    """Builds a plan's backends and keeps their metadata right for each step.

    A step is `prepare`, then `load`, then either the replay of a graph or the model's call inside
    `forward`. To capture a graph, take the step from `prepare_capture` instead.

    Args:
        plan: What to run.
        cache: The layers' memory.
        mixers: By layer index, the code of each state layer that names no recurrence.
        registry: The one that the plan was resolved with; by default, the installed plugins.
        driver: By default, one for the plan's device.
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
        self.plan = plan
        self._loaded: PreparedStep | None = None
        self._hooked: PreparedStep | None = None
        self._last_accepted = 0
        self._keys_without_hooks: set[GraphKey | None] = set()
        self._steps = 0
        self._closed = False
        self._is_in_forward = False
        with contextlib.ExitStack() as cleanup:
            with together((process_group, data_parallel), plan):
                self._peers = DataParallel(data_parallel) if data_parallel else None
                self._build(cache, mixers or {}, registry_or_installed(registry), driver, cleanup)
            self._cleanup = cleanup.pop_all()

    def _build(
        self,
        cache: Cache,
        mixers: Mapping[int, Mixer],
        registry: Registry,
        driver: Driver | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        given = cache
        self.plan, cache = fit_to_mixers(self.plan, cache, mixers, registry)
        plan = runnable_plan(self.plan, registry, driver)
        config = plan.config
        check_mixers(plan, mixers)
        self.driver = driver = driver or driver_for(config.device, registry)
        cleanup.callback(driver.close)
        memories = check_cache(cache, plan, registry, driver.device)
        self._copy_state = StateCopier(plan, cache, memories)
        self._preparer = StepPreparer(plan, self._peers)
        sizes = MetadataSizes.of(config, plan.mode, plan.page_size, plan.groups)
        with driver.on_device(), torch.inference_mode(False):
            pages = paged_tensors(plan, cache) if config.tree_drafts else ()
            self._builder = MetadataBuilder(plan, memories, sizes, driver, pages)
            self._backends = build_backends(plan, registry, driver, cleanup)
            self._layers = [bind_layers(plan, each, cache, mixers) for each in self._backends]
        self._checker = BatchChecker(
            plan, self._builder.layouts[0], driver, held_drafts(plan, cache)
        )
        self._mixers = {layer: (mixer, cache.state[layer]) for layer, mixer in mixers.items()}
        self._tensors = TensorWatch()
        cleanup.callback(self._tensors.close)
        self._cache_watch = CacheWatch(given, plan, self._tensors)
        # Checks of what may have changed since a step was prepared. A runner adds its own.
        self._guards: list[Callable[[CheckedBatch], None]] = [
            self._cache_watch.check,
            self._tensors.check,
        ]

    @property
    def keys(self) -> list[GraphKey]:
        """Every graph that steps may be dispatched to, in the order to capture them in."""
        self._check_open()
        return list(self._preparer.keys)

    def prepare(
        self, batch: Batch, *, check: Callable[[int], object] | None = None, _passes: int = 0
    ) -> PreparedStep:
        """Check and dispatch a batch. This changes nothing, so it can run ahead.

        Args:
            batch: The step's requests.
            check: A check of the caller's own, given the number of tokens. If it raises, the
                other data-parallel ranks are told, as they are of a bad batch.

        Raises:
            StepError: The batch is not valid.
        """
        self._check_open()
        peers = self._peers
        try:
            checked = self._checker.check(batch, False, _passes)
            if check:
                check(checked.tokens)
            if peers:
                self._builder.faults.raise_any()
                for guard in self._guards:
                    guard(checked)
        except Exception:
            if peers:
                peers.refuse()
            raise
        step = self._preparer.for_batch(batch, checked)
        if batch.rejected is not None:
            self._explain_wait(step)
        return step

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
        checked = self._checker.check(batch or Batch((), ()), on_scratch=True)
        return self._preparer.for_capture(key, checked, eager)

    def _prepare_dummy(
        self, tokens: int, requests: int, decode: bool, ragged: bool, variant: str | None
    ) -> PreparedStep:
        """An eager step of nothing but padding, with these numbers of rows."""
        checked = self._checker.check(Batch((), ()), on_scratch=True)
        route = Route(None, tokens)
        return self._preparer.on_route(checked, route, decode, ragged, variant, requests)

    def load(self, step: PreparedStep) -> None:
        """Queue the step's metadata on the current stream, and run the backends' hooks.

        Raises:
            StepError: The device has found a fault in the page table of an earlier step, or on
                the CPU, of this one; an entry of the cache has been replaced; or another step is
                inside `forward`. This step has not been loaded.
        """
        self._load(step, ())

    def _load(
        self, step: PreparedStep, inputs: InputValues, replay: Callable[[], object] | None = None
    ) -> None:
        """With `replay`, a graph that holds what `_load_in_graph` gave, the step also runs."""
        self._check_step(step)
        if self._is_in_forward:
            raise StepError("another step is in progress, on this thread or another")
        batch, builder = step._batch, self._builder
        for guard in self._guards:
            guard(batch)
        # Other ranks hear of a fault in `prepare`, where none of them is left waiting.
        if not self._peers:
            builder.faults.raise_any()
        self._loaded = self._hooked = None
        self.driver.start_step()
        number = self._steps + (not batch.on_scratch)
        builder.load(batch, step._shape, number, inputs, replay)
        if not replay:
            if not self._peers:  # on the CPU, this step's own have been found by now
                builder.faults.raise_any()
            if step.key not in self._keys_without_hooks:
                self._run_hooks(step)
        self._loaded, self._steps = step, number

    def _load_in_graph(self, key: GraphKey) -> Callable[[], None] | None:
        """The device's work in `load`, if no hook has to run between it and this key's graph."""
        return self._builder.for_graph() if key in self._keys_without_hooks else None

    def _next_pass_in_graph(self, key: GraphKey) -> Callable[[], None] | None:
        """Likewise, the work that makes the loaded step the next pass of its loop."""
        return self._builder.for_next_pass() if key in self._keys_without_hooks else None

    def positions(self, step: PreparedStep) -> torch.Tensor:
        """Where `load` puts the step's int32 token positions. The address is always the same."""
        self._check_step(step)
        return self._builder.buffers.positions[: step.padded_tokens]

    def last_tokens(self, step: PreparedStep) -> torch.Tensor:
        """Likewise, the index of each request's last token, and 0 for padding requests."""
        self._check_step(step)
        return self._builder.buffers.last_tokens[: step.padded_requests]

    @contextlib.contextmanager
    def forward(self, step: PreparedStep) -> Iterator[None]:
        """The scope of one call of the model on the loaded step, in inference mode.

        It queues device work, so enter it inside the capture of a full graph.
        """
        self._check_step(step)
        if self._loaded is not step:
            raise StepError("this step is not the one that was loaded last; call load(step) first")
        if self._hooked is not step:
            self._run_hooks(step)
        padded, tokens = step._shape, step.padded_tokens
        layers, last_tokens = self._layers[padded.on_decode_backends], self.last_tokens(step)
        context = ForwardContext(layers, tokens, last_tokens, padded.step.tokens == tokens)
        self._is_in_forward = True
        try:
            with self.driver.on_device(), torch.inference_mode(), set_forward_context(context):
                for backend in self._backends[padded.on_decode_backends]:
                    backend.derive()
                yield
        finally:
            self._is_in_forward = False
        context.check_complete()

    def accept(self, step: PreparedStep, nodes: HostInts | torch.Tensor) -> None:
        """Queue the move of each accepted path's keys and values to its request's first new slots.

        The request then goes on as if it had brought that path alone.

        Args:
            step: The one that ran last, with trees of drafts.
            nodes: For each request, the index among its new tokens of the last that is accepted,
                or -1 for none. On the host, or as a tensor on the device, which is not waited for.

        Raises:
            StepError: `nodes` is not valid, or the step is not the last, or has been accepted; or
                an entry of the cache has been replaced.
        """
        self._check_step(step)
        checked = self._checker.drafts.nodes(nodes, step._batch)
        if self._loaded is not step or self._last_accepted == self._steps:
            raise StepError("accept must follow its step, once, and before any other step")
        self._cache_watch.check()
        self._last_accepted = self._steps
        if step.num_requests:
            self.driver.start_step()
            with self.driver.on_device(), torch.inference_mode():
                self._builder.move_paths(step._batch, checked, self._steps)

    def copy_state(
        self, sources: HostInts | torch.Tensor, targets: HostInts | torch.Tensor
    ) -> None:
        """Queue a copy of each source slot's state to its target, in every state layer.

        A request in the target slot then goes on from the source's length. Nothing waits for the
        device, so a graph may capture this call.

        Args:
            sources: Slots, on the host or as a tensor on the device.
            targets: As many, in the same form. Tensors are read when the copy runs, and a pair
                with a slot outside the cache, such as -1, is padding.

        Raises:
            StepError: A slot on the host is outside the cache, or is written and also used again;
                or an entry of the cache has been replaced.
        """
        self._check_open()
        self._cache_watch.check()
        with self.driver.on_device():
            self._copy_state(sources, targets)

    def synchronize(self) -> None:
        """Wait for the steps that have been loaded.

        Raises:
            StepError: The device found a fault in the page table of one.
        """
        self._check_open()
        self._builder.faults.wait()
        self._builder.faults.raise_any()

    def close(self) -> None:
        """Release the backends and their buffers. The cache stays the caller's.

        Raises:
            StepError: As `synchronize` does, once all has been released.
        """
        if self._closed:
            return
        with self._cleanup:
            try:
                self.synchronize()
            finally:
                self._closed, self._loaded, self._hooked = True, None, None
                del self._builder, self._backends, self._layers, self._copy_state
                del self._mixers, self._cache_watch, self._guards, self._checker

    def _explain_wait(self, step: PreparedStep) -> None:
        if groups := self._builder.needs_host_lengths(step._shape):
            choice = self.plan.groups[groups[0]].served_by
            name = (choice.decode if step._shape.on_decode_backends else choice.prefill).backend
            wait = f"waited to read rejected: {name} needs exact lengths on the host"
            step.reason = f"{step.reason}; {wait}" if step.reason else wait

    def _run_hooks(self, step: PreparedStep) -> None:
        padded = step._shape
        backends = self._backends[padded.on_decode_backends]
        with self.driver.on_device(), torch.inference_mode():
            for group, backend in enumerate(backends):
                backend.load(self._builder.step(group, step._batch, padded), step.key)
        self._hooked = step
        # Calling hooks that do nothing would cost each replay a time that grows with the groups.
        if padded.step.captured and not any(backend.has_replay_hook for backend in backends):
            self._keys_without_hooks.add(step.key)

    def _check_open(self) -> None:
        if self._closed:
            raise StepError("close() has been called")

    def _check_step(self, step: PreparedStep) -> None:
        if (
            self._closed
            or not isinstance(step, PreparedStep)
            or step._preparer is not self._preparer
        ):
            self._check_open()
            if not isinstance(step, PreparedStep):
                raise StepError(f"step must be what prepare returns, not {type(step).__name__}")
            raise StepError("the step was not prepared by this runner, since its last capture")
