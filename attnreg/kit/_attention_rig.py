"""The rig for attention layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from attnreg._contract.cache import torch_dtype
from attnreg._runner import Batch, Cache, KVCache, attention
from attnreg._specs.layers import AttentionSpec
from attnreg.kit._oracle import exact_attention, first_visible, misreadings, probing_queries
from attnreg.kit._rig import GARBAGE, Memory, Rig, Staged
from attnreg.kit._scenes import Request, Scene
from attnreg.kit._setups import Setup

# Powers of two, so that a value on the cache's grid is exact in the model's dtype too.
FP8_SCALES = (0.5, 0.25)


class _History(NamedTuple):
    """One request in one layer: its new queries, and all its keys and values.

    Attributes:
        last_pages: Its last page in each of the cache's tensors, the stale slots included.
    """

    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    last_pages: list[torch.Tensor]


class AttentionRig(Rig):
    """Queries, keys and values are strided views of one tensor, as after a fused projection."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        super().__init__(setup, device)
        self._specs = [spec for spec in setup.layers if isinstance(spec, AttentionSpec)]
        self._spec = spec = self._specs[0]
        self._kv_dtype = torch_dtype(self.plan.config.kv_dtype)
        key_scale, value_scale = FP8_SCALES if self.plan.config.fp8_kv else (1.0, 1.0)
        numbers = (key_scale, key_scale if spec.latent else value_scale)
        # As tensors they are 1 at capture, and from then on differ by head.
        by_head = 2.0 ** (torch.arange(spec.cache_heads, device=self.workbench) % 2)
        by_head = by_head if setup.recipe.tensor_scales else torch.ones_like(by_head)
        self._scales = [number * by_head[:, None] for number in numbers]
        self._live_scales: Sequence[Any] = numbers
        if setup.recipe.tensor_scales:
            ones = torch.ones(2, spec.cache_heads, device=device)
            self._live_scales = (ones[0], ones[0 if spec.latent else 1])
        self._sinks = 2 + self._normal(len(self._specs), spec.num_heads)
        self._live_sinks = self._sinks.to(device)
        self.cache = Cache({layer: self._allocate(layer) for layer in range(len(self._specs))})

    def _allocate(self, layer: int) -> KVCache:
        spec, layout = self._spec, self.setup.recipe.layout
        pages, page = self._capacity + self.plan.scratch_pages, self.plan.page_size
        both = torch.empty(
            (2, pages, page, spec.cache_heads, spec.key_dim),
            dtype=self._kv_dtype,
            device=self.device,
        )
        heads_first = both.view(2, pages, spec.cache_heads, page, -1).transpose(2, 3)
        keys, values = {
            "contiguous": both.unbind(),
            "interleaved": both.view(pages, 2, *both.shape[2:]).unbind(1),
            "heads_first": heads_first.unbind(),
            "unmatched": (both[0], heads_first[1]),
        }[layout]
        stored = {"keys": keys} if spec.latent else {"keys": keys, "values": values}
        self.memory[layer] = [
            Memory(
                f"layer {layer}'s {name}",
                live,
                ("page", "slot"),
                (self._capacity, 0),
                self.workbench,
            )
            for name, live in stored.items()
        ]
        return KVCache(
            keys, keys[..., : spec.value_dim] if spec.latent else values, *self._live_scales
        )

    def _need(self, length: int) -> int:
        return -(-length // self.plan.page_size)

    def _row_shape(self) -> tuple[int, ...]:
        return (self._spec.num_heads + 2 * self._spec.cache_heads, self._spec.key_dim)

    def _run_layer(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        query, key, value = rows.tensor_split([spec.num_heads, -spec.cache_heads], 1)
        value = key[..., : spec.value_dim] if spec.latent else value
        sinks = self._live_sinks[layer] if spec.sinks else None
        return attention(query, key, value, layer=layer, sinks=sinks)

    def _stage(self, scene: Scene, free: list[list[int]]) -> Staged:
        tables, histories = {}, {}
        for live, scale in zip(self._live_scales, self._scales, strict=True):
            if isinstance(live, torch.Tensor):
                live.copy_(scale[:, 0])
        # A table that stays on the device has the requests in reverse, behind a spare row.
        is_resident = self.setup.recipe.table == "rows"
        table_rows = range(len(scene.requests), 0, -1) if is_resident else None
        for group, own in zip(self.plan.groups, free, strict=True):
            rows = [[own.pop() for _ in range(self._need(each.total))] for each in scene.requests]
            if scene.shared:
                rows[0][0] = rows[-1][0]
            for layer in group.layers:
                histories[layer] = self._fill(layer, scene, rows)
            tables[group.index] = self._table(scene, rows)
        layers = range(len(self._specs))
        return Staged(
            Batch(scene.query_lens, scene.computed_lens, tables, rows=table_rows),
            [self._input(histories[layer]) for layer in layers],
            [self._output(layer, self._specs[layer], histories[layer]) for layer in layers],
            lambda: {
                mistake: self._output(0, spec, [self._as_handed(each) for each in histories[0]])
                for mistake, spec in misreadings(self._spec)
            },
        )

    def _fill(self, layer: int, scene: Scene, rows: list[list[int]]) -> list[_History]:
        """Invent each request's tokens, and put the computed ones in its pages."""
        page, spec = self.plan.page_size, self._specs[layer]
        tokens = [self._normal(2, len(row) * page, spec.cache_heads, spec.key_dim) for row in rows]
        if scene.shared:
            tokens[0][:, :page] = tokens[-1][:, :page]
        # A shared page's writer comes last, so its slots start out stale.
        return [
            self._place(layer, *each) for each in zip(scene.requests, rows, tokens, strict=True)
        ]

    def _place(
        self, layer: int, request: Request, pages: list[int], tokens: torch.Tensor
    ) -> _History:
        spec, total, last_pages = self._specs[layer], request.total, []
        keys, values = map(self._on_grid, tokens, self._scales)
        for memory, real, scale in zip(
            self.memory[layer], (keys, values), self._scales, strict=False
        ):
            # Stale slots are large, and those past the end draw the last query.
            before, after = self._on_grid(real * GARBAGE, scale).repeat(2, 1, 1, 1) / scale
            before[: request.computed] = real[: request.computed] / scale
            after[:total] = real[:total] / scale
            last_pages.append(after[-self.plan.page_size :] * scale)
            memory.put(pages, *(each.unflatten(0, (len(pages), -1)) for each in (before, after)))
        positions = torch.arange(request.computed, total, device=self.workbench)
        noise = self._normal(request.query, spec.num_heads, spec.key_dim)
        query = self._on_grid(probing_queries(spec, keys, positions, noise), 1.0)
        return _History(query, keys[:total], (keys if spec.latent else values)[:total], last_pages)

    def _as_handed(self, history: _History) -> _History:
        """What a kernel finds that looks too far back: the last page stands in for older ones."""
        query, keys, values, last_pages = history
        computed = torch.tensor(len(keys) - len(query))
        gone = int(first_visible(self._spec, computed)) // self.plan.page_size
        keys, values = (
            torch.cat([*[last] * gone, real[gone * len(last) :]])
            for real, last in zip((keys, values), (last_pages[0], last_pages[-1]), strict=True)
        )
        return _History(query, keys, values, last_pages)

    def _on_grid(self, values: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
        """The nearest values that the cache holds exactly, so that a write has one right result."""
        limit = torch.finfo(self._kv_dtype).max
        rounded = (values / scale).clamp(-limit, limit).to(self._kv_dtype).float() * scale
        return rounded + 0.0  # no negative zero

    def _table(self, scene: Scene, rows: list[list[int]]) -> Any:
        form = self.setup.recipe.table
        table = np.full((len(rows), max(map(len, rows), default=0) + 1), -1, np.int32)
        for request, row, entries in zip(scene.requests, rows, table, strict=True):
            first = int(first_visible(self._spec, torch.tensor(request.computed)))
            freed = first // self.plan.page_size if scene.frees else 0
            entries[freed : len(row)] = row[freed:]
        if form == "rows":
            table = np.pad(table[::-1], ((1, 0), (0, 0)), constant_values=-1)
        if form in ("tensor", "rows"):
            return torch.from_numpy(table).to(self.device)
        return table.tolist() if form == "lists" else table

    def _input(self, histories: list[_History]) -> torch.Tensor:
        rows = [
            torch.cat([query, keys[-len(query) :], values[-len(query) :]], 1)
            for query, keys, values, _ in histories
        ]
        return torch.cat([self._normal(0, *self._row_shape()), *rows])

    def _output(self, layer: int, spec: AttentionSpec, histories: list[_History]) -> torch.Tensor:
        rows = [
            exact_attention(spec, query, keys, values[..., : spec.value_dim], self._sinks[layer])
            for query, keys, values, _ in histories
        ]
        return torch.cat([self._normal(0, spec.num_heads, spec.value_dim).double(), *rows])
