"""Paged attention as one padded, masked call of torch's dense kernel."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from attnreg import AttentionBackend, AttentionCall, Step


@dataclass
class Metadata:
    rows: torch.Tensor  # [requests, queries]: where each request's tokens are in the step
    pages: torch.Tensor  # [requests, width]: each request's pages
    visible: torch.Tensor  # [requests, queries, keys]: which keys each query sees


class ExampleBackend(AttentionBackend[Metadata]):
    def allocate(self, step: Step) -> Metadata:
        # Only step.shape may decide sizes: it holds for every replay of a graph.
        shape, page_size = step.shape, self.context.page_size
        requests, queries = shape.requests, shape.max_query_len
        width = -(-shape.max_seq_len // page_size)
        empty = step.device.pages.new_empty
        return Metadata(
            rows=empty(requests, queries),
            pages=empty(requests, width),
            visible=empty(requests, queries, width * page_size, dtype=torch.bool),
        )

    def fill(self, metadata: Metadata, step: Step) -> None:
        # This runs before each replay. A graph holds addresses, so write in place.
        starts = step.device.query_starts
        _, queries, keys = metadata.visible.shape
        rows = starts[:-1, None] + torch.arange(queries, device=starts.device)
        metadata.rows.copy_(rows.minimum(starts[1:, None] - 1))  # short queries repeat their last
        metadata.pages.copy_(step.device.page_table(metadata.pages.shape[1]))

        age = step.device.positions[metadata.rows, None] - torch.arange(keys, device=starts.device)
        metadata.visible.copy_((age >= 0) & (age < (self.spec.window or keys)))

    def attend(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        # A graph records this once. The new keys and values are already in the cache.
        out = scaled_dot_product_attention(
            call.query[metadata.rows].transpose(1, 2),
            call.cache.keys[metadata.pages].flatten(1, 2).transpose(1, 2),
            call.cache.values[metadata.pages].flatten(1, 2).transpose(1, 2),
            attn_mask=metadata.visible[:, None],
            scale=self.spec.softmax_scale,
            enable_gqa=True,
        )
        call.out[metadata.rows] = out.transpose(1, 2)
