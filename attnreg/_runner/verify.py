"""Comparing a runner's graphs with eager execution, on scratch memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from attnreg._contract.cache import Cache
from attnreg._errors import StepError, VerificationError
from attnreg._graphs.dispatch import GraphKey
from attnreg._metadata.batch import Batch
from attnreg._resolver.plan import PROBE_REQUESTS
from attnreg._runner.inputs import Input, RequestInput
from attnreg._runner.runtime import PreparedStep, Runtime
from attnreg._specs.layers import StateSpec
from attnreg._specs.validate import check_positive

# Both runs have the same shapes, so they differ only by how attention is tiled.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}


class Probe:
    """Runs small batches with random contexts, at lengths that no capture has seen."""

    def __init__(
        self,
        runtime: Runtime,
        cache: Cache,
        declared: Mapping[str, Input],
        samples: Mapping[str, Any],
        tolerance: float | None,
    ) -> None:
        if unknown := samples.keys() - declared.keys():
            raise StepError(f"samples has {sorted(unknown)}; the inputs are {list(declared)}")
        self._runtime, self._plan, self._cache = runtime, runtime.plan, cache
        self._declared, self._samples = declared, samples
        self._tolerance = TOLERANCE[self._plan.config.dtype] if tolerance is None else tolerance
        check_positive("tolerance", self._tolerance)

    @torch.inference_mode()
    def compare(
        self, key: GraphKey, execute: Callable[[PreparedStep, Mapping[str, Any]], Any]
    ) -> None:
        batch = self._batch(key)
        inputs = {name: self._input(name, batch) for name in self._declared}
        runs = []
        try:
            for eager in (False, True):
                self._randomize_scratch()
                result = execute(self._runtime.prepare_capture(key, batch, eager=eager), inputs)
                runs.append(
                    [leaf.float().cpu().clone() for leaf in tree_leaves(result) if leaf is not None]
                )
        finally:
            for scratch in self._scratch():
                scratch.zero_()
        if not runs[0]:
            raise VerificationError("the forward function returns no tensor to compare")
        for index, (replayed, expected) in enumerate(zip(*runs, strict=True)):
            error = float(row_errors(replayed, expected).max())
            if not error <= self._tolerance:
                raise VerificationError(
                    f"{key} differs from eager: output {index} is off by {error:.3g} "
                    f"(tolerance {self._tolerance:g}) for query_lens {batch.query_lens} "
                    f"after {batch.computed_lens} computed tokens"
                )

    def _batch(self, key: GraphKey) -> Batch:
        plan, config = self._plan, self._plan.config
        pages_each = (plan.scratch_pages - 1) // PROBE_REQUESTS
        room = min(pages_each * plan.page_size, config.max_seq_len)
        if key.decode:
            query_lens = [config.query_len] * min(PROBE_REQUESTS, key.tokens // config.query_len)
        else:
            query_lens = [min(key.tokens - 1, room - 1, 7), 1] if min(key.tokens, room) > 1 else [1]
        query_lens = query_lens[: config.max_seqs]
        # The first request ends on its second page, and the other has a short context.
        contexts = (plan.page_size, 3)
        computed = [min(c, room - q) for c, q in zip(contexts, query_lens, strict=False)]

        tables, slots = {}, None
        for group in plan.groups:
            if isinstance(group.spec, StateSpec):
                last = len(self._cache.state[group.layers[0]][0]) - 1
                slots = [last - request for request in range(len(query_lens))]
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
            rows = torch.as_tensor(self._samples[name]).cpu()
            if not rows.dim() or not len(rows):
                raise StepError(f"samples[{name!r}] needs at least one row")
            values = rows[torch.randint(len(rows), (count,), generator=generator)]
        elif wanted.dtype.is_floating_point:
            values = torch.randn(shape, generator=generator)
        else:
            values = torch.full(shape, wanted.padding)
        return values.to(self._runtime.driver.device, wanted.dtype)

    def _scratch(self) -> list[torch.Tensor]:
        """The scratch memory after the first page or slot, which is padding's."""
        plan, cache = self._plan, self._cache
        pages = [tensor for kv in cache.kv.values() for tensor in (kv.keys, kv.values)]
        states = [tensor for state in cache.state.values() for tensor in state]
        return [
            *(tensor[1 - plan.scratch_pages :] for tensor in pages),
            *(tensor[1 - plan.scratch_slots :] for tensor in states),
        ]

    def _randomize_scratch(self) -> None:
        device = self._runtime.driver.device
        generator = torch.Generator(device).manual_seed(0)
        for scratch in self._scratch():
            scratch.copy_(torch.randn(scratch.shape, generator=generator, device=device))


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's error, relative to its norm."""
    actual, expected = (each.reshape(len(each), -1).float() for each in (actual, expected))
    # A masked logit is -inf in both, and is no error.
    difference = torch.where(actual == expected, 0, actual - expected)
    size = expected.nan_to_num(0, 0, 0).norm(dim=1).clamp(min=1e-12)
    errors: torch.Tensor = difference.norm(dim=1) / size
    return errors
