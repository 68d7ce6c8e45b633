"""Comparing a runner's graphs with eager execution, on scratch memory."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from attnreg._contract.cache import Cache
from attnreg._errors import AttnregWarning, StepError, VerificationError
from attnreg._graphs.dispatch import GraphKey
from attnreg._metadata.batch import Batch
from attnreg._resolver.plan import PROBE_REQUESTS, Plan
from attnreg._runner.inputs import RequestInput
from attnreg._runner.model import Model
from attnreg._runner.ranks import Ranks, on_any_rank, together
from attnreg._specs.layers import StateSpec
from attnreg._specs.modes import GraphMode
from attnreg._specs.validate import check_positive

# Both runs have the same shapes, so they differ only by how attention is tiled.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}


def verify(
    model: Model, ranks: Ranks, cache: Cache, samples: Mapping[str, Any], tolerance: float | None
) -> None:
    runtime, config = model.runtime, model.runtime.plan.config
    with verifying(ranks):
        runtime.synchronize()
        try:
            runtime._cache_watch.check_all()
            runtime._tensors.check_all()
        except StepError as error:
            raise VerificationError(str(error)) from None
        probe, keys = Probe(model, cache, samples, tolerance), runtime.keys
    if model.compiled and not keys:
        tokens = min(8, config.step_tokens)
        keys = [GraphKey(GraphMode.NONE, tokens, False, v) for v in (None, *config.variants)]
    for key in keys:
        probe.compare(key, ranks)
    model.outputs.forget()


def verifying(ranks: Ranks) -> contextlib.AbstractContextManager[None]:
    """The scope of a stage that fails on all ranks if it does on one."""
    return together(ranks, task="verify", kind=VerificationError)


class Probe:
    """Runs small batches with random contexts, at lengths that no capture has seen."""

    def __init__(
        self, model: Model, cache: Cache, samples: Mapping[str, Any], tolerance: float | None
    ) -> None:
        declared = model.inputs.declared
        if unknown := samples.keys() - declared.keys():
            raise StepError(f"samples has {sorted(unknown)}; the inputs are {list(declared)}")
        self._model, self._runtime = model, model.runtime
        self._cache = _planned_part(cache, model.runtime.plan)
        self._plan, self._declared, self._samples = model.runtime.plan, declared, samples
        self._tolerance = TOLERANCE[self._plan.config.dtype] if tolerance is None else tolerance
        check_positive("tolerance", self._tolerance)
        layouts = self._runtime._builder.layouts[0]
        # A state's bytes are no valid keys. So in a pool, the state takes a second request's ids.
        self._state_is_pooled = any(
            not layout.width and layout.next_in_pool != at for at, layout in enumerate(layouts)
        )

    @torch.inference_mode()
    def compare(self, key: GraphKey, ranks: Ranks) -> None:
        batch = self._batch(key)
        with verifying(ranks):
            replayed, expected = (self._run(key, batch, eager) for eager in (False, True))
            if not expected:
                raise VerificationError("the forward function returns no tensor to compare")
            errors = _errors(replayed, expected)
        wrong = [at for at, error in enumerate(errors) if not error <= self._tolerance]
        # The model's collectives need every rank in each run.
        if not on_any_rank(ranks, bool(wrong)):
            return
        with verifying(ranks):
            # Compiled code draws other numbers than eager code does, from the same seed.
            reruns = [_errors(self._run(key, batch, True, seed), expected) for seed in range(1, 5)]
            if wrong:
                random = {at for rerun in reruns for at in wrong if rerun[at] > self._tolerance}
                self._report(key, batch, errors, wrong, random)

    def _report(
        self, key: GraphKey, batch: Batch, errors: list[float], wrong: list[int], random: set[int]
    ) -> None:
        """Raise for the `wrong` outputs, or warn if only those differ that are `random`."""
        if index := [at for at in wrong if at not in random]:
            raise VerificationError(
                f"{key} differs from eager: output {index[0]} is off by {errors[index[0]]:.3g} "
                f"(tolerance {self._tolerance:g}) for query_lens {batch.query_lens} "
                f"after {batch.computed_lens} computed tokens"
            )
        cause = f"outputs {wrong} depend on random numbers, and cannot be compared with eager ones"
        if len(wrong) == len(errors):
            raise VerificationError(f"{cause}; return one that does not, such as the logits")
        warnings.warn(f"{cause}; the others were", AttnregWarning, stacklevel=6)

    def _run(self, key: GraphKey, batch: Batch, eager: bool, seed: int = 0) -> list[torch.Tensor]:
        model, device = self._model, self._runtime.driver.device
        inputs = {name: self._input(name, batch) for name in self._declared}
        step = self._runtime.prepare_capture(key, batch, eager=eager)
        try:
            self._randomize_scratch(batch)
            with _seeded(device, seed):
                result = model.execute(
                    model.forward if eager else model.code_for(step), step, inputs
                )
            return [leaf.float().cpu().clone() for leaf in tree_leaves(result) if leaf is not None]
        finally:
            for scratch in self._scratch():
                scratch.zero_()

    def _batch(self, key: GraphKey) -> Batch:
        plan, config = self._plan, self._plan.config
        pages_each = (plan.scratch_pages - 1) // PROBE_REQUESTS
        room = min(pages_each * plan.page_size, config.max_seq_len)
        if key.decode:
            query_lens = [config.query_len] * min(PROBE_REQUESTS, key.tokens // config.query_len)
        elif key.ragged:
            query_lens = [min(key.tokens - 1, config.query_len), 1] if key.tokens > 1 else [1]
        else:
            query_lens = [min(key.tokens - 1, room - 1, 7), 1] if min(key.tokens, room) > 1 else [1]
        query_lens = query_lens[: 1 if self._state_is_pooled else config.max_seqs]
        # The first request ends on its second page, and the other has a short context.
        contexts = (plan.page_size, 3)
        computed = [min(c, room - q) for c, q in zip(contexts, query_lens, strict=False)]

        tables, slots = {}, None
        for group in plan.groups:
            if isinstance(group.spec, StateSpec):
                last = len(self._cache.state[group.layers[0]][0]) - 1
                slots = [
                    last - request - self._state_is_pooled for request in range(len(query_lens))
                ]
            else:
                last = len(self._cache.kv[group.layers[0]].keys) - 1
                tables[group.index] = [
                    [last - request - page * PROBE_REQUESTS for page in range(pages_each)]
                    for request in range(len(query_lens))
                ]
        return Batch(query_lens, computed, tables, slots, key.variant)

    def _input(self, name: str, batch: Batch) -> torch.Tensor:
        wanted = self._declared[name]
        count = int((len if isinstance(wanted, RequestInput) else sum)(batch.query_lens))
        shape, generator = (count, *wanted.shape), torch.Generator().manual_seed(count)
        if name in self._samples:
            rows = torch.as_tensor(self._samples[name], device="cpu")
            if not rows.dim() or not len(rows):
                raise StepError(f"samples[{name!r}] needs at least one row")
            values = rows[torch.randint(len(rows), (count,), generator=generator, device="cpu")]
        elif wanted.dtype.is_floating_point:
            values = torch.randn(shape, generator=generator, device="cpu")
        else:
            values = torch.full(shape, wanted.padding, device="cpu")
        return values.to(self._runtime.driver.device, wanted.dtype)

    def _scratch(self) -> list[torch.Tensor]:
        """The scratch memory after the first page or slot, which is padding's."""
        plan, cache = self._plan, self._cache
        states = [tensor for state in cache.state.values() for tensor in state]
        return [*self._scratch_pages(), *(tensor[1 - plan.scratch_slots :] for tensor in states)]

    def _scratch_pages(self) -> list[torch.Tensor]:
        paged = (t for kv in self._cache.kv.values() for t in (kv.keys, kv.values, kv.index_keys))
        return [tensor[1 - self._plan.scratch_pages :] for tensor in paged if tensor is not None]

    def _randomize_scratch(self, batch: Batch) -> None:
        device = self._runtime.driver.device
        generator = torch.Generator(device).manual_seed(0)
        states = [tensor for state in self._cache.state.values() for tensor in state]
        slots = [tensor[slot] for tensor in states for slot in batch.state_slots or ()]
        for scratch in (*self._scratch_pages(), *slots):
            values = torch.randn(scratch.shape, generator=generator, device=device)
            scratch.copy_(values * scratch.is_floating_point())  # counters start from zero


def _planned_part(cache: Cache, plan: Plan) -> Cache:
    """Other entries may be another model's, and have no scratch memory of this plan's."""
    own = {(isinstance(g.spec, StateSpec), layer) for g in plan.groups for layer in g.layers}
    return Cache(
        {layer: kv for layer, kv in cache.kv.items() if (False, layer) in own},
        {layer: state for layer, state in cache.state.items() if (True, layer) in own},
    )


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """A scope in which the model draws the same numbers each time, and none of the caller's."""
    module = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    before = module.get_rng_state(*where)
    module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        module.set_rng_state(before, *where)


def _errors(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> list[float]:
    return [float(row_errors(*pair).max()) for pair in zip(actual, expected, strict=True)]


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's error, relative to its norm."""
    actual, expected = (each.reshape(len(each), -1).float() for each in (actual, expected))
    # A masked logit is -inf in both, and is no error.
    difference = torch.where(actual == expected, 0, actual - expected)
    size = expected.nan_to_num(0, 0, 0).norm(dim=1).clamp(min=1e-12)
    errors: torch.Tensor = difference.norm(dim=1) / size
    return errors
