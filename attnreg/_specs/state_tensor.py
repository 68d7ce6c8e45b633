"""The tensors that a state layer keeps for each request."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from attnreg._errors import ConfigError
from attnreg._specs.dtypes import COMPUTE_DTYPES, ITEM_BYTES, dtype_name
from attnreg._specs.validate import check_count, check_counts, use_plain_ints

MAX_DIMENSIONS = 63  # torch allows 64, and the cache adds one for its slots
_DTYPES = (*COMPUTE_DTYPES, "int32")


@dataclass(frozen=True)
class StateTensor:
    """One tensor of a request's state.

    Attributes:
        shape: Its first dimension holds the heads or channels, which ranks divide between them.
        dtype: The model's unless given. Counters may be `int32`.
        groups: How many groups of channels are each read by several heads, as Mamba-2's B and C
            and the gated delta rule's queries and keys are. No group is split between ranks.
        group_size: The channels in each such group. They are counted in `shape[0]`.
    """

    shape: tuple[int, ...]
    dtype: str | None = None
    _: KW_ONLY
    groups: int = 0
    group_size: int = 0

    def __post_init__(self) -> None:
        use_plain_ints(self)
        shape = check_counts("a state tensor's shape", self.shape, most=MAX_DIMENSIONS)
        object.__setattr__(self, "shape", shape)
        check_count("groups", self.groups, least=1 if self.group_size else 0)
        check_count("group_size", self.group_size, least=1 if self.groups else 0)
        if self.groups * self.group_size > shape[0]:
            raise ConfigError(
                f"{self.groups} groups of {self.group_size} do not fit a state of shape {shape}"
            )
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_name("state dtype", self.dtype, _DTYPES))

    def nbytes(self, dtype: str) -> int:
        """Its size in a model of `dtype`."""
        item = 4 if self.dtype == "int32" else ITEM_BYTES[self.dtype or dtype]
        return math.prod(self.shape) * item

    def shard(self, tp: int) -> Self:
        """One of `tp` ranks' share. Groups are repeated where there are fewer than ranks."""
        ungrouped = self.shape[0] - self.groups * self.group_size
        if ungrouped % tp:
            raise ConfigError(f"tp={tp} does not divide a state of shape {self.shape}")
        if self.groups % tp and tp % self.groups:
            raise ConfigError(
                f"tp={tp} can neither divide nor repeat a state's {self.groups} groups of heads"
            )
        groups = math.ceil(self.groups / tp)
        channels = ungrouped // tp + groups * self.group_size
        return replace(self, shape=(channels, *self.shape[1:]), groups=groups)
