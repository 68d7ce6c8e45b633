"""The parts of a plan: its KV groups, who serves each, and what lowered the mode."""

from collections.abc import Iterable
from dataclasses import dataclass

from attnreg._errors import PlanError
from attnreg._specs.layers import Spec
from attnreg._specs.modes import GraphMode, GraphSupport
from attnreg._specs.report import Support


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

    @property
    def takes_ragged_decodes(self) -> bool:
        """Whether the decode backend also serves decodes whose requests differ in length."""
        support = self.decode.support
        return support.level is GraphSupport.ALWAYS and not support.prefill_with


@dataclass(frozen=True)
class TimedChoice(Choice):
    """A candidate that was measured.

    Attributes:
        slowdowns: In decodes and in other steps, its time over the fastest backend's.
    """

    slowdowns: tuple[float, float]


@dataclass(frozen=True)
class Group:
    """Layers with equal specs, and the backend that serves them.

    Attributes:
        index: The group's place in the plan.
        spec: One rank's share of the layers' spec.
        layers: Indices in the model.
        choice: `None` only in the groups of a `NoBackendError`.
        rejected: The other backends, each with why it was not chosen.
        measured: Whether the choice was made by measurement.
        kv_sources: Each layer that has a `kv_source`, paired with it.
        shares_kv: Whether those layers read their sources' pages. If a backend does not list
            `shared_kv`, each keeps a copy.
    """

    index: int
    spec: Spec
    layers: tuple[int, ...]
    choice: Choice | None
    rejected: tuple[Rejection, ...]
    measured: bool = False
    kv_sources: tuple[tuple[int, int], ...] = ()
    shares_kv: bool = False

    @property
    def stored_layers(self) -> tuple[int, ...]:
        """The layers that need memory of their own."""
        readers = dict(self.kv_sources) if self.shares_kv else {}
        return tuple(layer for layer in self.layers if layer not in readers)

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


def take_ragged_decodes(groups: Iterable[Group]) -> bool:
    return all(group.served_by.takes_ragged_decodes for group in groups)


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
