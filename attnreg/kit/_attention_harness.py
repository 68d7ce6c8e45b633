"""The harness for attention layers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attnreg._contract.cache import torch_dtype
from attnreg._runner import Batch, Cache, KVCache, attention
from attnreg._specs.layers import AttentionSpec
from attnreg._specs.report import CacheLayout
from attnreg.kit import _hard_values as hard
from attnreg.kit._batches import BatchSpec, Request, Values
from attnreg.kit._harness import Harness, Named, StagedStep
from attnreg.kit._oracle import exact_attention_and_lse, first_visible, misreadings, probing_queries
from attnreg.kit._planner import PlannedCase

# Of keys and of values, by layer. A scale of 1 is where kernels take short cuts.
_FP8_SCALES = ((0.37, 0.21), (1.0, 3.1), (1.7, 1.0))
_NO_LSE = 1e30
_GARBAGE = 64
"""How much larger than real values the stale ones are, where they must be finite."""


class History(NamedTuple):
    """One request in one layer: its new queries, and all its keys and values.

    Attributes:
        new_rows: Its new tokens' queries, keys and values, as the model gives them.
        last_pages: Its last page of keys and of values, the stale slots included.
        ahead: For each new token, how many later ones it sees.
        chosen: With an indexer, a mask of the keys that each new token attends to.
        parents: Its new tokens', if they form a tree.
    """

    query: Tensor
    keys: Tensor
    values: Tensor
    new_rows: Tensor
    last_pages: Sequence[Tensor]
    ahead: Tensor
    chosen: Tensor | None = None
    parents: Sequence[int] | None = None


class AttentionHarness(Harness):
    """Every value is one that the cache holds exactly, so that a write has one right result."""

    def __init__(self, case: PlannedCase, device: torch.device, least_bytes: int = 0) -> None:
        super().__init__(case, device, least_bytes)
        self._specs = [spec for spec in case.layers if isinstance(spec, AttentionSpec)]
        self._kv_dtype = torch_dtype(self.plan.config.kv_dtype)
        self._scales: dict[int, list[Tensor]] = {}
        # From sinks that a short context outweighs to those that count among thousands of tokens.
        self._sinks = [
            (10 * self._uniform(s.num_heads) - 2).bfloat16().float() for s in self._specs
        ]
        self._live_sinks = {
            layer: self._weight(f"layer {layer}'s sinks", self._sinks[layer])
            for layer, spec in enumerate(self._specs)
            if spec.sinks
        }
        # From slopes that hide all but the last few tokens to those that thousands are needed for.
        self._slopes = {
            layer: 2 ** -(1 + 11 * self._uniform(spec.num_heads))
            for layer, spec in enumerate(self._specs)
            if spec.alibi
        }
        self._live_slopes = {
            layer: self._weight(f"layer {layer}'s slopes", slopes)
            for layer, slopes in self._slopes.items()
        }
        self._sources = {
            layer: source for group in self.plan.groups for layer, source in group.kv_sources
        }
        sharing = (group for group in self.plan.groups if group.shares_kv)
        self._readers = {layer for group in sharing for layer, _ in group.kv_sources}
        kv: dict[int, KVCache] = {}
        for layer in range(len(self._specs)):
            self.tracked[layer] = []
            kv[layer] = (
                kv[self._sources[layer]] if layer in self._sources else self._kv_cache(layer)
            )
        self.cache = Cache(kv)

    def _kv_cache(self, layer: int) -> KVCache:
        spec, layout = self._specs[layer], self.case.outline.layout
        width = max(spec.key_dim, spec.value_dim)
        tensors = self._laid_out(spec, width)
        keys, values = (
            tensors[0][..., : spec.key_dim],
            tensors[not spec.latent][..., : spec.value_dim],
        )
        # Narrower rows in as many bytes have matched strides, but are not contiguous.
        offers = [offer for group in self.plan.groups for offer in group.served_by.offers]
        is_matched = any(offer.support.layout is CacheLayout.MATCHED for offer in offers)
        if "value_width" in spec.features and layout == "contiguous" and not is_matched:
            keys, values = (self._laid_out(spec, dim)[0] for dim in (spec.key_dim, spec.value_dim))
        stored = {"keys": keys} if spec.latent else {"keys": keys, "values": values}
        self.tracked[layer] = [
            self._track(f"layer {layer}'s {name}", live, "page", "slot")
            for name, live in stored.items()
        ]
        return KVCache(keys, values, *self._make_scales(layer))

    def _laid_out(self, spec: AttentionSpec, width: int) -> Sequence[Tensor]:
        pages, page, layout = self._ids[-1] + 1, self.plan.page_size, self.case.outline.layout
        halves = 1 if spec.latent and layout != "interleaved" else 2
        shape = (halves, pages, page, spec.cache_heads, width)
        both = self._allocate(*shape, dtype=self._kv_dtype)
        heads_first = both.view(halves, pages, spec.cache_heads, page, -1).transpose(2, 3)
        return {
            "contiguous": both.unbind(),
            "interleaved": both.view(pages, halves, *shape[2:]).unbind(1),
            "heads_first": heads_first.unbind(),
            "unmatched": (both[0], heads_first[-1]),
        }[layout]

    def _make_scales(self, layer: int) -> Sequence[Any]:
        spec, as_tensors = self._specs[layer], self.case.outline.tensor_scales
        numbers = _FP8_SCALES[layer] if self.plan.config.fp8_kv else (1.0, 1.0)
        numbers = (numbers[0], numbers[0 if spec.latent else 1])
        head = torch.arange(spec.cache_heads, device=self.oracle_device)
        by_head = [number * 2.0 ** (head % 3 * as_tensors) for number in numbers]
        self._scales[layer] = [each[:, None] for each in by_head]
        if not as_tensors:
            return numbers
        named = zip(self.tracked[layer], by_head, strict=False)
        live = [self._weight(f"the scale of {tensor.name}", scale) for tensor, scale in named]
        for scale in live:
            scale.fill_(1)  # at capture, and until the first step is staged
        return live[0], live[-1]

    def _id_size(self) -> tuple[int, int]:
        spec = self._specs[0]
        return self.plan.page_size * spec.cache_heads * spec.key_dim, self._kv_dtype.itemsize

    def _need(self, length: int) -> int:
        return -(-length // self.plan.page_size)

    def _row_shape(self, layer: int) -> tuple[int, ...]:
        spec = self._specs[layer]
        return spec.num_heads + 2 * spec.cache_heads, max(spec.key_dim, spec.value_dim)

    def _split(self, layer: int, rows: Tensor) -> Named:
        spec = self._specs[layer]
        query, key, value = rows.tensor_split([spec.num_heads, -spec.cache_heads], 1)
        views = {"query": query[..., : spec.key_dim], "key": key[..., : spec.key_dim]}
        return views | ({} if spec.latent else {"value": value[..., : spec.value_dim]})

    def _transposed(self, view: Tensor) -> Tensor:
        return view.transpose(0, 1).contiguous().transpose(0, 1)

    def _run_layer(self, layer: int, arguments: Named) -> Tensor:
        """With `Config.lse`, each head's row ends with that. Padding's need not be finite."""
        options = {"sinks": self._live_sinks.get(layer), "return_lse": self.plan.config.lse}
        result = self._call(layer, arguments, **options)
        if isinstance(result, Tensor):
            return result
        out, lse = result
        return torch.cat([out.float(), lse.nan_to_num(_NO_LSE, _NO_LSE, _NO_LSE)[..., None]], -1)

    def _call(self, layer: int, arguments: Named, **options: Any) -> Any:
        query, key = arguments["query"], arguments["key"]
        value = arguments.get("value", key[..., : self._specs[layer].value_dim])
        return attention(
            query, key, value, layer=layer, slopes=self._live_slopes.get(layer), **options
        )

    def _stage(self, batch: BatchSpec, free: list[list[int]]) -> StagedStep:
        tables, histories = {}, dict[int, list[History]]()
        self._spans = {request: self._draw_spans(request) for request in batch.requests}
        for group, own in zip(self.plan.groups, free, strict=True):
            rows = self._assign_pages(batch, own)
            for layer in group.layers:
                if layer in self._sources:
                    histories[layer] = histories[self._sources[layer]]
                else:
                    histories[layer] = self._fill(layer, batch, rows) if rows else []
            tables[group.index] = self._table(self._specs[group.layers[0]], batch, rows)
        # A table that stays on the device has the requests in reverse, behind a spare row.
        is_resident = self.case.outline.table == "rows"
        table_rows = range(len(batch.requests), 0, -1) if is_resident else None
        layers = range(len(self._specs))
        spans = [self._spans[each] for each in batch.requests] if self._specs[0].spans else None
        given = Batch(batch.query_lens, batch.computed_lens, tables, rows=table_rows, spans=spans)
        if (config := self.plan.config).tree_drafts:
            given.parents = [p for each in batch.requests for p in each.parents(config.query_len)]
        return StagedStep(
            given,
            max(self.tolerance, hard.LEAST_TOLERANCE.get(batch.values, 0)),
            [self._input(layer, histories[layer]) for layer in layers],
            [self._output(layer, self._specs[layer], histories[layer]) for layer in layers],
            lambda: self._mistakes(histories[0]),
            ends_with_lse=config.lse,
        )

    def _mistakes(self, histories: list[History]) -> dict[str, Tensor]:
        handed = [self._as_handed(each) for each in histories]
        found = {why: self._output(0, spec, handed) for why, spec in misreadings(self._specs[0])}
        if self.plan.config.tree_drafts:
            chains = [each._replace(parents=None) for each in histories]
            found["step.tree_mask is ignored"] = self._output(0, self._specs[0], chains)
        return found

    def _draw_spans(self, request: Request) -> list[tuple[int, int]]:
        """Spans of many lengths among a prompt's new tokens. The first may start in its context."""
        if not self._specs[0].spans or request.query <= self.plan.config.query_len:
            return []
        # A long prompt ends in one span as long as an image's.
        last = request.total - 280 * (request.query > 300)
        inner = self._random.sample(range(request.computed, last + 1), min(request.query, 5))
        edges = sorted({max(0, request.computed - 2), last, request.total, *inner})
        return [span for at, span in enumerate(itertools.pairwise(edges)) if at != 2]

    def _assign_pages(self, batch: BatchSpec, free: list[int]) -> list[list[int]]:
        """Each request's pages, as places among the ids."""
        page, rows, shared = self.plan.page_size, [], dict[tuple[str | None, int], int]()
        for request in batch.requests:
            row, start = [free.pop() for _ in range(self._need(request.total))], 0
            for name, end in request.prefixes:
                columns = range(start, min(end, request.computed) // page)
                for column in columns if name else ():
                    row[column] = shared.setdefault((name, column), row[column])
                start = max(start, columns.stop)
            rows.append(row)
        if batch.reads_written_page and len(rows) > 1:
            count = min(batch.requests[0].computed, batch.requests[-1].total) // page
            rows[0][:count] = rows[-1][:count]
        elif batch.in_order and rows and len(rows[0]) > 3:
            rows[0][1:3] = rows[0][2:0:-1]  # by its ends alone, it looks like one run of pages
        for column in batch.moved_pages:
            rows[0][column % len(rows[0])] = free.pop()
        return rows

    def _fill(self, layer: int, batch: BatchSpec, rows: list[list[int]]) -> list[History]:
        """Invent the tokens of each page in use, and put the computed ones in the cache."""
        page, spec, scales = self.plan.page_size, self._specs[layer], self._scales[layer]
        pages, inverse = np.unique(np.concatenate(rows), return_inverse=True)
        every_slot = (inverse[:, None] * page + np.arange(page)).ravel()
        own_slots = np.split(
            every_slot, np.cumsum([len(row) * page for row in rows[:-1]], dtype=int)
        )
        positions = np.zeros(len(pages) * page, np.int64)
        is_new, is_used = np.zeros((2, len(positions)), bool)
        for request, slots in zip(batch.requests, own_slots, strict=True):
            positions[slots] = np.arange(len(slots))
            is_used[slots[: request.total]] = is_new[slots[request.computed : request.total]] = True

        widths = [spec.key_dim] if spec.latent else [spec.key_dim, spec.value_dim]
        drawn = [self._normal(len(positions), spec.cache_heads, width) for width in widths]
        values = drawn[-1][..., : spec.value_dim]
        hard.harden_cache(batch.values, drawn[0], values, self._tensor(positions), self.dtype)
        if self._readers:
            for each in drawn:
                each[..., 0] = 0  # see `_input`
        real = [self._on_grid(each, scale) for each, scale in zip(drawn, scales, strict=False)]
        histories = [
            self._history(layer, batch.values, request, real, self._tensor(slots))
            for request, slots in zip(batch.requests, own_slots, strict=True)
        ]
        is_stale = self._tensor(np.flatnonzero(~is_used)), self._tensor(np.flatnonzero(is_new))
        for tensor, own, scale in zip(self.tracked[layer], real, scales, strict=False):
            # Stale slots are large, and those past the end draw the last query.
            after = self._staled(own / scale, is_stale[0])
            before = self._staled(after.clone(), is_stale[1])
            by_page = (each.unflatten(0, (len(pages), page)) for each in (before, after))
            tensor.put(self._tensor(pages), *by_page)
        return histories

    def _history(
        self, layer: int, kind: Values, request: Request, real: list[Tensor], slots: Tensor
    ) -> History:
        """`real` has the keys and the values of the step's pages, and `slots` the request's."""
        spec, page, scales = self._specs[layer], self.plan.page_size, self._scales[layer]
        new = slice(request.computed, request.total)
        own = [each[slots] for each in real]
        ahead = torch.zeros(request.total, dtype=torch.long, device=slots.device)
        for start, end in self._spans[request]:
            ahead[start:end] = torch.arange(end - start).flip(0)
        query = self._on_grid(self._queries(spec, kind, request, own[0], ahead[new]), 1.0)
        given = [each[new] for each in own]
        if kind is Values.OUT_OF_RANGE and self.plan.config.fp8_kv:
            for at, (rows, scale) in enumerate(zip(given, scales, strict=False)):
                largest = torch.finfo(self._kv_dtype).max * scale
                given[at] = hard.off_the_grid(rows, largest, self._uniform(*rows.shape), self.dtype)
                real[at][slots[new]] = self._on_grid(given[at], scale)
        tail = torch.arange(request.total - len(slots) + page, page, device=slots.device)
        last_pages = [
            self._staled(each[-page:] / scale, tail) * scale
            for each, scale in zip(own, scales, strict=False)
        ]
        keys, values = own[0][: request.total], own[-1][: request.total]
        width = self._row_shape(layer)[1]
        parts = [pad(each, (0, width - each.shape[2])) for each in (query, given[0], given[-1])]
        history = History(query, keys, values, torch.cat(parts, 1), last_pages, ahead[new])
        config = self.plan.config
        is_tree = config.tree_drafts and request.query <= config.query_len
        return history._replace(parents=request.parents(config.query_len)) if is_tree else history

    def _queries(
        self, spec: AttentionSpec, kind: Values, request: Request, keys: Tensor, ahead: Tensor
    ) -> Tensor:
        positions = torch.arange(request.computed, request.total, device=self.oracle_device)
        noise = self._normal(request.query, spec.num_heads, spec.key_dim)
        if (query := hard.hard_queries(kind, spec, positions, noise, self.dtype)) is not None:
            return query
        seams = self._seams(spec, request, positions)
        query = probing_queries(spec, keys, positions, seams, noise, ahead)
        if kind is Values.LARGE_SCORES:
            hard.shift_scores(spec, query, positions)
        return query

    def _seams(self, spec: AttentionSpec, request: Request, positions: Tensor) -> Tensor:
        """Two places in each query's view where a kernel may pass from one part to the next."""
        first = first_visible(spec, positions)
        anywhere = (first + self._uniform(len(first)) * (positions - first)).long()
        tile = self._random.choice((64, 256, 512))
        ends = [end // self.plan.page_size * self.plan.page_size for _, end in request.prefixes]
        end = self._random.choice(ends or [request.computed])
        seams = torch.stack([anywhere // tile * tile, torch.full_like(first, end)])
        return seams.clamp(first, positions)

    def _as_handed(self, history: History) -> History:
        """What a kernel finds that looks too far back: the last page stands in for older ones."""
        computed = torch.tensor(len(history.keys) - len(history.query))
        gone = int(first_visible(self._specs[0], computed)) // self.plan.page_size
        pairs = (history.keys, history.last_pages[0]), (history.values, history.last_pages[-1])
        keys, values = (
            torch.cat([*[last] * gone, real[gone * len(last) :]]) for real, last in pairs
        )
        return history._replace(keys=keys, values=values)

    def _on_grid(self, values: Tensor, scale: float | Tensor) -> Tensor:
        """The nearest values that the cache holds exactly."""
        limit = torch.finfo(self._kv_dtype).max
        rounded = (values / scale).clamp_(-limit, limit).to(self._kv_dtype).float()
        return rounded.mul_(scale).add_(0.0)  # no negative zero

    def _staled(self, stored: Tensor, slots: Tensor) -> Tensor:
        stored[slots] = self._on_grid(stored[slots] * _GARBAGE, 1.0)
        return stored

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.oracle_device)

    def _table(self, spec: AttentionSpec, batch: BatchSpec, rows: list[list[int]]) -> Any:
        form, ids = self.case.outline.table, np.array(self._ids, np.int32)
        table = np.full((len(rows), max(map(len, rows), default=0) + 1), -1, np.int32)
        firsts = first_visible(spec, torch.tensor(batch.computed_lens, dtype=torch.long)).tolist()
        for first, row, entries in zip(firsts, rows, table, strict=True):
            freed = first // self.plan.page_size if batch.frees_pages else 0
            entries[freed : len(row)] = ids[row[freed:]]
        if form == "rows":
            table = np.pad(table[::-1], ((1, 0), (0, 0)), constant_values=-1)
        if form in ("tensor", "rows"):
            return torch.from_numpy(table).to(self.device)
        return table.tolist() if form == "lists" else table

    def _input(self, layer: int, histories: list[History]) -> Tensor:
        empty = self._normal(0, *self._row_shape(layer))
        rows = torch.cat([empty, *(each.new_rows for each in histories)])
        # A reader's keys equal its source's. Only the sign of a zero can show that it stored them.
        return rows.masked_fill(rows == 0, -0.0) if layer in self._readers else rows

    def _output(self, layer: int, spec: AttentionSpec, histories: list[History]) -> Tensor:
        outs = [self._normal(0, spec.num_heads, spec.value_dim).double()]
        lses = [outs[0][..., 0]]
        for each in itertools.chain.from_iterable(map(_as_chains, histories)):
            tensors = each.query, each.keys, each.values[..., : spec.value_dim], self._sinks[layer]
            out, lse = exact_attention_and_lse(
                spec, *tensors, slopes=self._slopes.get(layer), ahead=each.ahead, chosen=each.chosen
            )
            outs.append(out)
            lses.append(lse)
        out = self._projected(layer, torch.cat(outs))
        return torch.cat([out, torch.cat(lses)[..., None]], -1) if self.plan.config.lse else out

    def _projected(self, layer: int, out: Tensor) -> Tensor:
        """What the model gets, of attention over the cache's values."""
        return out


def _as_chains(history: History) -> Iterator[History]:
    """Each token of a tree is the last of a request of its own: the context, and then its path."""
    if history.parents is None:
        yield history
        return
    context, paths = len(history.keys) - len(history.query), list[list[int]]()
    for node, parent in enumerate(history.parents):
        paths.append([*(paths[parent] if parent >= 0 else ()), context + node])
        keys, values = (torch.cat([t[:context], t[paths[node]]]) for t in history[1:3])
        query, ahead = history.query[node : node + 1], history.ahead[node : node + 1]
        yield history._replace(query=query, keys=keys, values=values, ahead=ahead)
