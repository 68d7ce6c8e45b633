"""The recurrences that attnreg knows by name, so that a backend can bring kernels for them."""

import abc
import math
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Self, TypeAlias

from attnreg._errors import ConfigError
from attnreg._specs.dtypes import COMPUTE_DTYPES, dtype_name
from attnreg._specs.state_tensor import StateTensor
from attnreg._specs.validate import check_count, check_flag, use_plain_ints

Shapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Recurrence(abc.ABC):
    """A causal convolution and, in most, a scan after it. `StateSpec.of` makes it a layer.

    Attributes:
        name: The feature that a backend lists, and the function that the model calls.
        conv_width: The tokens that the convolution sees, the newest included.
    """

    name: str = field(init=False, repr=False)
    conv_width: int = 4

    def __post_init__(self) -> None:
        use_plain_ints(self)
        for each in fields(self):
            if each.type is int:
                check_count(each.name, getattr(self, each.name), most=2**20)

    @property
    def features(self) -> tuple[str, ...]:
        """What a backend must list to run it."""
        return (self.name,)

    @property
    @abc.abstractmethod
    def window(self) -> StateTensor:
        """The convolution's last inputs: `[channels, conv_width]`, oldest first."""

    def tensors(self, drafts: int = 0) -> tuple[StateTensor, ...]:
        """A request's state, and then what it takes to give back `drafts` tokens."""
        return (self.window, *_held(drafts, self.window.shape[0], None))

    @abc.abstractmethod
    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share."""


@dataclass(frozen=True, kw_only=True)
class CausalConv(Recurrence):
    """A depthwise causal convolution and nothing else, as in LFM2."""

    name: str = field(default="causal_conv", init=False, repr=False)
    channels: int

    @property
    def window(self) -> StateTensor:
        return StateTensor((self.channels, self.conv_width))

    def shard(self, tp: int) -> Self:
        return replace(self, channels=self.window.shard(tp).shape[0])


@dataclass(frozen=True, kw_only=True)
class Scan(Recurrence):
    """A recurrence that has a scan.

    Attributes:
        state_dtype: What the scan's state is stored in. It is computed in float32.
        held: The inputs that move the state, in the order in which a draft's are kept.
    """

    state_dtype: str = "float32"
    held: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype = dtype_name("state_dtype", self.state_dtype, COMPUTE_DTYPES)
        object.__setattr__(self, "state_dtype", dtype)

    @property
    @abc.abstractmethod
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one request's state in the scan."""

    @property
    @abc.abstractmethod
    def inputs(self) -> Shapes:
        """One token's share of each of the scan's inputs."""

    @property
    def parameters(self) -> Shapes:
        """The shapes of the scan's weights."""
        return {}

    def tensors(self, drafts: int = 0) -> tuple[StateTensor, ...]:
        window, *held_by_conv = super().tensors(drafts)
        width = sum(math.prod(self.inputs[name]) for name in self.held)
        state = StateTensor(self.state_shape, self.state_dtype)
        return (window, state, *held_by_conv, *_held(drafts, width, "float32"))


@dataclass(frozen=True, kw_only=True)
class Mamba1(Scan):
    """Mamba's selective scan, as in Jamba: each element of the state has its own decay."""

    name: str = field(default="mamba1", init=False, repr=False)
    channels: int
    state_size: int
    held: ClassVar[tuple[str, ...]] = ("x", "dt", "B")

    @property
    def window(self) -> StateTensor:
        return StateTensor((self.channels, self.conv_width))

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.channels, self.state_size

    @property
    def inputs(self) -> Shapes:
        channels, size = (self.channels,), (self.state_size,)
        return {"x": channels, "dt": channels, "B": size, "C": size}

    @property
    def parameters(self) -> Shapes:
        return {"A": self.state_shape, "D": (self.channels,), "dt_bias": (self.channels,)}

    def shard(self, tp: int) -> Self:
        return replace(self, channels=self.window.shard(tp).shape[0])


@dataclass(frozen=True, kw_only=True)
class Mamba2(Scan):
    """Mamba-2, as in Nemotron-H. Its convolution runs over x, B and C together.

    Attributes:
        groups: How many B and C there are. Each serves a run of heads.
    """

    name: str = field(default="mamba2", init=False, repr=False)
    num_heads: int
    head_dim: int
    state_size: int
    groups: int = 1
    held: ClassVar[tuple[str, ...]] = ("x", "dt", "B")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_multiple(self.num_heads, "groups", self.groups)

    @property
    def window(self) -> StateTensor:
        values = self.num_heads * self.head_dim
        return _grouped_window(values, self.groups, self.state_size, self.conv_width)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.head_dim, self.state_size

    @property
    def inputs(self) -> Shapes:
        grouped = (self.groups, self.state_size)
        return {"x": self.state_shape[:2], "dt": (self.num_heads,), "B": grouped, "C": grouped}

    @property
    def parameters(self) -> Shapes:
        return dict.fromkeys(("A", "D", "dt_bias"), (self.num_heads,))

    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share. Groups are repeated where there are fewer than ranks."""
        groups = self.window.shard(tp).groups
        return replace(self, num_heads=_share_of_heads(self, tp), groups=groups)


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Scan):
    """The gated delta rule, as in Qwen3-Next. Its convolution runs over queries, keys and values.

    Attributes:
        num_heads: Value heads.
        num_key_heads: Query and key heads. Each serves a run of value heads.
        channel_decay: Whether each channel of a key has its own decay, as in Kimi Linear.
    """

    name: str = field(default="gated_delta", init=False, repr=False)
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    channel_decay: bool = False
    held: ClassVar[tuple[str, ...]] = ("key", "value", "decay", "beta")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("channel_decay", self.channel_decay)
        _check_multiple(self.num_heads, "num_key_heads", self.num_key_heads)

    @property
    def features(self) -> tuple[str, ...]:
        return (self.name, "channel_decay") if self.channel_decay else (self.name,)

    @property
    def window(self) -> StateTensor:
        values = self.num_heads * self.value_dim
        return _grouped_window(values, self.num_key_heads, self.key_dim, self.conv_width)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.key_dim, self.value_dim

    @property
    def inputs(self) -> Shapes:
        heads, keys = self.num_heads, (self.num_key_heads, self.key_dim)
        return {
            "query": keys,
            "key": keys,
            "value": (heads, self.value_dim),
            "decay": (heads, self.key_dim) if self.channel_decay else (heads,),
            "beta": (heads,),
        }

    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share. Key heads are repeated where there are fewer than ranks."""
        key_heads = self.window.shard(tp).groups
        return replace(self, num_heads=_share_of_heads(self, tp), num_key_heads=key_heads)


RECURRENCES: dict[str, type[Recurrence]] = {
    kind.name: kind for kind in (CausalConv, Mamba1, Mamba2, GatedDelta)
}


def _held(drafts: int, width: int, dtype: str | None) -> tuple[StateTensor, ...]:
    """`RecurrenceCall.drafts` and `lengths`."""
    return (StateTensor((drafts, width), dtype), StateTensor((2,), "int32")) if drafts else ()


def _grouped_window(values: int, groups: int, key_dim: int, width: int) -> StateTensor:
    """Over the heads' values, and a query and a key (C and B) for each group."""
    shape = (values + groups * 2 * key_dim, width)
    return StateTensor(shape, groups=groups, group_size=2 * key_dim)


def _share_of_heads(scan: Scan, tp: int) -> int:
    return StateTensor(scan.state_shape).shard(tp).shape[0]


def _check_multiple(heads: int, name: str, count: int) -> None:
    if heads % count:
        raise ConfigError(f"num_heads ({heads}) must be a multiple of {name} ({count})")
