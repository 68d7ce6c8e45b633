"""One step over copies of one layer, with random data, whose output is checked and then timed."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from attnreg._errors import VerificationError
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Plan
from attnreg._runner import Batch, Cache, Runner
from attnreg._runner.verify import row_errors
from attnreg.bench._cases import Requests, is_decode
from attnreg.bench._timing import device_us

# Of one token's output, relative to its norm. Kernels may round queries to an fp8 cache's type.
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
FP8_TOLERANCE = 0.15


class Workload(abc.ABC):
    """It serves any plan with the layers, the config and the page size of the one it was made for.

    Attributes:
        copies: Its layers, each with memory of its own, so that none finds its data in the L2.
    """

    cache: Cache
    batch: Batch

    def __init__(self, plan: Plan, requests: Requests) -> None:
        config = plan.config
        self.requests, self.copies = requests, plan.num_layers
        self.query_lens, self.seq_lens = np.array(requests, np.int32).T.copy()
        self.tokens = int(self.query_lens.sum())
        self.device = torch.device(config.device.torch_device)
        self._dtype, self._rows = getattr(torch, config.dtype), config.step_tokens
        self._tolerance = FP8_TOLERANCE if config.fp8_kv else TOLERANCE[config.dtype]
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._expected: tuple[list[int], torch.Tensor] | None = None

    def time(self, plan: Plan, registry: Registry | None = None) -> float:
        """Microseconds a layer, with the KV write and a share of the step's metadata.

        Raises:
            VerificationError: The output is wrong.
        """
        with self.running(plan, registry) as runner:
            step = runner.prepare(self.batch)
            self.check(runner.run(step))
            return device_us(lambda: runner.run(step), self.device) / self.copies

    @contextlib.contextmanager
    def running(self, plan: Plan, registry: Registry | None = None) -> Iterator[Runner]:
        """A runner with the one of the plan's graphs that this step replays."""
        decode, ragged, mixed = (
            tuple(size for size in sizes if size >= self.tokens)[:1]
            for sizes in (plan.decode_sizes, plan.ragged_sizes, plan.mixed_sizes)
        )
        decode = decode if is_decode(self.requests, plan.config) else ()
        is_ragged = all(new <= min(plan.config.query_len, end - 1) for new, end in self.requests)
        ragged = ragged if is_ragged and not decode else ()
        mixed = () if decode or ragged else mixed
        plan = replace(plan, decode_sizes=decode, ragged_sizes=ragged, mixed_sizes=mixed)
        with Runner(plan, self._forward, self.cache, registry=registry, progress=False) as runner:
            yield runner

    def check(self, out: torch.Tensor) -> None:
        """Compare some rows of the last layer's output with what float64 gives."""
        self._expected = self._expected or self._expect()
        rows, expected = self._expected
        error = float(row_errors(out[rows], expected).max())
        if not out.isfinite().all():
            raise VerificationError("its output is wrong: it is not finite")
        if not error <= self._tolerance:
            raise VerificationError(
                f"its output is wrong: off by {error:.3g} (tolerance {self._tolerance:g})"
            )

    def _forward(self, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        for layer in range(self.copies - 1):
            self._run_layer(layer, len(positions))
        return self._run_layer(self.copies - 1, len(positions))

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self.device, generator=self._generator)

    @abc.abstractmethod
    def _run_layer(self, layer: int, tokens: int) -> torch.Tensor: ...

    @abc.abstractmethod
    def _expect(self) -> tuple[list[int], torch.Tensor]:
        """Some rows of the output, and what they must hold."""
