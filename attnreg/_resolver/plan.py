"""The plan: what was chosen, and why."""

from dataclasses import dataclass
from typing import Any

from attnreg._errors import PlanError
from attnreg._specs.config import Config
from attnreg._specs.layers import AttentionSpec, Spec, StateSpec
from attnreg._specs.modes import GraphMode, GraphSupport
from attnreg._specs.report import Support

PROBE_REQUESTS = 2
"""Requests that `Runner.verify` runs on scratch memory."""


@dataclass(frozen=True)
class Offer:
    """A backend's name with its report."""

    backend: str
    support: Support


@dataclass(frozen=True)
class Rejection:
    """A backend that does not serve a group, with every reason."""

    backend: str
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """Who serves a group: one backend for decode steps and one, often the same, for the rest."""

    decode: Offer
    prefill: Offer

    @property
    def offers(self) -> tuple[Offer, ...]:
        """The one or two distinct offers."""
        return (self.decode,) if self.decode == self.prefill else (self.decode, self.prefill)

    @property
    def level(self) -> GraphSupport:
        """The pair's graph support. The prefill backend matters only to `ALWAYS`."""
        cap = max(self.prefill.support.level, GraphSupport.UNIFORM_BATCH)
        return min(self.decode.support.level, cap)

    @property
    def limit(self) -> Offer:
        """The offer that sets `level`."""
        return self.decode if self.decode.support.level == self.level else self.prefill


@dataclass(frozen=True)
class Group:
    """Layers with equal specs, and the backend that serves them.

    Attributes:
        index: The group's place in the plan.
        spec: One rank's share of the layers' spec.
        layers: Indices in the model.
        choice: `None` only in the groups of a `NoBackendError`.
        rejected: The other backends, each with why it was not chosen.
    """

    index: int
    spec: Spec
    layers: tuple[int, ...]
    choice: Choice | None
    rejected: tuple[Rejection, ...]

    @property
    def served_by(self) -> Choice:
        """`choice`, which every group of a plan has."""
        if self.choice is None:
            raise PlanError(f"{self} has no backend")
        return self.choice

    @property
    def backend(self) -> str:
        """The name of the backend for decode steps."""
        return self.served_by.decode.backend

    def __str__(self) -> str:
        return f"group {self.index} ({self.spec.kind})"


@dataclass(frozen=True)
class Downgrade:
    """One cause of a mode lower than was asked for.

    Attributes:
        mode: The mode that this cause alone allows.
        reason: What stands in the way.
        remedy: What would lift it.
        group: The index of the group at fault, if one is.
        backend: Its backend.
    """

    mode: GraphMode
    reason: str
    remedy: str
    group: int | None = None
    backend: str | None = None

    def __str__(self) -> str:
        return f"{self.reason}. That allows {self.mode}. To lift it, {self.remedy}."


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Backends, graph mode and capture sizes for one model and config. `str(plan)` explains it.

    Attributes:
        config: What was asked for.
        mode: The graph mode that works.
        page_size: Tokens a cache page, in every group.
        num_layers: Layers in the model, those without a cache included.
        groups: The KV groups.
        decode_sizes: Token counts of the decode graphs.
        mixed_sizes: Token counts of the other graphs.
        downgrades: Why `mode` differs from the one asked for.
        warnings: What else will cost speed.
    """

    config: Config
    mode: GraphMode
    page_size: int
    num_layers: int
    groups: tuple[Group, ...]
    decode_sizes: tuple[int, ...]
    mixed_sizes: tuple[int, ...]
    downgrades: tuple[Downgrade, ...]
    warnings: tuple[str, ...]

    @property
    def scratch_pages(self) -> int:
        """Pages at the end of each layer's cache that are attnreg's: for padding and `verify`."""
        # A probe request fills one page and then decodes across its edge.
        probe_pages = 1 + -(-self.config.query_len // self.page_size)
        return 1 + PROBE_REQUESTS * probe_pages

    @property
    def scratch_slots(self) -> int:
        """Slots at the end of each layer's state that are attnreg's."""
        has_state = any(isinstance(group.spec, StateSpec) for group in self.groups)
        return 1 + PROBE_REQUESTS if has_state else 0

    @property
    def bytes_per_page(self) -> int:
        """Cache bytes that one page takes over all layers of one rank."""
        return self.page_size * sum(
            group.spec.bytes_per_token(self.config.kv_dtype) * len(group.layers)
            for group in self.groups
            if isinstance(group.spec, AttentionSpec)
        )

    @property
    def bytes_per_slot(self) -> int:
        """State bytes that one request takes over all layers of one rank."""
        return sum(
            group.spec.bytes_per_slot(self.config.dtype) * len(group.layers)
            for group in self.groups
            if isinstance(group.spec, StateSpec)
        )

    @property
    def workspaces(self) -> dict[str, int]:
        """Workspace bytes by backend: the most that any of its groups asks for."""
        sizes: dict[str, int] = {}
        for group in self.groups:
            for offer in group.served_by.offers:
                sizes[offer.backend] = max(
                    sizes.get(offer.backend, 0), offer.support.workspace_bytes
                )
        return sizes

    @property
    def workspace_bytes(self) -> int:
        """Workspace bytes of all backends."""
        return sum(self.workspaces.values())

    def kernel_page(self, offer: Offer) -> int:
        """The page size that one of the plan's backends works in."""
        if size := offer.support.kernel_page(self.page_size):
            return size
        raise PlanError(f"{offer.backend} cannot take pages of {self.page_size}")

    def to_json(self) -> str:
        """The plan as `attnreg explain --json` prints it."""
        from attnreg._resolver.storage import plan_to_json

        return plan_to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """Read what `to_json` wrote, in this release or an earlier one."""
        from attnreg._resolver.storage import plan_from_json

        return plan_from_json(text)

    def __str__(self) -> str:
        from attnreg._resolver.explain import explain_plan

        return explain_plan(self)


class NoBackendError(PlanError):
    """Some group has no backend.

    Attributes:
        groups: Every group of the model. Those without a `choice` list each candidate's reasons.
    """

    def __init__(self, message: str, groups: tuple[Group, ...]) -> None:
        super().__init__(message)
        self.groups = groups

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.groups)
