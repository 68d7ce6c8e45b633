"""The metadata's memory on the device. It is allocated once, so graphs can rely on it."""

from typing import Generic, NamedTuple, TypeVar

import torch

from attnreg._errors import ConfigError, describe
from attnreg._metadata.layout import GroupLayout
from attnreg._resolver.memory import MetadataSizes, header_words

Array = TypeVar("Array")


class Message(NamedTuple, Generic[Array]):
    """All that the host sends for a step: a header of scalars, and a few integers a request.

    Attributes:
        rows: Each request's row in the engine's own tables.
        table_starts: Likewise, in the tables that came from the host.
    """

    header: Array
    query_starts: Array
    seq_lens: Array
    rows: Array
    table_starts: Array
    state_slots: Array


def split_message(memory: torch.Tensor, groups: int) -> Message[torch.Tensor]:
    size = header_words(groups)
    return Message(memory[:size].view(torch.int64), *memory[size:].view(5, -1))


class MetadataBuffers:
    """The int32 buffers. Those that differ between groups have a row for each.

    Attributes:
        received: The host's last `Message`.
        layouts: The `GroupLayout`s, for kernels.
        last_tokens: Each request's last token.
        seq_lens: One row where padding requests are empty, and one where they are not.
        written: The slot mapping with -1 for tokens that write nothing of the engine's. In a state
            group, the first slot of the page that has the state slot's id.
        write_counts: For kernels: two hash tables of how many new tokens go to each page.
        turn: For kernels: the turn of the pinned ring that the next message is in.
        parents: With trees, each token's, among its request's.
        pages: The groups' page tables and page lists.
    """

    def __init__(self, sizes: MetadataSizes, device: torch.device) -> None:
        self.sizes = sizes
        try:
            parts = {
                name: torch.zeros(shape, dtype=torch.int32, device=device)
                for name, shape in sizes.shapes.items()
            }
        except RuntimeError as error:
            raise ConfigError(
                f"cannot allocate {sizes.bytes / 2**30:,.1f} GiB of metadata; lower max_seqs or "
                f"max_seq_len, or raise page_size ({describe(error)})"
            ) from error
        self.received, self.layouts = parts["received"], parts["layouts"].view(torch.int64)
        self.message = split_message(self.received, len(sizes.widths))
        self.counts, self.positions = parts["counts"][:2], parts["positions"]
        self.query_starts, self.seq_lens = parts["query_starts"], parts["seq_lens"]
        self.last_tokens, self.state_slots = parts["last_tokens"], parts["state_slots"]
        self.slot_mapping, self.written = parts["slot_mapping"], parts["written"]
        self.page_ranges, self.page_starts = parts["page_ranges"], parts["page_starts"]
        self.shares_pages, self.pages = parts["shares_pages"], parts["pages"]
        self.write_counts, self.turn = parts["write_counts"], parts["turn"][:1]
        self.parents, self.tree_mask = parts["parents"], parts["tree_mask"]
        self.lookahead = parts["lookahead"]

    def page_table(self, layout: GroupLayout, requests: int) -> torch.Tensor:
        return self.pages.narrow(0, layout.table_at, requests * layout.width).view(-1, layout.width)

    def page_list(self, layout: GroupLayout, group: int) -> torch.Tensor:
        return self.pages.narrow(0, layout.list_at, self.sizes.page_lists[group])
