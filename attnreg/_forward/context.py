"""The forward pass in progress, which the model's calls to attnreg reach."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

import torch

from attnreg._contract.backend import AttentionCall, Mixer, StateCall
from attnreg._contract.cache import Cache, torch_dtype
from attnreg._errors import StepError
from attnreg._forward.group_backend import LoadedLane
from attnreg._resolver.plan import Group, Plan
from attnreg._specs.layers import AttentionSpec, StateSpec


class Layers:
    """A model's layers as the plan has them, with what each keeps."""

    def __init__(
        self, plan: Plan, cache: Cache, mixers: Mapping[int, Mixer], device: torch.device
    ) -> None:
        self.cache, self.mixers, self.device = cache, mixers, device
        self.dtype = torch_dtype(plan.config.dtype)
        self.groups: dict[tuple[str, int], Group] = {
            ("state" if isinstance(group.spec, StateSpec) else "attention", layer): group
            for group in plan.groups
            for layer in group.layers
        }


class ForwardPass:
    """Runs layers for the step that is loaded.

    Attributes:
        tokens: Rows that the model sees, padding included.
    """

    def __init__(self, layers: Layers, lanes: Sequence[LoadedLane], tokens: int) -> None:
        self._layers, self._lanes = layers, lanes
        self._pending = dict(layers.groups)
        self.tokens = tokens

    @property
    def fills_every_row(self) -> bool:
        """Whether backends see padding rows. If not, their output must start out finite."""
        return self._lanes[0].step.shape.tokens == self.tokens

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        out: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> None:
        group = self._claim("attention", layer)
        spec, loaded = group.spec, self._lanes[group.index]
        assert isinstance(spec, AttentionSpec)
        self._check(layer, "query", query, (spec.num_heads, spec.key_dim))
        self._check(layer, "key", key, (spec.cache_heads, spec.key_dim))
        self._check(layer, "value", value, (spec.cache_heads, spec.value_dim))
        given = None if sinks is None else (*sinks.shape, sinks.device)
        if given != ((spec.num_heads, query.device) if spec.sinks else None):
            wanted = f"{spec.num_heads} sinks on {query.device}" if spec.sinks else "no sinks"
            raise StepError(f"layer {layer}: its spec has {wanted}, and the call has {given}")
        query, key, value, out = self._rows(loaded, query, key, value, out)
        loaded.forward(AttentionCall(query, key, value, out, loaded.lane.kv[layer], sinks))

    def mix(self, layer: int, hidden: torch.Tensor, out: torch.Tensor) -> None:
        loaded, layers = self._lanes[self._claim("state", layer).index], self._layers
        self._check(layer, "input", hidden, hidden.shape[1:])
        hidden, out = self._rows(loaded, hidden, out)
        loaded.forward(StateCall(hidden, out, layers.cache.state[layer], layers.mixers[layer]))

    def check_complete(self) -> None:
        """A layer that bypasses attnreg would attend across requests, and keep nothing."""
        if self._pending:
            family, layer = next(iter(self._pending))
            raise StepError(
                f"the forward pass did not run {len(self._pending)} of the plan's layers "
                f"through attnreg, the first being {family} layer {layer}"
            )

    def _claim(self, family: str, layer: int) -> Group:
        if group := self._pending.pop((family, layer), None):
            return group
        if (family, layer) in self._layers.groups:
            raise StepError(f"{family} layer {layer} ran twice in one step")
        raise StepError(f"the plan has no {family} layer {layer!r}")

    def _check(self, layer: int, name: str, tensor: torch.Tensor, row: tuple[int, ...]) -> None:
        shape, dtype, device = (self.tokens, *row), self._layers.dtype, self._layers.device
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            raise StepError(
                f"layer {layer}: {name} must be {dtype} of shape {shape} on {device}, "
                f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )

    def _rows(self, loaded: LoadedLane, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        rows = loaded.step.shape.tokens
        return tensors if rows == self.tokens else [tensor[:rows] for tensor in tensors]


class NoCache:
    """Stands in for a forward pass when there is no cache. Layers leave their output as zeros."""

    fills_every_row = False

    def attend(self, *args: object) -> None:
        pass

    def mix(self, *args: object) -> None:
        pass


_current: ContextVar[ForwardPass | NoCache] = ContextVar("attnreg_forward_pass")


def current_pass() -> ForwardPass | NoCache:
    try:
        return _current.get()
    except LookupError:
        raise StepError(
            "no step is in progress: call the model through a Runner, "
            "or inside Runtime.forward() or attnreg.without_cache()"
        ) from None


@contextlib.contextmanager
def running(forward_pass: ForwardPass | NoCache) -> Iterator[None]:
    token = _current.set(forward_pass)
    try:
        yield
    finally:
        _current.reset(token)
