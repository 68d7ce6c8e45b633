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
class Indexer:
    """What chooses the tokens that a sparse layer attends to, as in DeepSeek-V3.2.

    Attributes:
        num_heads: Its query heads. They share one key a token, and every rank has them all.
        head_dim: The width of that key, which is cached in the model's dtype.
        top_k: The most tokens that a query attends to.
        shared: Whether the layer takes an earlier layer's choice, and so caches no such key.
    """

    num_heads: int
    head_dim: int
    top_k: int
    shared: bool = False

    def __post_init__(self) -> None:
        use_plain_ints(self)
        for name in ("num_heads", "head_dim", "top_k"):
            check_count(f"the indexer's {name}", getattr(self, name), most=MAX_WIDTH)
        check_flag("shared", self.shared)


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
        latent: Set for multi-head latent attention. Its cache has one head of `rank + rope_dim`
            values, whose first `rank` are also the value in the absorbed form.
        v_head_dim: The width of a value head, as the model declares it. `None` stands for
            `head_dim`, less a latent's `rope_dim`.
        alibi: Whether scores fall with distance, at slopes that come with each call.
        spans: Whether a token in one of its batch's `spans` also sees the rest of that span.
        indexer: Set for sparse latent attention.
        kv_source: The earlier layer whose keys and values this one attends to. It is in that
            layer's group, so their specs must otherwise be equal.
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
    v_head_dim: int | None = None
    alibi: bool = False
    spans: bool = False
    indexer: Indexer | None = None
    kv_source: int | None = None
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
        for name in ("chunked", "sinks", "alibi", "spans"):
            check_flag(name, getattr(self, name))
        if self.v_head_dim is not None:
            check_count("v_head_dim", self.v_head_dim, most=MAX_WIDTH)
            if self.v_head_dim == self._plain_dim:  # equal layers must have equal specs
                object.__setattr__(self, "v_head_dim", None)
        if self.kv_source is not None:
            check_count("kv_source", self.kv_source, least=0, most=MAX_LAYERS - 1)
        if self.window is not None or self.chunked:
            check_count("window", self.window)
        if self.temperature_len is not None:
            check_count("temperature_len", self.temperature_len, least=2)
        if self.num_heads % self.num_kv_heads:
            raise ConfigError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        self._check_combinations()
        object.__setattr__(self, "needs", check_strings("needs", self.needs))

    def _check_combinations(self) -> None:
        if not isinstance(self.indexer, Indexer | None):
            raise ConfigError(f"indexer must be an attnreg.Indexer, not {self.indexer!r}")
        if self.latent and self.window:
            raise ConfigError("latent attention cannot have a window")
        if self.latent and self.alibi:
            raise ConfigError("latent attention cannot have ALiBi")
        if self.spans and (self.chunked or self.indexer):
            raise ConfigError("a chunked layer, or one with an indexer, cannot have spans")
        if self.indexer and not self.latent:
            raise ConfigError("only latent attention can have an indexer")
        if self.indexer and self.kv_source is not None:
            raise ConfigError("a layer with an indexer cannot have a kv_source")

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
        used = {
            "soft_cap": self.soft_cap,
            "sinks": self.sinks,
            "temperature": self.temperature_len,
            "value_width": self.v_head_dim and not self.latent,
            "alibi": self.alibi,
            "spans": self.spans,
            "indexer": self.indexer,
        }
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
        return self.latent.rank if self.latent else self.head_value_dim

    @property
    def head_value_dim(self) -> int:
        """`v_head_dim`, or its default. For a latent, it is the width of an expanded value."""
        return self.v_head_dim or self._plain_dim

    @property
    def index_dim(self) -> int:
        """The width of the key that the layer caches for its indexer; 0 if it has none."""
        return self.indexer.head_dim if self.indexer and not self.indexer.shared else 0

    @property
    def _plain_dim(self) -> int:
        return self.head_dim - (self.latent.rope_dim if self.latent else 0)

    def bytes_per_token(self, kv_dtype: str) -> int:
        """Cache bytes that one token's key and value take in one layer."""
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
        specs = _specs_of(layer)
        if not all(isinstance(spec, Spec) for spec in specs):
            raise ConfigError(f"layer {index} must be a spec, two specs or None, not {layer!r}")
        if len({type(spec) for spec in specs}) < len(specs):
            raise ConfigError(f"layer {index} may have one attention spec and one state spec")
        for spec in specs:
            own = replace(spec, kv_source=None) if isinstance(spec, AttentionSpec) else spec
            groups.setdefault(own, []).append(index)
    return groups


def kv_sources(layers: Sequence[Layer], members: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Those of an attention group's layers that have a `kv_source`, each paired with it."""
    pairs = tuple(
        (index, spec.kv_source)
        for index in members
        for spec in _specs_of(layers[index])
        if isinstance(spec, AttentionSpec) and spec.kv_source is not None
    )
    check_kv_sources(pairs, members)
    return pairs


def check_kv_sources(pairs: Sequence[tuple[int, int]], members: Sequence[int]) -> None:
    writers = set(members) - {reader for reader, _ in pairs}
    for reader, source in pairs:
        if reader not in members or source not in writers or source > reader:
            raise ConfigError(
                f"layer {reader}'s kv_source, {source}, must be an earlier layer that has no "
                "kv_source and otherwise the same spec"
            )


def _specs_of(layer: Layer) -> Sequence[Spec]:
    return layer if isinstance(layer, Sequence) else () if layer is None else (layer,)
