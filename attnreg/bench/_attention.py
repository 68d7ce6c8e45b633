"""The workload of an attention layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from attnreg._resolver.plan import Plan
from attnreg._runner import Batch, Cache, attention
from attnreg._specs.layers import AttentionSpec
from attnreg.bench._cases import Prefix, Requests
from attnreg.bench._workload import Workload
from attnreg.kit._oracle import exact_attention

# The check takes the longest request and so many more, spread over the batch, and of each so many
# tokens at both ends.
_CHECKED_REQUESTS, _CHECKED_TOKENS = 4, 8


class AttentionWorkload(Workload):
    """Pages are shuffled, as they are in an engine that has served for a while.

    Attributes:
        prefixes: The earlier tokens that requests share. They share its whole pages.
        pages: All requests' pages, end to end.
        table: The same, with a row for each request.
    """

    def __init__(self, plan: Plan, requests: Requests, prefixes: Sequence[Prefix] = ()) -> None:
        super().__init__(plan, requests)
        spec = plan.groups[0].spec
        assert isinstance(spec, AttentionSpec)
        self.spec, self.page_size, self.prefixes = spec, plan.page_size, prefixes
        self.page_counts = -(-self.seq_lens // plan.page_size)
        count = self._assign_pages(width=-(-plan.config.max_seq_len // plan.page_size))
        table, computed = torch.from_numpy(self.table), self.seq_lens - self.query_lens
        rows = np.arange(len(requests))
        self.batch = Batch(self.query_lens, computed, table.to(self.device), rows=rows)

        self.cache = Cache.allocate(plan, count)
        for kv in self.cache.kv.values():
            for stored in (kv.keys,) if spec.latent else (kv.keys, kv.values):
                stored[:count] = self._random(count, *stored.shape[1:])
        self.query = self._random(self._rows, spec.num_heads, spec.key_dim)
        self.key = self._random(self._rows, spec.cache_heads, spec.key_dim)
        self.value = self.key[..., : spec.value_dim]
        self.value = (
            self.value if spec.latent else self._random(*self.key.shape[:2], spec.value_dim)
        )
        self._sinks = self._random(spec.num_heads).float()
        # Slopes of zero take as long as any others, and the oracle need not know of them.
        self._options: dict[str, Any] = {
            "sinks": self._sinks if spec.sinks else None,
            "slopes": torch.zeros_like(self._sinks) if spec.alibi else None,
        }

    def _assign_pages(self, width: int) -> int:
        """Fill `table` and `pages`, and return the number of distinct pages."""
        is_used = np.arange(width) < self.page_counts[:, None]
        table = np.arange(is_used.size).reshape(is_used.shape)
        for tokens, members in self.prefixes:
            shared = slice(tokens // self.page_size)
            table[list(members), shared] = table[members[0], shared]
        distinct, index = np.unique(table[is_used], return_inverse=True)
        self.pages = np.random.default_rng(0).permutation(len(distinct)).astype(np.int32)[index]
        self.table = np.zeros(is_used.shape, np.int32)
        self.table[is_used] = self.pages
        return len(distinct)

    def _run_layer(self, layer: int, tokens: int, **options: torch.Tensor) -> torch.Tensor:
        query, key, value = (each[:tokens] for each in (self.query, self.key, self.value))
        given: dict[str, Any] = self._options | options
        out: torch.Tensor = attention(query, key, value, layer=layer, **given)
        return out

    def _exact(self, rows: Sequence[int], keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The output of these rows, which are the last tokens of these keys."""
        return exact_attention(self.spec, self.query[list(rows)], keys, values, self._sinks)

    def _expect(self) -> tuple[list[int], torch.Tensor]:
        ends, rows, outputs = np.cumsum(self.query_lens), list[int](), []
        spread = np.linspace(0, len(ends) - 1, _CHECKED_REQUESTS, dtype=int).tolist()
        for request in {*spread, int(self.seq_lens.argmax())}:
            (new, length), end = self.requests[request], int(ends[request])
            keys, values = self._context(request, slice(end - new, end))
            for later in {0, max(0, new - _CHECKED_TOKENS)}:
                own = range(end - later - min(new, _CHECKED_TOKENS), end - later)
                seen = keys[: length - later], values[: length - later]
                outputs.append(self._exact(own, *seen))
                rows += own
        return rows, torch.cat(outputs)

    def _context(self, request: int, rows: slice) -> list[torch.Tensor]:
        """A request's keys and values as the last layer must hold them after the step."""
        kv, (new, length) = self.cache.kv[self.copies - 1], self.requests[request]
        pages = self.table[request, : self.page_counts[request]].tolist()
        return [
            torch.cat(
                [old[pages].flatten(0, 1)[: length - new].float(), own[rows].to(old.dtype).float()]
            )
            for old, own in ((kv.keys, self.key), (kv.values, self.value))
        ]
