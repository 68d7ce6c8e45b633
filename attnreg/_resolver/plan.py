"""The plan: what was chosen, and why."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from attnreg._errors import PlanError
from attnreg._resolver.explain import explain_bytes, explain_drafts, explain_group
from attnreg._resolver.groups import Choice, Downgrade, Group, Offer, Rejection
from attnreg._resolver.memory import MetadataSizes
from attnreg._resolver.storage import SCHEMA, group_record, read_plan_fields
from attnreg._specs.config import Config
from attnreg._specs.dtypes import ITEM_BYTES
from attnreg._specs.layers import AttentionSpec, StateSpec
from attnreg._specs.modes import GraphMode

__all__ = ["PROBE_REQUESTS", "Choice", "Group", "NoBackendError", "Offer", "Plan", "Rejection"]

PROBE_REQUESTS = 2
"""Requests that `Runner.verify` runs on scratch memory."""

_SAVED_AS_THEY_ARE = (
    *("warnings", "decode_sizes", "mixed_sizes", "page_size", "scratch_pages", "scratch_slots"),
    *("bytes_per_page", "bytes_per_slot", "workspace_bytes", "metadata_bytes", "num_layers"),
    *("draft_bytes_per_slot", "ragged_sizes", "notes"),
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Backends, graph mode and capture sizes for one model and config. `str(plan)` explains it.

    Attributes:
        config: What was asked for.
        mode: The graph mode that works.
        page_size: Tokens a cache page, in every group.
        num_layers: Layers in the model, those without a cache included.
        groups: The KV groups.
        decode_sizes: Token counts of the graphs for uniform decodes.
        ragged_sizes: Likewise, for decodes in which some request brings fewer drafts.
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
    ragged_sizes: tuple[int, ...] = ()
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
        kv_dtype, index_bytes = self.config.kv_dtype, ITEM_BYTES[self.config.dtype]
        return self.page_size * sum(
            (group.spec.bytes_per_token(kv_dtype) + group.spec.index_dim * index_bytes)
            * len(group.stored_layers)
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
    def draft_bytes_per_slot(self) -> int:
        """The part of `bytes_per_slot` that is there to take back rejected drafts."""
        return self.bytes_per_slot - sum(
            group.spec.unnamed().bytes_per_slot(self.config.dtype) * len(group.layers)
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

    @property
    def metadata_bytes(self) -> int:
        """Device bytes that a runtime keeps for its steps' metadata, the backends' own included."""
        offers = [offer for group in self.groups for offer in group.served_by.offers]
        shared = MetadataSizes.of(self.config, self.mode, self.page_size, self.groups)
        return shared.bytes + sum(offer.support.metadata_bytes for offer in offers)

    @property
    def notes(self) -> tuple[str, ...]:
        """What some ways of speculating would cost on these backends."""
        if not self.config.speculative_tokens:
            return ()
        return tuple(explain_drafts(self.groups, self.mode))

    def kernel_page(self, offer: Offer) -> int:
        """The page size that one of the plan's backends works in."""
        if size := offer.support.kernel_page(self.page_size):
            return size
        raise PlanError(f"{offer.backend} cannot take pages of {self.page_size}")

    def to_json(self) -> str:
        """The plan as `attnreg explain --json` prints it."""
        record = {
            "schema": SCHEMA,
            "requested_mode": self.config.mode,
            "mode": self.mode,
            "downgrades": [asdict(downgrade) for downgrade in self.downgrades],
            **{name: getattr(self, name) for name in _SAVED_AS_THEY_ARE},
            "groups": [group_record(group) for group in self.groups],
            "config": asdict(self.config),
        }
        return json.dumps(record, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """Read what `to_json` wrote, in this release or an earlier one."""
        return Plan(**read_plan_fields(text))

    def __str__(self) -> str:
        config = self.config
        asked = f" ({config.mode} was asked for)" if self.mode != config.mode else ""
        memory = [f"pages of {self.page_size} tokens, {explain_bytes(self.bytes_per_page)} each"]
        if self.bytes_per_slot:
            memory.append(f"{explain_bytes(self.bytes_per_slot)} of state a request")
        if self.draft_bytes_per_slot:
            memory[-1] += f", {explain_bytes(self.draft_bytes_per_slot)} of it to take back drafts"
        memory.append(f"{explain_bytes(self.workspace_bytes)} of workspace")
        memory.append(f"{explain_bytes(self.metadata_bytes)} of metadata")
        cache = f", {config.kv_dtype} cache" if config.fp8_kv else ""
        ragged = " ".join(map(str, self.ragged_sizes))
        lines = [
            f"mode          {self.mode}{asked}",
            f"device        {config.device.name}, {config.dtype}{cache}",
            f"decode sizes  {' '.join(map(str, self.decode_sizes)) or 'none'}",
            *[f"ragged sizes  {ragged or 'none'}"] * bool(config.speculative_tokens),
            f"mixed sizes   {' '.join(map(str, self.mixed_sizes)) or 'none'}",
            f"memory        {'; '.join(memory)}",
            *(f"\n{explain_group(group)}" for group in self.groups),
            "",
            *(f"downgrade: {downgrade}" for downgrade in self.downgrades),
            *(f"warning: {warning}" for warning in self.warnings),
            *(f"note: {note}" for note in self.notes),
        ]
        return "\n".join(lines).rstrip()


class NoBackendError(PlanError):
    """Some group has no backend.

    Attributes:
        groups: Every group of the model. Those without a `choice` list each candidate's reasons.
        summary: The message in short: for each such group, the reasons that all candidates share.
        faults: A line for each plugin that failed to load or to report, and so was no candidate.
    """

    def __init__(
        self,
        message: str,
        groups: tuple[Group, ...],
        *,
        summary: str | None = None,
        faults: tuple[str, ...] = (),
    ) -> None:
        super().__init__(message)
        self.groups, self.summary, self.faults = groups, summary or message, faults

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.groups), vars(self)
