"""The harnesses for latent layers that hand over their up-projection, or that have an indexer."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnreg._runner import KVCache, latent_attention, select_tokens
from attnreg._specs.layers import AttentionSpec, Indexer
from attnreg.kit._attention_harness import AttentionHarness, History
from attnreg.kit._batches import BatchSpec, Request, Values
from attnreg.kit._harness import Named
from attnreg.kit._oracle import best_keys
from attnreg.kit._planner import PlannedCase


class ExpandedHarness(AttentionHarness):
    """The oracle takes the absorbed form, which in float64 is as good as the expanded one."""

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        super().__init__(case, device, least_bytes)
        self._halves: list[list[Tensor]] = []
        self._live_weights: list[Tensor] = []
        for layer, spec in enumerate(self._specs):
            widths = [_plain_dim(spec), spec.head_value_dim]
            weight = self._normal(spec.num_heads, sum(widths), spec.value_dim)
            weight = (weight / math.sqrt(spec.value_dim)).to(self.dtype)
            self._halves.append([half.double() for half in weight.split(widths, 1)])
            name = f"layer {layer}'s up_projection"
            self._live_weights.append(self._weight(name, weight.flatten(0, 1)))

    def _split(self, layer: int, rows: Tensor) -> Named:
        views = super()._split(layer, rows)
        return views | {"query": views["query"][..., : self._specs[layer].head_dim]}

    def _call(self, layer: int, arguments: Named, **options: Any) -> Any:
        tensors = arguments["query"], arguments["key"][:, 0], self._live_weights[layer]
        return latent_attention(*tensors, layer=layer, **options)

    def _history(
        self, layer: int, kind: Values, request: Request, real: list[Tensor], slots: Tensor
    ) -> History:
        """The model's query is the one whose absorbed form is nearest to a probing one."""
        history, spec = super()._history(layer, kind, request, real, slots), self._specs[layer]
        to_keys, rank = self._halves[layer][0], spec.value_dim
        inner, rotary = history.query.double().tensor_split([rank], -1)
        plain = torch.einsum("thr,hdr->thd", inner, to_keys) * math.sqrt(rank / _plain_dim(spec))
        plain = plain.to(self.dtype).double()
        history.new_rows[:, : spec.num_heads, : spec.head_dim] = torch.cat([plain, rotary], -1)
        absorbed = torch.einsum("thd,hdr->thr", plain, to_keys)
        return history._replace(query=torch.cat([absorbed, rotary], -1))

    def _projected(self, layer: int, out: Tensor) -> Tensor:
        return torch.einsum("thr,hdr->thd", out, self._halves[layer][1])


class SparseHarness(AttentionHarness):
    """An indexer's numbers are small integers, so no rounding can change what it chooses."""

    def _kv_cache(self, layer: int) -> KVCache:
        kv, apart = super()._kv_cache(layer), 1 + (self.case.outline.layout == "interleaved")
        pages, page = kv.keys.shape[:2]
        shape = (pages, apart, page, self._indexer(layer).head_dim)
        keys = self._allocate(*shape, dtype=self.dtype)[:, 0]
        self.tracked[layer].append(self._track(f"layer {layer}'s index_keys", keys, "page", "slot"))
        return KVCache(kv.keys, kv.values, kv.key_scale, kv.value_scale, index_keys=keys)

    def _indexer(self, layer: int) -> Indexer:
        indexer = self._specs[layer].indexer
        assert indexer
        return indexer

    def _row_shape(self, layer: int) -> tuple[int, ...]:
        """The indexer's query, key and weights follow the layer's own."""
        (rows, width), indexer = super()._row_shape(layer), self._indexer(layer)
        return rows + indexer.num_heads + 2, max(width, indexer.head_dim, indexer.num_heads)

    def _split(self, layer: int, rows: Tensor) -> Named:
        indexer = self._indexer(layer)
        own, index = rows.tensor_split([-indexer.num_heads - 2], 1)
        return super()._split(layer, own) | {
            "the indexer's query": index[:, :-2, : indexer.head_dim],
            "the indexer's key": index[:, -2:-1, : indexer.head_dim],
            "the indexer's weights": index[:, -1:, : indexer.num_heads],
        }

    def _call(self, layer: int, arguments: Named, **options: Any) -> Any:
        *_, query, key, weights = arguments.values()
        top_k = self._indexer(layer).top_k
        indices = select_tokens(query, key[:, 0], weights[:, 0], layer=layer, top_k=top_k)
        return super()._call(layer, arguments, indices=indices, **options)

    def _fill(self, layer: int, batch: BatchSpec, rows: list[list[int]]) -> list[History]:
        indexer, page = self._indexer(layer), self.plan.page_size
        pages, inverse = np.unique(np.concatenate(rows), return_inverse=True)
        after = self._integers(len(pages), page, indexer.head_dim)
        before, histories = after.clone(), super()._fill(layer, batch, rows)
        places = self._tensor(inverse).split([len(row) for row in rows])
        for at, (request, own) in enumerate(zip(batch.requests, places, strict=True)):
            new = torch.arange(request.computed, request.total, device=own.device)
            before[own[new // page], new % page] = 64
            keys = after[own].flatten(0, 1)[: request.total]
            histories[at] = self._with_indexer(layer, histories[at], keys)
        self.tracked[layer][-1].put(self._tensor(pages), before, after)
        return histories

    def _with_indexer(self, layer: int, history: History, keys: Tensor) -> History:
        indexer, new = self._indexer(layer), len(history.query)
        rows = self._integers(new, indexer.num_heads + 2, history.new_rows.shape[2])
        rows[:, -2, : indexer.head_dim] = keys[-new:]
        query, weights = rows[:, :-2, : indexer.head_dim], rows[:, -1, : indexer.num_heads]
        chosen = best_keys(query, keys, weights, indexer.top_k)
        return history._replace(new_rows=torch.cat([history.new_rows, rows], 1), chosen=chosen)

    def _integers(self, *shape: int) -> Tensor:
        return (self._uniform(*shape) * 7).floor() - 3


def _plain_dim(spec: AttentionSpec) -> int:
    return spec.head_dim - (spec.key_dim - spec.value_dim)
