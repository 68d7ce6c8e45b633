"""What a plugin says of its backend."""

import enum
import re
from collections.abc import Collection
from dataclasses import dataclass

from attnreg._errors import ConfigError
from attnreg._specs.device import Device
from attnreg._specs.layers import KINDS
from attnreg._specs.modes import GraphSupport
from attnreg._specs.validate import check_count, check_strings, choose, normalize, use_plain_ints

CONTRACTS = (1, 2)
"""The versions of the plugin contract that this release speaks."""


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """A backend's name, and the outer bounds of what it does.

    The registry refuses on the backend's behalf whatever is not listed here, so a feature that
    a plugin has never heard of cannot be dropped.

    Attributes:
        name: What users call it.
        summary: One line for listings.
        contract: The version of the plugin contract that it was written for. Write the number.
        kinds: The layer kinds that it serves.
        features: Those that it honours of `soft_cap`, `sinks`, `temperature`, `fp8_kv`,
            `tensor_scales` (fp8 scales given as tensors), `tree_drafts` (`Step.tree_mask`), `spans`
            (`Step.lookahead`), `value_width`, those in `AttentionExtras`, and a spec's `needs`. For
            state layers, the recurrences `causal_conv`, `mamba1`, `mamba2` and `gated_delta`, with
            `channel_decay` and `drafts` (rejected drafts are taken back).
        runs_mixers: For state layers, whether it runs a model's own mixer. It is then also offered
            the layers whose recurrence it does not list, with the name taken off their spec.
        platforms: The names of the platforms that it runs on. `cuda` is NVIDIA's alone.
        portable: Whether it is plain torch, and so runs on every other platform too.
        libraries: Distributions whose versions a check report should name.
        interpreted_on: Platforms on which an interpreter runs its kernels. Check reports say so.
    """

    name: str
    summary: str
    contract: int
    kinds: Collection[str] = ("full",)
    features: Collection[str] = ()
    platforms: Collection[str] = ("cpu", "cuda", "npu")
    portable: bool = False
    libraries: Collection[str] = ()
    interpreted_on: Collection[str] = ()
    runs_mixers: bool = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][\w.-]*", self.name, re.ASCII):
            raise ConfigError(f"a backend's name is letters, digits, '_' and '-': {self.name!r}")
        object.__setattr__(self, "name", normalize(self.name))
        for name in ("kinds", "features", "platforms", "libraries", "interpreted_on"):
            values = getattr(self, name)
            values = sorted(values) if isinstance(values, set | frozenset) else values
            object.__setattr__(self, name, check_strings(name, values))
        object.__setattr__(self, "kinds", tuple(choose("kind", each, KINDS) for each in self.kinds))

    def runs_on(self, device: Device) -> bool:
        """Whether the device's platform is within its bounds."""
        return self.portable or device.platform in self.platforms


class Padding(enum.StrEnum):
    """The KV length that a backend needs a padding request to have."""

    EMPTY = "EMPTY"
    """Zero, with no pages."""
    QUERY = "QUERY"
    """Its query length, on the scratch page."""


class Need(enum.StrEnum):
    """What a backend asks of its steps, beyond the lengths, page table and slot mapping.

    Each costs time or memory, so it is provided only to a backend whose report lists it.
    """

    HOST_LENGTHS = "HOST_LENGTHS"
    """`step.host`: the lengths as arrays on the host."""
    PAGE_LIST = "PAGE_LIST"
    """`step.device.pages` and `page_starts`: all requests' pages as one flat list."""
    UNSHARED_DECODES = "UNSHARED_DECODES"
    """That in a uniform decode no request reads a page that another writes. A ragged one may have
    such pages: see `Step.shares_pages`."""
    PREFILL_LENGTHS = "PREFILL_LENGTHS"
    """`step.host`, but not in decodes, which then never wait for it, nor for a `PaddedBatch`."""


class CacheLayout(enum.StrEnum):
    """The strides that a backend accepts in a `[pages, page, heads, dim]` cache."""

    STRIDED = "STRIDED"
    """Any, with a contiguous last dimension."""
    MATCHED = "MATCHED"
    """The same, with equal strides in keys and values."""
    CONTIGUOUS = "CONTIGUOUS"
    """Keys and values are each contiguous."""


@dataclass(frozen=True)
class Support:
    """A backend's offer to serve one KV group under one config.

    Attributes:
        level: Which batches it can serve inside a graph.
        reason: Why the level is what it is. Shown with any downgrade that it causes.
        priority: Among backends that give the same mode, the highest is chosen.
        last_resort: Chosen only when nothing else serves, and then with a warning.
        page_sizes: The kernel's page sizes, best first; empty for any. An engine's larger page
            is split into kernel pages.
        layout: The cache strides that it accepts.
        padding: What padding requests must look like.
        workspace_bytes: Scratch memory, zeroed once and shared by this backend's groups.
        prefill_with: For a backend that only decodes, the one that takes the other steps.
        needs: What else its steps must have. A backend of contract 1 is given all of it.
        metadata_bytes: Device memory that it allocates for one group's metadata, at most.
    """

    level: GraphSupport = GraphSupport.NEVER
    reason: str = "it declares no graph support"
    priority: int = 0
    last_resort: bool = False
    page_sizes: tuple[int, ...] = ()
    layout: CacheLayout = CacheLayout.STRIDED
    padding: Padding = Padding.QUERY
    workspace_bytes: int = 0
    prefill_with: str | None = None
    needs: Collection[Need] = ()
    metadata_bytes: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", GraphSupport.parse(self.level))
        sizes = tuple(check_count("each of page_sizes", size) for size in self.page_sizes)
        object.__setattr__(self, "page_sizes", sizes)
        object.__setattr__(self, "layout", CacheLayout(self.layout))
        object.__setattr__(self, "padding", Padding(self.padding))
        needs = set(map(Need, self.needs))
        object.__setattr__(self, "needs", tuple(need for need in Need if need in needs))
        check_count("metadata_bytes", self.metadata_bytes, least=0, most=2**50)
        use_plain_ints(self)
        check_count("priority", self.priority, least=-(2**31))
        check_count("workspace_bytes", self.workspace_bytes, least=0, most=2**40)

    def kernel_page(self, page_size: int) -> int | None:
        """The largest of the kernel's page sizes that divides `page_size`, if any does."""
        sizes = self.page_sizes or (page_size,)
        return max((size for size in sizes if page_size % size == 0), default=None)


@dataclass(frozen=True, init=False)
class Refusal:
    """Every reason why a backend cannot serve a group."""

    reasons: tuple[str, ...]

    def __init__(self, *reasons: str) -> None:
        if not reasons:
            raise ConfigError("a refusal needs a reason")
        object.__setattr__(self, "reasons", check_strings("reasons", reasons))
