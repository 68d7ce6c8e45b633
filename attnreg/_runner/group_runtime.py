"""One KV group's backend, for an engine that pads its batches and builds their tensors itself."""

import contextlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Self

import torch

from attnreg._contract.backend import AttentionCall
from attnreg._contract.cache import KVCache, identity
from attnreg._contract.driver import Driver
from attnreg._contract.extras import AttentionExtras
from attnreg._contract.step import StepShape
from attnreg._errors import ConfigError, StepError
from attnreg._forward.group_backend import GroupBackend, build_backends
from attnreg._forward.ops import dense_rows, floats
from attnreg._graphs.drivers import driver_for
from attnreg._metadata.batch import PaddedBatch
from attnreg._metadata.builder import MetadataBuilder
from attnreg._metadata.checker import BatchChecker
from attnreg._metadata.layout import GroupMemory
from attnreg._metadata.padding import PaddedShape, captured_shape, eager_shape
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.groups import Choice, Offer
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.plan import Plan
from attnreg._runner.cache_check import check_kv
from attnreg._runner.plan_check import runnable_plan
from attnreg._specs.layers import AttentionSpec
from attnreg._specs.modes import GraphMode, GraphSupport
from attnreg._specs.report import Need, Padding
from attnreg._specs.validate import check_count, check_flag


class GroupRuntime:
    """Runs one attention group's backend on a `PaddedBatch`, inside the engine's own graphs.

    The engine dispatches, pads, captures and replays. Before each step it calls `load`, outside
    any graph. The model then calls `derive` once and `attention` for each layer, or a graph that
    recorded those calls is replayed.

    Args:
        plan: It names the backend and sets the limits. Its capture sizes are not used.
        group: The index of one of its attention groups.
        num_pages: The pages in each layer's cache.
        scratch_page: One of those that the engine never gives to a request. Tokens whose slot is
            -1 may be written there.
        shared_decodes: Whether a request of a decode may read a page that another writes, as after
            a prefix hit. A backend with `Need.UNSHARED_DECODES` then finds the new keys and values
            stored already. Without this, such a step is an error for it.
        registry: The one that the plan was resolved with; by default, the installed plugins.
        driver: By default, one for the plan's device.

    Attributes:
        copies_page_table: Whether the backend needs the table in another form: as a flat list, in
            smaller pages, or with pages for padding. If not, it reads the engine's own tensor.
        takes_ragged_decodes: Whether a batch may have `ragged_decode`. If not, such a step has to
            be given as a mixed one.
    """

    def __init__(
        self,
        plan: Plan,
        group: int = 0,
        *,
        num_pages: int,
        scratch_page: int,
        shared_decodes: bool = False,
        registry: Registry | None = None,
        driver: Driver | None = None,
    ) -> None:
        self._registry = registry = registry_or_installed(registry)
        plan = runnable_plan(plan, registry, driver)
        check_count("group", group, least=0, most=len(plan.groups) - 1)
        num_pages = check_count("num_pages", num_pages, most=(2**31 - 1) // plan.page_size)
        scratch_page = check_count("scratch_page", scratch_page, least=0, most=num_pages - 1)
        self._group = chosen = plan.groups[group]
        if not isinstance(chosen.spec, AttentionSpec):
            raise ConfigError(f"{chosen} has no page table; a GroupRuntime runs attention layers")
        if unserved := sorted({"spans", "indexer"} & {*chosen.spec.features}):
            raise ConfigError(f"a GroupRuntime does not support {unserved[0]}; use a Runtime")
        if plan.config.tree_drafts:
            raise ConfigError("a GroupRuntime does not support tree_drafts; use a Runtime")
        self._name, self._spec, self._num_pages = str(chosen), chosen.spec, num_pages
        check_flag("shared_decodes", shared_decodes)
        needs_unshared = Need.UNSHARED_DECODES in chosen.served_by.decode.support.needs
        # It stores first for shared decodes, and gives backends only absorbed latents.
        met = {Need.PREFILL_LENGTHS, *(Need.UNSHARED_DECODES,) * shared_decodes}
        chosen = replace(chosen, choice=_without_needs(chosen.served_by, met))
        self._plan = plan = replace(plan, groups=(chosen,))
        self.copies_page_table = any(
            offer.support.padding is Padding.QUERY
            or Need.PAGE_LIST in offer.support.needs
            or plan.kernel_page(offer) != plan.page_size
            for offer in chosen.served_by.offers
        )
        speculates = bool(plan.config.speculative_tokens)
        self.takes_ragged_decodes = speculates and chosen.served_by.takes_ragged_decodes
        sizes = MetadataSizes.of(plan.config, plan.mode, plan.page_size, plan.groups)
        sizes = sizes if self.copies_page_table else replace(sizes, tables=(0,))
        memory = GroupMemory(num_pages, num_pages, scratch_page, next_in_pool=0)
        self._driver = driver = driver or driver_for(plan.config.device, registry)
        with contextlib.ExitStack() as cleanup, driver.on_device(), torch.inference_mode(False):
            cleanup.callback(driver.close)
            self._builder = MetadataBuilder(plan, [memory], sizes, driver)
            self._backends = [each for (each,) in build_backends(plan, registry, driver, cleanup)]
            self._cleanup: contextlib.ExitStack | None = cleanup.pop_all()
        self._stores_first = (
            shared_decodes and needs_unshared and not self._backends[True].has_default_write
        )
        offers = chosen.served_by.offers
        self._shares_kv = all(
            "shared_kv" in registry[each.backend].info.features for each in offers
        )
        self._checker = BatchChecker(plan, self._builder.layouts[0], driver)
        self._captured_tables: dict[Hashable, tuple[int, ...]] = {}
        self._shapes: dict[tuple[int, bool, bool], StepShape] = {}
        self._views: dict[Hashable, KVCache] = {}
        self._backend: GroupBackend | None = None
        self._steps, self._is_derived = 0, False

    def load(self, batch: PaddedBatch, *, captured: bool = False, variant: Hashable = None) -> None:
        """Queue the step's metadata on the current stream, and run the backend's hook.

        Args:
            batch: The step. Its tensors are read in stream order.
            captured: Whether its attention is inside a graph, which is then known by the length of
                `slot_mapping`, by `decode`, `ragged_decode` and `variant`. A graph's first step
                runs the capture hook, and later ones the replay hook.
            variant: What tells apart graphs of one shape, such as those with an adapter.

        Raises:
            StepError: The batch is not valid, or the device has found a fault in an earlier one.
        """
        self._check_open()
        if not isinstance(batch, PaddedBatch):
            raise StepError(f"load needs an attnreg.PaddedBatch, not {type(batch).__name__}")
        self._backend, self._is_derived = None, False
        builder, decode = self._builder, bool(batch.decode)
        ragged = bool(batch.ragged_decode) and not decode
        if ragged and not self.takes_ragged_decodes:
            raise StepError(
                "ragged_decode needs speculative_tokens, and a decode backend that reports ALWAYS; "
                f"{self._name} has {self._group.backend}"
            )
        (layout,) = builder.layouts[decode or ragged]
        checked = self._checker.check_padded(batch, layout.needs_host_lengths)
        tokens, graph = batch.slot_mapping.shape[0], None
        if captured:
            shape = self._captured_shape(tokens, decode, ragged)
            self._check_table(graph := (shape, ragged, variant), batch.page_table)
        else:
            shape = eager_shape(checked, tokens, decode, self._plan.config)
        self._driver.start_step()
        padded = PaddedShape(shape, shape.tokens, 0, ragged)
        builder.load(checked, padded, self._steps + 1)
        builder.faults.raise_any()
        backend = self._backends[padded.on_decode_backends]
        with self._driver.on_device(), torch.inference_mode():
            backend.load(builder.step(0, checked, padded), graph)
        self._backend, self._steps = backend, self._steps + 1

    def derive(self) -> None:
        """Queue the device work that the layers share. Call it first, inside the graph."""
        with self._driver.on_device(), torch.inference_mode():
            self._loaded().derive()
        self._is_derived = True

    def attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: KVCache,
        *,
        sinks: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        slopes: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        writes: bool = True,
    ) -> torch.Tensor:
        """As `attnreg.attention`, for the layer whose pages are `cache`.

        The tensors have a row for each entry of `slot_mapping`; outside graphs, for each real token
        at least. The result is written to `out` if that is given, which must be contiguous.
        So must `lse`, float32 `[tokens, num_heads]`, which gets the log-sum-exp. A layer that reads
        another's cache gives that `cache` with that layer's key and value, and `writes=False`.
        """
        backend, spec, tokens = self._loaded(), self._spec, query.shape[0]
        if not self._is_derived:
            raise StepError("call derive() after load(), before the first layer")
        rows, shape = backend.step.shape.tokens, (tokens, spec.num_heads, spec.value_dim)
        out = query.new_empty(shape) if out is None else out
        fits = (out.shape, out.dtype, out.device) == (shape, query.dtype, query.device)
        if not (fits and out.is_contiguous()):
            raise StepError(f"out must be contiguous, of shape {shape}, and otherwise like query")
        query, key, value, sinks = (
            dense_rows(query),
            dense_rows(key),
            dense_rows(value),
            floats(sinks),
        )
        # Storing the same keys and values again does no harm.
        extras = AttentionExtras(
            lse=lse, writes=writes or not self._shares_kv, slopes=floats(slopes)
        )
        with self._driver.on_device(), torch.inference_mode():
            if tokens > rows:
                out[rows:].zero_()
            call = AttentionCall(query, key, value, out, self._view(backend, cache), sinks)
            stores_first = self._stores_first and backend.step.shape.decode
            backend.attend(self._name, call, extras, max(tokens, rows), stores_first)
            if lse is not None and tokens > rows:
                lse[rows:].zero_()
        return out

    def synchronize(self) -> None:
        """As `Runtime.synchronize`."""
        self._check_open()
        self._builder.faults.wait()
        self._builder.faults.raise_any()

    def close(self) -> None:
        """As `Runtime.close`. Graphs that were captured over it must not be replayed again."""
        if cleanup := self._cleanup:
            with cleanup:
                try:
                    self.synchronize()
                finally:
                    self._cleanup = self._backend = None
                    del self._builder, self._backends, self._views

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _captured_shape(self, tokens: int, decode: bool, ragged: bool) -> StepShape:
        if shape := self._shapes.get((tokens, decode, ragged)):
            return shape
        plan = self._plan
        config, mode, choice = plan.config, plan.mode, self._group.served_by
        if not (mode.has_decode_graphs if decode or ragged else mode.mixed_mode is GraphMode.FULL):
            limit = choice.limit
            cause = f"{limit.backend} reports {choice.level.name}: {limit.support.reason}"
            if choice.level is GraphSupport.ALWAYS:
                cause = (
                    str(plan.downgrades[0]) if plan.downgrades else "ask Config for one that has"
                )
            raise StepError(f"the plan's mode, {mode}, has no full graphs for such a step; {cause}")
        if decode and (tokens % config.query_len or tokens > config.decode_tokens):
            raise StepError(
                f"a decode graph has a multiple of {config.query_len} tokens, "
                f"up to {config.decode_tokens}; slot_mapping has {tokens}"
            )
        if ragged and tokens > config.ragged_tokens:
            raise StepError(
                f"a ragged decode's graph has up to {config.ragged_tokens} tokens; "
                f"slot_mapping has {tokens}"
            )
        shape = self._shapes[tokens, decode, ragged] = captured_shape(tokens, decode, config)
        return shape

    def _check_table(self, graph: Hashable, table: torch.Tensor) -> None:
        """A graph that reads the engine's table has frozen where it is."""
        place = (table.data_ptr(), table.stride(0), *table.shape)
        if not self.copies_page_table and self._captured_tables.setdefault(graph, place) != place:
            raise StepError(
                "page_table has another address, shape or stride than when this graph was "
                "captured; keep one tensor and update it in place"
            )

    def _view(self, backend: GroupBackend, cache: KVCache) -> KVCache:
        """Engines make new views of a layer's cache at each call, so know it by its memory."""
        parts = vars(cache).values() if isinstance(cache, KVCache) else ()
        key = (backend, *(identity(each) for each in parts))
        if key not in self._views:
            device = self._driver.device
            sizes = check_kv("cache", cache, self._group, self._plan, self._registry, device)
            if min(sizes) < self._num_pages:
                raise ConfigError(f"cache has {min(sizes)} pages; num_pages is {self._num_pages}")
            self._views[key] = backend.view(cache)
        return self._views[key]

    def _loaded(self) -> GroupBackend:
        self._check_open()
        if self._backend is None:
            raise StepError("no step is loaded; call load(batch) first")
        return self._backend

    def _check_open(self) -> None:
        if self._cleanup is None:
            raise StepError("close() has been called")


def _without_needs(choice: Choice, met: set[Need]) -> Choice:
    """The same backends, less the needs that the runtime meets for them in another way."""

    def lifted(offer: Offer) -> Offer:
        needs = set(offer.support.needs) - met
        return replace(offer, support=replace(offer.support, needs=needs))

    return Choice(lifted(choice.decode), lifted(choice.prefill))
