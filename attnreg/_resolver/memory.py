"""The sizes of the metadata buffers. The runtime allocates exactly what is listed here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from attnreg._resolver.groups import Group
from attnreg._specs.config import Config
from attnreg._specs.layers import AttentionSpec
from attnreg._specs.modes import GraphMode
from attnreg._specs.report import Need

HEADER_FIELDS = 32
"""Room for the 64-bit scalars that describe a step, and as many again for each group."""
INPUT_FIELDS = 80
"""Room for those that say where the model's inputs are."""


@dataclass(frozen=True)
class MetadataSizes:
    """Bounds that hold for every step of a plan.

    Attributes:
        requests: Room for a value a request: the largest batch, a filler request and an end.
        tokens: Room for a value a token.
        widths: For each group, the columns of its page table. A state group has none.
        tables: For each group, the entries of that table.
        page_lists: For each group, the entries of its flat page list, if a backend needs one.
        tree: The most tokens in a tree of drafts, or 0 if there are no trees.
        has_spans: Whether any layer has bidirectional spans.
    """

    requests: int
    tokens: int
    widths: tuple[int, ...]
    tables: tuple[int, ...]
    page_lists: tuple[int, ...]
    tree: int
    has_spans: bool = False

    @classmethod
    def of(cls, config: Config, mode: GraphMode, page_size: int, groups: Sequence[Group]) -> Self:
        # A mixed graph's filler request may own all of its tokens.
        padding = config.step_tokens if mode is GraphMode.FULL else config.ragged_tokens
        longest = max(config.max_seq_len, padding)
        widths, tables, page_lists = [], [], []
        for group in groups:
            reports = [offer.support for offer in group.served_by.offers]
            page = min(each.kernel_page(page_size) or page_size for each in reports)
            width = _aligned(-(-longest // page)) if isinstance(group.spec, AttentionSpec) else 0
            widths.append(width)
            tables.append((config.max_seqs + 1) * width)
            page_lists.append(tables[-1] * any(Need.PAGE_LIST in each.needs for each in reports))
        requests, tokens = _aligned(config.max_seqs + 2), _aligned(config.step_tokens)
        tree = config.query_len * config.tree_drafts
        spans = any("spans" in group.spec.features for group in groups)
        return cls(requests, tokens, tuple(widths), tuple(tables), tuple(page_lists), tree, spans)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each int32 buffer of `MetadataBuffers`."""
        groups, requests, tokens = len(self.widths), self.requests, self.tokens
        buckets = min(2**16, 32 << tokens.bit_length())
        return {
            "received": (header_words(groups) + 5 * requests,),
            "layouts": (2, groups, 2 * HEADER_FIELDS),
            "counts": (4,),
            "turn": (4,),
            "positions": (tokens,),
            "last_tokens": (requests,),
            "query_starts": (requests,),
            "seq_lens": (2, requests),
            "slot_mapping": (groups, tokens),
            "written": (groups, tokens),
            "write_counts": (groups, 2, buckets),
            "state_slots": (groups, requests),
            "page_ranges": (groups, requests, 2),
            "page_starts": (groups, requests),
            "shares_pages": (groups, requests),
            "lookahead": (tokens * self.has_spans,),
            "parents": (tokens * bool(self.tree),),
            "tree_mask": (groups, tokens, -(-self.tree // 32)),
            "pages": (sum(self.tables) + sum(self.page_lists),),
        }

    @property
    def bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes.values()))


def header_words(groups: int) -> int:
    return 2 * (HEADER_FIELDS * (1 + groups) + INPUT_FIELDS)


def _aligned(count: int) -> int:
    """Rows start at multiples of 16 bytes: kernels are specialised on their pointers' alignment."""
    return -(-count // 4) * 4
