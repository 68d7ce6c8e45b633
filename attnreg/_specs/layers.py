"""What each layer of a model keeps between steps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self, TypeAlias

from attnreg._errors import ConfigError
from attnreg._specs.dtypes import ITEM_BYTES
from attnreg._specs.recurrences import Recurrence
from attnreg._specs.state_tensor import StateTensor
from attnreg._specs.validate import (
    check_count,
    check_flag,
    check_positive,
    check_strings,
    use_plain_ints,
)

KINDS = ("full", "sliding", "chunked", "mla", "state")
MAX_LAYERS = 10_000
MAX_WIDTH = 65_536


@dataclass(frozen=True)
class Latent:
    """The compressed cache of multi-head latent attention: `rank + rope_dim` values a token."""

    rank: int
    rope_dim: int

    def __post_init__(self) -> None:
        use_plain_ints(self)
        check_count("rank", self.rank, most=MAX_WIDTH)
        check_count("rope_dim", self.rope_dim, most=MAX_WIDTH)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """A causal attention layer with a paged KV cache.

    Attributes:
        num_heads: Query heads.
        num_kv_heads: Key and value heads, as the model declares them.
        head_dim: The width of a query head, as the model declares it.
        scale: What scores are multiplied by; `head_dim ** -0.5` unless given.
        window: How many tokens a query sees, itself included; `None` for all.
        chunked: Whether the window is fixed: a query sees its own block of `window` positions.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
        sinks: Whether each head has a learned logit that joins the softmax's denominator.
        temperature_len: Past this position L, scores are multiplied by
            `log2(position) / log2(L)`, after the soft cap.
        latent: Set for multi-head latent attention, which runs in its absorbed form: one cached
            head of `rank + rope_dim` values, whose first `rank` are also the value.
        needs: Further features, in words. Only a backend that lists them may serve the layer.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float | None = None
    window: int | None = None
    chunked: bool = False
    soft_cap: float | None = None
    sinks: bool = False
    temperature_len: int | None = None
    latent: Latent | None = None
    needs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        use_plain_ints(self)
        if not isinstance(self.latent, Latent | None):
            raise ConfigError(f"latent must be an attnreg.Latent, not {self.latent!r}")
        for name in ("num_heads", "num_kv_heads", "head_dim"):
            check_count(name, getattr(self, name), most=MAX_WIDTH)
        for name in ("scale", "soft_cap"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_positive(name, getattr(self, name)))
        check_flag("chunked", self.chunked)
        check_flag("sinks", self.sinks)
        if self.window is not None or self.chunked:
            check_count("window", self.window)
        if self.temperature_len is not None:
            check_count("temperature_len", self.temperature_len, least=2)
        if self.num_heads % self.num_kv_heads:
            raise ConfigError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.latent and self.window:
            raise ConfigError("latent attention cannot have a window")
        object.__setattr__(self, "needs", check_strings("needs", self.needs))

    @property
    def kind(self) -> str:
        """`full`, `sliding`, `chunked` or `mla`."""
        if self.latent:
            return "mla"
        if self.window:
            return "chunked" if self.chunked else "sliding"
        return "full"

    @property
    def features(self) -> tuple[str, ...]:
        """What a backend must list, beyond the kind, to serve this layer."""
        used = {"soft_cap": self.soft_cap, "sinks": self.sinks, "temperature": self.temperature_len}
        return (*(name for name, value in used.items() if value), *self.needs)

    @property
    def softmax_scale(self) -> float:
        """`scale`, or its default."""
        return self.scale or 1 / math.sqrt(self.head_dim)

    @property
    def cache_heads(self) -> int:
        """Heads in the cache, and in the key and value passed to attention."""
        return 1 if self.latent else self.num_kv_heads

    @property
    def key_dim(self) -> int:
        """The width of the query and key passed to attention."""
        return self.latent.rank + self.latent.rope_dim if self.latent else self.head_dim

    @property
    def value_dim(self) -> int:
        """The width of the value and of the output."""
        return self.latent.rank if self.latent else self.head_dim

    def bytes_per_token(self, kv_dtype: str) -> int:
        """Cache bytes that one token takes in one layer."""
        width = self.key_dim if self.latent else self.key_dim + self.value_dim
        return self.cache_heads * width * ITEM_BYTES[kv_dtype]

    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share. KV heads are repeated where there are fewer than ranks."""
        if self.num_heads % tp:
            raise ConfigError(f"tp={tp} does not divide {self.num_heads} query heads")
        if self.num_kv_heads % tp and tp % self.num_kv_heads:
            raise ConfigError(f"tp={tp} can neither divide nor repeat {self.num_kv_heads} KV heads")
        kv_heads = max(1, self.num_kv_heads // tp)
        return replace(self, num_heads=self.num_heads // tp, num_kv_heads=kv_heads)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer (Mamba, convolution, linear attention) with a fixed state a request.

    `StateSpec.of` makes one that names its recurrence. Any other is run by the model's own mixer.

    Attributes:
        tensors: The state. A new request's is all zeros.
        needs: Further features, as in `AttentionSpec`.
        recurrence: What the layer computes, if attnreg knows it by name.
        drafts: How many tokens it can take back. A plan sets this from `speculative_tokens`, and
            `tensors` then ends with the memory for them.
    """

    tensors: tuple[StateTensor, ...]
    needs: tuple[str, ...] = ()
    _: KW_ONLY
    recurrence: Recurrence | None = None
    drafts: int = 0

    def __post_init__(self) -> None:
        use_plain_ints(self)
        tensors = self.tensors if isinstance(self.tensors, Iterable) else (self.tensors,)
        object.__setattr__(self, "tensors", tuple(tensors))
        object.__setattr__(self, "needs", check_strings("needs", self.needs))
        if not all(isinstance(tensor, StateTensor) for tensor in self.tensors):
            raise ConfigError(f"tensors must be StateTensor objects, not {self.tensors!r}")
        check_count("drafts", self.drafts, least=0)
        if self.recurrence is None and self.drafts:
            raise ConfigError("only a state that names its recurrence can take back drafts")
        if self.recurrence is not None and self.tensors != _tensors(self.recurrence, self.drafts):
            raise ConfigError(f"tensors must be those of {self.recurrence}; use StateSpec.of")

    @classmethod
    def of(cls, recurrence: Recurrence, needs: tuple[str, ...] = (), *, drafts: int = 0) -> Self:
        """The spec of a layer that computes `recurrence`."""
        return cls(_tensors(recurrence, drafts), needs, recurrence=recurrence, drafts=drafts)

    def with_drafts(self, drafts: int) -> Self:
        """The same layer, able to take back so many tokens if it names its recurrence."""
        return self.of(self.recurrence, self.needs, drafts=drafts) if self.recurrence else self

    def unnamed(self) -> Self:
        """The same state, for a mixer to run."""
        return type(self)(self.with_drafts(0).tensors, self.needs)

    @property
    def kind(self) -> str:
        """Always `state`."""
        return "state"

    @property
    def features(self) -> tuple[str, ...]:
        """What a backend must list, beyond the kind, to serve this layer."""
        named = self.recurrence.features if self.recurrence else ()
        return (*named, *("drafts",) * bool(self.drafts), *self.needs)

    def bytes_per_slot(self, dtype: str) -> int:
        """Bytes that one request takes in one layer of a model of `dtype`."""
        return sum(each.nbytes(dtype) for each in self.tensors)

    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share of each tensor."""
        if self.recurrence:
            return self.of(self.recurrence.shard(tp), self.needs, drafts=self.drafts)
        return replace(self, tensors=tuple(tensor.shard(tp) for tensor in self.tensors))


def _tensors(recurrence: object, drafts: int) -> tuple[StateTensor, ...]:
    if not isinstance(recurrence, Recurrence):
        raise ConfigError(f"recurrence must be one such as attnreg.Mamba2, not {recurrence!r}")
    return recurrence.tensors(drafts)


Spec: TypeAlias = AttentionSpec | StateSpec
Layer: TypeAlias = Spec | Sequence[Spec] | None
"""One layer: a spec, an attention spec with a state spec, or `None` where it keeps nothing."""


def group_layers(layers: Sequence[Layer]) -> dict[Spec, list[int]]:
    """The model's KV groups: each distinct spec with its layers, in order of first use."""
    if not isinstance(layers, Sequence):
        raise ConfigError(f"layers must be a list with one entry for each layer, not {layers!r}")
    check_count("the number of layers", len(layers), most=MAX_LAYERS)
    groups: dict[Spec, list[int]] = {}
    for index, layer in enumerate(layers):
        specs = layer if isinstance(layer, Sequence) else () if layer is None else (layer,)
        if not all(isinstance(spec, Spec) for spec in specs):
            raise ConfigError(f"layer {index} must be a spec, two specs or None, not {layer!r}")
        if len({type(spec) for spec in specs}) < len(specs):
            raise ConfigError(f"layer {index} may have one attention spec and one state spec")
        for spec in specs:
            groups.setdefault(spec, []).append(index)
    return groups
