"""A model that is nothing but the layers under test."""

import abc
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch.nn import functional

from attnreg._contract.cache import torch_dtype
from attnreg._runner import Batch, Cache, Mixer, TokenInput
from attnreg._specs.layers import StateSpec
from attnreg.kit._batches import BatchSpec
from attnreg.kit._planner import PlannedCase
from attnreg.kit._tracked import TrackedTensor, untouched

Named: TypeAlias = dict[str, torch.Tensor]

# Of one head's output for one token, relative to its norm. Inputs are exact, so this allows for
# rounding weights and outputs, which with an fp8 cache some kernels do in fp8.
TOLERANCE = {
    "float32": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float8_e4m3fn": 1e-1,
    "float8_e5m2": 1e-1,
}
_MANY_IDS = 2**16 + 2**14
_MOST_SLOTS = 2**23  # the runtime keeps a few integers on the host for each


@dataclass
class StagedStep:
    """A step whose context is in the cache.

    Attributes:
        tolerance: Of its outputs. If it is infinite, they need only be finite.
        inputs: By layer.
        expected: By layer, in float64.
        mistakes: Computes what the first layer would give under each likely mistake.
        ends_with_lse: Whether the last column of an output is its log-sum-exp.
    """

    batch: Batch
    tolerance: float
    inputs: list[torch.Tensor] = field(default_factory=list)
    expected: list[torch.Tensor] = field(default_factory=list)
    mistakes: Callable[[], Mapping[str, torch.Tensor]] = dict
    ends_with_lse: bool = False


class Harness(abc.ABC):
    """Owns the layers' cache and weights, invents each step's data, and knows its right result.

    Args:
        least_bytes: The size that the cache's largest tensor must have.

    Attributes:
        tracked: Each layer's tensors in the cache.
        weights: What calls are given besides their tokens, each with a copy of its right value.
        finite: Whether the last step's output was finite, padding included.
    """

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        self.case, self.plan, self.device = case, case.plan, device
        self.dtype = torch_dtype(self.plan.config.dtype)
        self.tolerance = TOLERANCE[self.plan.config.kv_dtype]
        # Not every accelerator has float64.
        self.oracle_device = device if device.type == "cuda" else torch.device("cpu")
        self.cache = Cache()
        self.mixers: dict[int, Mixer] = {}
        self.tracked: dict[int, list[TrackedTensor]] = {}
        self.weights: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.finite = torch.ones((), dtype=torch.bool, device=device)
        self._generator = torch.Generator(self.oracle_device).manual_seed(case.outline.seed)
        self._random = random.Random(case.outline.seed)
        self._least_bytes = least_bytes

    @property
    def last_slot(self) -> int:
        """Of a paged cache. It lies in a scratch page, and no step stores a real token there."""
        return (self._ids[-1] + 1) * self.plan.page_size - 1

    @functools.cached_property
    def inputs(self) -> dict[str, TokenInput]:
        return {
            f"layer_{layer}": TokenInput(self.dtype, self._row_shape(layer), padding=math.nan)
            for layer in self.tracked
        }

    def forward(
        self, positions: torch.Tensor, variant: str | None = None, **inputs: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[Named]]:
        """Each layer's output, and its call's arguments as the backend has left them."""
        given = [self.arguments(layer, inputs[f"layer_{layer}"]) for layer in self.tracked]
        outputs = [self._run_layer(layer, given[layer]) for layer in self.tracked]
        finite = (output.isfinite().all() for output in outputs)
        self.finite.copy_(functools.reduce(torch.logical_and, finite))
        return outputs, given

    def arguments(self, layer: int, rows: torch.Tensor) -> Named:
        """A layer's tensors with a row for each token, in the strides that the case asks for."""
        views, form = self._split(layer, rows), self.case.outline.inputs
        if form == "fused":
            return views
        if form == "separate":
            return {name: view.contiguous() for name, view in views.items()}
        # No two neighbours have the same strides.
        forms: list[Callable[[torch.Tensor], torch.Tensor]]
        forms = [self._transposed, torch.Tensor.contiguous, lambda view: view]
        return {name: forms[at % 3](view) for at, (name, view) in enumerate(views.items())}

    def stage(self, batches: Sequence[BatchSpec]) -> list[StagedStep]:
        """Give each step memory of its own, and fill all other memory with NaN."""
        for tensor in self.all_tracked:
            tensor.clear()
        free = [list(range(self._capacity))[::-1] for _ in self.plan.groups]
        if not any(batch.in_order for batch in batches):
            for own in free:
                self._random.shuffle(own)
        staged = [self._stage(batch, free) for batch in batches]
        for batch, step in zip(batches, staged, strict=True):
            step.inputs = [each.to(self.device, self.dtype) for each in step.inputs]
            step.batch.no_full_graph = "the kit wants it eager" if batch.eager else None
            step.batch.variant = self._random.choice([None, *self.plan.config.variants])
            if batch.rejects:
                self._overstate_lengths(batch, step.batch)
        for live, right in self.weights.values() if batches else ():
            live.copy_(right)
        self.reset()
        return staged

    def reset(self) -> None:
        """Put the cache as the staged steps should find it."""
        for tensor in self.all_tracked:
            tensor.send()

    @property
    def all_tracked(self) -> list[TrackedTensor]:
        return [tensor for layer in self.tracked.values() for tensor in layer]

    def _overstate_lengths(self, batch: BatchSpec, given: Batch) -> None:
        """Add rejected drafts to the host's lengths, up to whole pages of them."""
        most, spare = self.plan.config.max_seq_len, 2 * self.plan.page_size
        rejected = [
            self._random.randint(0, min(spare, most - each.total)) * (each.computed > 0)
            for each in batch.requests
        ]
        given.computed_lens = [
            sum(each) for each in zip(batch.computed_lens, rejected, strict=True)
        ]
        given.rejected = torch.tensor(rejected, device=self.device)
        if isinstance(given.page_table, Mapping):  # on the device, the added columns are never read
            given.page_table = {
                group: functional.pad(torch.as_tensor(table).to(self.device), (0, 2), value=-1)
                for group, table in given.page_table.items()
            }

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.oracle_device)

    def _uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, device=self.oracle_device)

    def _weight(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """A tensor on the device that no call may change.

        It gets its values only with the first step, as when weights are loaded after capture.
        """
        right = values.to(self.device, copy=True)
        self.weights[name] = (live := right / 2), right
        return live

    @functools.cached_property
    def _capacity(self) -> int:
        """Pages or slots for the largest round, and some that stay unused."""
        rounds = self.case.workload.rounds
        needs = (sum(self._need(r.total) for b in each for r in b.requests) for each in rounds)
        return max(needs) + 3

    @functools.cached_property
    def _ids(self) -> list[int]:
        """The pages or slots that steps use, and then the scratch ones. In a large cache, some."""
        is_state, used = isinstance(self.case.layers[0], StateSpec), self._capacity
        elements, item_bytes = self._id_size()
        # Where memory is real, passing 31 bits has to do.
        far = 2**32 if self.device.type == "cpu" else 2**31
        sizes = {"small": 0, "many_pages": _MANY_IDS, "large": far * 5 // 4 // elements}
        size = max(used, sizes[self.case.outline.cache])
        if self._least_bytes:
            size = max(used, self._least_bytes // (elements * item_bytes))
        size = min(size, _MOST_SLOTS if is_state else (2**31 - 2**20) // self.plan.page_size)
        scratch = self.plan.scratch_slots if is_state else self.plan.scratch_pages
        if size < 5 * used:
            return list(range(used + scratch))
        # Most are in the last fifth, which is past the limit in question.
        low = self._random.sample(range(size - size // 5), used // 8)
        high = self._random.sample(range(size - size // 5, size), used - len(low))
        return [*sorted(low + high), *range(size, size + scratch)]

    def _allocate(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        if self._ids[-1] >= len(self._ids):
            return untouched(shape, dtype, self.device)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _track(self, name: str, live: torch.Tensor, *axes: str) -> TrackedTensor:
        spare = (self._capacity, 0)[: len(axes)]
        return TrackedTensor(name, live, axes, self._ids, spare, self.oracle_device)

    def _transposed(self, view: torch.Tensor) -> torch.Tensor:
        """`view` in the least usual strides that its call allows."""
        return view

    @abc.abstractmethod
    def _id_size(self) -> tuple[int, int]:
        """The elements of one page or slot in the cache's largest tensor, and the bytes of each."""

    @abc.abstractmethod
    def _need(self, length: int) -> int:
        """The pages or slots that a request takes."""

    @abc.abstractmethod
    def _row_shape(self, layer: int) -> tuple[int, ...]:
        """The shape of one token's input to a layer."""

    @abc.abstractmethod
    def _split(self, layer: int, rows: torch.Tensor) -> Named:
        """Views of a layer's input, as a model takes them from one projection."""

    @abc.abstractmethod
    def _run_layer(self, layer: int, arguments: Named) -> torch.Tensor:
        """Call attnreg as a model would."""

    @abc.abstractmethod
    def _stage(self, batch: BatchSpec, free: list[list[int]]) -> StagedStep:
        """Take places among the ids from each group's free list, and fill them."""


class StateHarness(Harness):
    """What the harnesses of mixers and of named recurrences share: a slot for each request."""

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        super().__init__(case, device, least_bytes)
        self._specs = [spec for spec in case.layers if isinstance(spec, StateSpec)]
        self.tolerance = TOLERANCE[self.plan.config.dtype]
        for layer, spec in enumerate(self._specs):
            self.tracked[layer] = [
                self._track(f"layer {layer}'s state {at}", self._slots(t.shape, t.dtype), "slot")
                for at, t in enumerate(spec.tensors)
            ]
        state = {layer: [each.live for each in own] for layer, own in self.tracked.items()}
        self.cache = Cache(state=state)

    def _slots(self, shape: tuple[int, ...], dtype: str | None) -> torch.Tensor:
        """Interleaved, each slot is followed by one of something else, as in a shared pool."""
        apart = 1 + (self.case.outline.layout == "interleaved")
        own = torch_dtype(dtype) if dtype else self.dtype
        return self._allocate(self._ids[-1] + 1, apart, *shape, dtype=own)[:, 0]

    def _id_size(self) -> tuple[int, int]:
        largest = max(self._specs[0].tensors, key=lambda tensor: math.prod(tensor.shape))
        return math.prod(largest.shape), torch_dtype(
            largest.dtype or self.plan.config.dtype
        ).itemsize

    def _need(self, length: int) -> int:
        return 1

    def _take_slots(self, batch: BatchSpec, free: list[list[int]]) -> tuple[list[int], StagedStep]:
        """Each request's place among the ids, and the step so far."""
        places = [free[0].pop() for _ in batch.requests]
        slots = [self._ids[place] for place in places]
        given = Batch(batch.query_lens, batch.computed_lens, state_slots=slots)
        return places, StagedStep(given, self.tolerance)
