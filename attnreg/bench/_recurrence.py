"""The workload of a state layer that names its recurrence."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnreg._resolver.plan import Plan
from attnreg._runner import Batch, Cache, causal_conv, gated_delta, mamba1, mamba2
from attnreg._specs.layers import StateSpec
from attnreg._specs.recurrences import GatedDelta, Mamba2, Scan
from attnreg.bench._cases import Requests
from attnreg.bench._workload import Workload
from attnreg.kit import _recurrence_oracle as oracle

# The oracle goes token by token, so the check takes one request, up to a few chunks of it.
_CHECKED_TOKENS = 200


class RecurrenceWorkload(Workload):
    """The convolution and the scan each have random inputs. Every state starts from zero."""

    def __init__(self, plan: Plan, requests: Requests) -> None:
        super().__init__(plan, requests)
        spec = plan.groups[0].spec
        assert isinstance(spec, StateSpec)
        assert spec.recurrence
        slots, computed = np.arange(len(requests)), self.seq_lens - self.query_lens
        self.batch = Batch(self.query_lens, computed, state_slots=slots)
        self.cache = Cache.allocate(plan, 1, num_slots=len(requests))
        self._shape = channels, width = spec.recurrence.window.shape
        self._x, self._weight = self._random(self._rows, channels), self._random(channels, width)
        self._scan = spec.recurrence if isinstance(spec.recurrence, Scan) else None
        self._inputs: dict[str, torch.Tensor] = {}
        if self._scan:
            self._bind(self._scan)

    def _bind(self, scan: Scan) -> None:
        inputs = {name: self._random(self._rows, *shape) for name, shape in scan.inputs.items()}
        self._run_scan: Callable[..., torch.Tensor]
        self._step_scan: Callable[..., tuple[torch.Tensor, torch.Tensor]]
        if isinstance(scan, GatedDelta):
            inputs |= {"decay": -(inputs["decay"] - 3).exp(), "beta": inputs["beta"].sigmoid()}
            options: dict[str, Any] = {"scale": 1.0, "normalize": True}
            self._run_scan = functools.partial(gated_delta, **options)
            self._step_scan = functools.partial(oracle.delta_step, **options)
        else:
            weights = {name: self._random(*size).float() for name, size in scan.parameters.items()}
            weights |= {"A": -weights["A"].exp(), "dt_bias": weights["dt_bias"] - 3}
            exact = {name: each.double() for name, each in weights.items()}
            run: Any = mamba2 if isinstance(scan, Mamba2) else mamba1
            self._run_scan = functools.partial(run, **weights)
            self._step_scan = functools.partial(
                oracle.mamba_step, weights=exact, limit=(0, math.inf)
            )
        self._inputs = inputs

    def time(self, *args: Any) -> float:
        for tensors in self.cache.state.values():
            for tensor in tensors:
                tensor.zero_()  # an earlier backend's steps have moved it
        return super().time(*args)

    def _run_layer(self, layer: int, tokens: int) -> torch.Tensor:
        outputs = [causal_conv(self._x[:tokens], self._weight, layer=layer, silu=True)]
        if self._scan:
            inputs = {name: each[:tokens] for name, each in self._inputs.items()}
            outputs.append(self._run_scan(**inputs, layer=layer).flatten(1))
        return torch.cat(outputs, 1) if layer == self.copies - 1 else outputs[0]

    def _expect(self) -> tuple[list[int], torch.Tensor]:
        new = self.requests[-1][0]
        rows = list(range(self.tokens - new, self.tokens))[:_CHECKED_TOKENS]
        zeros = functools.partial(torch.zeros, dtype=torch.float64, device=self.device)
        window, state = zeros(self._shape), zeros(self._scan.state_shape if self._scan else ())
        weights, outputs = {"weight": self._weight.double()}, []
        for row in rows:
            out, window = oracle.conv_step(window, {"x": self._x[row].double()}, weights, True)
            if self._scan:
                token = {name: each[row].double() for name, each in self._inputs.items()}
                scanned, state = self._step_scan(state, token)
                out = torch.cat([out, scanned.flatten()])
            outputs.append(out)
        return rows, torch.stack(outputs)
