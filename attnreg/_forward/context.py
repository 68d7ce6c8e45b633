"""The forward context: the step in progress, which the model's calls to attnreg reach."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

from attnreg._contract.backend import AttentionCall, Mixer, StateCall
from attnreg._contract.cache import Cache, reading_layers, torch_dtype
from attnreg._contract.extras import AttentionExtras, IndexerCall
from attnreg._errors import StepError
from attnreg._forward.group_backend import GroupBackend
from attnreg._forward.recurrence_calls import bind_calls
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import StateSpec

Layers: TypeAlias = Mapping[tuple[str, int], tuple[GroupBackend, Any]]
"""By the name of a call, such as `"attention"`, and the layer: a backend and its memory."""


def bind_layers(
    plan: Plan, backends: Sequence[GroupBackend], cache: Cache, mixers: Mapping[int, Mixer]
) -> Layers:
    layers: dict[tuple[str, int], tuple[GroupBackend, Any]] = {}
    for group, backend in zip(plan.groups, backends, strict=True):
        sources = reading_layers(cache, group)
        for layer in group.layers:
            if isinstance(group.spec, StateSpec) and group.spec.recurrence:
                dtype = torch_dtype(plan.config.dtype)
                calls = bind_calls(group.spec.recurrence, cache.state[layer], dtype)
                layers |= {(name, layer): (backend, call) for name, call in calls.items()}
            elif isinstance(group.spec, StateSpec):
                layers["state", layer] = backend, (tuple(cache.state[layer]), mixers[layer])
            else:
                source = sources.get(layer)
                kv = backend.view(cache.kv[layer if source is None else source])
                layers["attention", layer] = backend, (kv, source)
                if group.spec.index_dim:
                    layers["indexer", layer] = backend, kv
    return layers


class ForwardContext:
    """Runs each of the model's layers, once, on the step that is loaded.

    Attributes:
        tokens: Rows that the model sees, padding included.
        last_tokens: The row of each request's last token.
        fills_every_row: Whether backends see padding rows. If not, outputs must start out finite.
        per_request: The tensors that the model has marked as having a row for each request.
    """

    def __init__(
        self, layers: Layers, tokens: int, last_tokens: torch.Tensor, fills_every_row: bool
    ) -> None:
        self._layers, self._pending, self.last_tokens = layers, dict(layers), last_tokens
        self.tokens, self.fills_every_row = tokens, fills_every_row
        self.per_request: list[weakref.ref[torch.Tensor]] = []

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        out: torch.Tensor,
        sinks: torch.Tensor | None,
        **more: Any,
    ) -> None:
        backend, (cache, source) = self._claim("attention", layer)
        if ("attention", source) in self._pending:
            raise StepError(f"layer {layer} ran before layer {source}, whose cache it reads")
        call = AttentionCall(query, key, value, out, cache, sinks)
        extras = AttentionExtras(writes=source is None, **more)
        backend.attend(f"layer {layer}", call, extras, self.tokens)

    def select(self, layer: int, query: Any, key: Any, weights: Any, out: torch.Tensor) -> None:
        backend, cache = self._claim("indexer", layer)
        call = IndexerCall(query=query, key=key, weights=weights, out=out, cache=cache)
        backend.select(f"layer {layer}", call, self.tokens)

    def mix(self, layer: int, hidden: torch.Tensor, out: torch.Tensor) -> None:
        backend, (state, mixer) = self._claim("state", layer)
        backend.mix(f"layer {layer}", StateCall(hidden, out, state, mixer), self.tokens)

    def recur(self, layer: int, name: str, arguments: dict[str, Any], out: torch.Tensor) -> None:
        backend, bound = self._claim(name, layer)
        backend.run(bound(layer, arguments, out, self.tokens, backend.step.shape.tokens))

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[:1] != (self.tokens,):
            raise StepError(
                f"last_tokens needs a row for each of the {self.tokens} tokens, "
                f"not a tensor of shape {tuple(x.shape)}"
            )
        return x.index_select(0, self.last_tokens)

    def check_complete(self) -> None:
        """A layer that bypasses attnreg would attend across requests, and keep nothing."""
        if self._pending:
            family, layer = next(iter(self._pending))
            raise StepError(
                f"the forward pass did not run {len(self._pending)} of the plan's layers "
                f"through attnreg, the first being {family} layer {layer}"
            )

    def _claim(self, family: str, layer: int) -> tuple[GroupBackend, Any]:
        if found := self._pending.pop((family, layer), None):
            return found
        if (family, layer) in self._layers:
            raise StepError(f"{family} layer {layer} ran twice in one step")
        raise StepError(f"the plan has no {family} layer {layer!r}")


class NoCache:
    """Stands in for a forward context when there is no cache. Layers leave their output zeros."""

    fills_every_row = False

    def __init__(self, requests: int | None) -> None:
        self._requests = requests
        self.per_request: list[weakref.ref[torch.Tensor]] = []

    def attend(self, *args: object, **more: object) -> None:
        pass

    def select(self, *args: object) -> None:
        pass

    def mix(self, *args: object) -> None:
        pass

    def recur(self, *args: object) -> None:
        pass

    def last_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[: self._requests].clone()


_current: ContextVar[ForwardContext | NoCache] = ContextVar("attnreg_forward_context")


def current_context() -> ForwardContext | NoCache:
    try:
        return _current.get()
    except LookupError:
        raise StepError(
            "no step is in progress: call the model through a Runner, "
            "or inside Runtime.forward() or attnreg.without_cache()"
        ) from None


@contextlib.contextmanager
def set_forward_context(context: ForwardContext | NoCache) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
