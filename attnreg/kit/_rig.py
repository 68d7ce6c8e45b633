"""A model that is nothing but the layers under test, with memory whose every byte is known."""

import abc
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from attnreg._contract.cache import torch_dtype
from attnreg._runner import Batch, Cache, Mixer, TokenInput
from attnreg.kit._scenes import Scene
from attnreg.kit._setups import Setup

# Of one head's output for one token, relative to its norm. Inputs are exact, so this allows for
# rounding weights and outputs, which with an fp8 cache some kernels do in fp8.
TOLERANCE = {
    "float32": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float8_e4m3fn": 1e-1,
    "float8_e5m2": 1e-1,
}
GARBAGE = 64
"""How much larger than real values the stale ones are, where they must be finite."""


@dataclass
class Staged:
    """A step whose context is in the cache.

    Attributes:
        inputs: By layer.
        expected: By layer, in float64.
        mistakes: Computes what the first layer would give under each likely mistake.
    """

    batch: Batch
    inputs: list[torch.Tensor] = field(default_factory=list)
    expected: list[torch.Tensor] = field(default_factory=list)
    mistakes: Callable[[], Mapping[str, torch.Tensor]] = dict


class Memory:
    """One tensor of the cache, with what it holds before a round and must hold after it.

    Attributes:
        axes: What its leading dimensions count. Together they name a slot.
        spare: The one slot that padding may write.
    """

    def __init__(
        self,
        name: str,
        live: torch.Tensor,
        axes: tuple[str, ...],
        spare: tuple[int, ...],
        workbench: torch.device,
    ) -> None:
        self.name, self.axes, self.spare = name, axes, spare
        self.dtype, self._live = live.dtype, live.view(torch.uint8)
        self._before = torch.empty(self._live.shape, dtype=torch.uint8, device=workbench)
        self._after = torch.empty_like(self._before)

    def clear(self) -> None:
        """All ones: NaN in every dtype, and not the NaN that padding would write over it."""
        self._before.fill_(0xFF)
        self._after.fill_(0xFF)

    def put(self, where: object, before: torch.Tensor, after: torch.Tensor) -> None:
        for shadow, values in ((self._before, before), (self._after, after)):
            shadow[where] = values.to(self.dtype).contiguous().view(torch.uint8)  # type: ignore[index]

    def send(self) -> None:
        self._live.copy_(self._before)

    def wrong_slots(self) -> torch.Tensor:
        live = self._live.to(self._after.device)
        return (live != self._after).flatten(len(self.axes)).any(-1)

    def wrong_slot(self) -> tuple[str, bool] | None:
        """The first slot that is wrong, and whether the round should have left it alone."""
        wrong = self.wrong_slots()
        wrong[self.spare] = False
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        place = ", ".join(f"{axis} {index}" for axis, index in zip(self.axes, at, strict=True))
        return f"{self.name} at {place}", torch.equal(self._before[at], self._after[at])


class Rig(abc.ABC):
    """What attention and state layers' rigs share.

    Attributes:
        finite: Whether the last step's output was finite, padding included.
    """

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.plan, self.device = setup, setup.plan, device
        self.dtype = torch_dtype(self.plan.config.dtype)
        # Not every accelerator has float64.
        self.workbench = device if device.type == "cuda" else torch.device("cpu")
        self.cache = Cache()
        self.mixers: dict[int, Mixer] = {}
        self.memory: dict[int, list[Memory]] = {}
        self.finite = torch.ones((), dtype=torch.bool, device=device)
        self._generator = torch.Generator(self.workbench).manual_seed(0)
        self._random = random.Random(0)

    @functools.cached_property
    def inputs(self) -> dict[str, TokenInput]:
        row = TokenInput(self.dtype, self._row_shape(), padding=math.nan)
        return {f"layer_{layer}": row for layer in self.memory}

    def forward(
        self, positions: torch.Tensor, variant: str | None = None, **inputs: torch.Tensor
    ) -> list[torch.Tensor]:
        outputs = [self._run_layer(layer, inputs[f"layer_{layer}"]) for layer in self.memory]
        finite = (output.isfinite().all() for output in outputs)
        self.finite.copy_(functools.reduce(torch.logical_and, finite))
        return outputs

    def stage(self, scenes: Sequence[Scene]) -> list[Staged]:
        """Give each scene memory of its own, and fill all other memory with NaN."""
        for memory in self.all_memory:
            memory.clear()
        free = [self._shuffled() for _ in self.plan.groups]
        staged = [self._stage(scene, free) for scene in scenes]
        for scene, step in zip(scenes, staged, strict=True):
            step.inputs = [each.to(self.device, self.dtype) for each in step.inputs]
            step.batch.no_full_graph = "the kit wants it eager" if scene.eager else None
            step.batch.variant = self._random.choice([None, *self.plan.config.variants])
        for memory in self.all_memory:
            memory.send()
        return staged

    @property
    def all_memory(self) -> list[Memory]:
        return [memory for layer in self.memory.values() for memory in layer]

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.workbench)

    def _shuffled(self) -> list[int]:
        return self._random.sample(range(self._capacity), self._capacity)

    @functools.cached_property
    def _capacity(self) -> int:
        """Pages or slots for the largest round, and some that stay unused."""
        rounds = self.setup.script.rounds
        needs = (sum(self._need(r.total) for s in each for r in s.requests) for each in rounds)
        return max(needs) + 3

    @abc.abstractmethod
    def _need(self, length: int) -> int:
        """The pages or slots that a request takes."""

    @abc.abstractmethod
    def _row_shape(self) -> tuple[int, ...]:
        """The shape of one token's input to a layer."""

    @abc.abstractmethod
    def _run_layer(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """Call attnreg as a model would."""

    @abc.abstractmethod
    def _stage(self, scene: Scene, free: list[list[int]]) -> Staged:
        """Take memory from each group's free list, and fill it."""
