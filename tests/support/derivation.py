"""Random steps for the metadata builder, and what it must make of them, in plain Python."""

import dataclasses
import random
import re

import numpy as np
import torch

import attnreg
from attnreg import AttentionSpec, Batch, GraphSupport, Need, StepError, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import make_plugin, registry_of
from tests.support.speculation import path_to, random_tree
from tests.support.toy import STATE, plan_for

NUM_PAGES = 300
FORMS = ("lists", "array", "array with rows", "tensor", "int32 rows", "int64 rows", "strided rows")
FAULTS = {
    "id": "out of range|page ids run from",
    "twice": "twice|in one slot",
    "slot": "in one slot",
}


class Keeper(ReferenceBackend):
    """Keeps the last step of each spec."""

    steps = {}  # noqa: RUF012

    def fill(self, metadata, step):
        self.steps[self.spec] = step


def check_random_steps(seed, device="cpu", steps=6):
    rng = random.Random(seed)
    kernel_page, split = rng.choice([1, 2, 5]), rng.choice([1, 1, 3])
    needs = rng.sample([Need.PAGE_LIST, Need.HOST_LENGTHS], rng.randint(0, 2))
    support = Support(
        GraphSupport.ALWAYS,
        page_sizes=(kernel_page,),
        padding=rng.choice(["EMPTY", "QUERY"]),
        needs=needs,
    )
    full = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=1)
    window = {"window": rng.choice([1, 4, 11]), "chunked": rng.random() < 0.3}
    layers = [full, dataclasses.replace(full, **window), *[STATE] * (rng.random() < 0.3)]
    plugin = make_plugin("keeper", support, build=Keeper, contract=2, features=["tree_drafts"])
    registry, drafts = registry_of(plugin), rng.choice([0, 2, 6, 33]) if len(layers) == 2 else 0
    plan = plan_for(
        layers,
        registry,
        device=attnreg.Device.detect(device),
        mode=rng.choice(["FULL", "FULL", "PIECEWISE", "NONE"]),
        page_size=kernel_page * split,
        speculative_tokens=drafts,
        tree_drafts=bool(drafts) and rng.random() < 0.6,
        max_tokens=96,
        max_seq_len=70,
    )
    cache = attnreg.Cache.allocate(plan, NUM_PAGES)
    mixers = dict.fromkeys(range(2, len(layers)))
    runtime = attnreg.Runtime(plan, cache, registry=registry, mixers=mixers)
    for _ in range(steps):
        _check_step(rng, runtime, support, device)
    runtime.close()


def _check_step(rng, runtime, support, device):
    plan, count = runtime.plan, rng.randint(0, 4)
    page, is_decode = plan.page_size, rng.random() < 0.5
    full = plan.config.query_len
    least, most = rng.choice([(full, full), (1, full)]) if is_decode else (1, 24)
    count = min(count, 96 // most)
    queries = [rng.randint(least, most) for _ in range(count)]
    computed = [rng.randint(is_decode, 70 - query) for query in queries]
    free = rng.sample(range(NUM_PAGES), NUM_PAGES)
    rows = [[free.pop() for _ in range(70 // page + 1)] for _ in queries]
    fault, shared = rng.choice([None, None, None, *FAULTS]) if count else None, False
    last = [(c + q - 1) // page for c, q in zip(computed, queries, strict=True)]
    if fault == "id":
        rows[-1][last[-1]] = rng.choice([-1, NUM_PAGES, NUM_PAGES + 1, 2**31 - 1])
    elif fault == "twice" and last[0]:
        rows[0][0] = rows[0][last[0]]
    elif fault == "slot" and count > 1:
        queries[1], computed[1], rows[1] = queries[0], computed[0], rows[0]
    else:
        fault, shared = None, count > 1 and computed[1] >= page and rng.random() < 0.4
    if shared:
        rows[1][0] = rows[0][last[0]]

    windowed = [list(row) for row in rows]
    for row, context in zip(windowed, computed, strict=True):
        behind = _first_seen(plan.groups[1].spec, context) // page
        row[:behind] = [rng.choice([-1, 10**6, 0])] * behind
    form = rng.choice(FORMS)
    order = rng.sample(range(6), count) if "rows" in form else None
    tables = {0: _table(rows, form, order, device), 1: _table(windowed, form, order, device)}
    batch = Batch(queries, computed, tables, rng.sample(range(4), count), rows=order)
    parents = [list(range(-1, query - 1)) for query in queries]
    if len(plan.groups) == 2 and rng.random() < 0.5:
        rejected = [
            rng.randint(0, 70 - c - q) * (c > 0) for c, q in zip(computed, queries, strict=True)
        ]
        batch.computed_lens = np.add(computed, rejected).astype(int)
        batch.rejected = _any_ints(rng, rejected, device)
    if plan.config.tree_drafts and rng.random() < 0.8:
        parents = [random_tree(rng, len(p)) if len(p) <= full else p for p in parents]
        flat = [parent for tree in parents for parent in tree]
        batch.parents = rng.choice([flat, _any_ints(rng, flat, device)])
    try:
        runtime.load(step := runtime.prepare(batch))
        runtime.synchronize()
    except StepError as error:
        assert re.search(FAULTS[fault], str(error))  # noqa: PT017
        return
    assert fault is None
    assert runtime.last_tokens(step).tolist() == _padded(
        np.cumsum(queries) - 1, step.padded_requests
    )
    paths = [
        (c, path_to(p, i)) for c, p in zip(computed, parents, strict=True) for i in range(len(p))
    ]
    positions = [context + len(path) - 1 for context, path in paths]
    assert runtime.positions(step).tolist() == _padded(positions, step.padded_tokens)
    for group in plan.groups[:2]:
        seen = Keeper.steps[group.spec]
        _check_group(seen, group.spec, support, page, queries, computed, rows)
        if plan.config.tree_drafts:
            _check_mask(seen, group.spec, paths, np.repeat(queries, np.array(queries, int)) <= full)
    if (seen := Keeper.steps[plan.groups[0].spec]).shape.decode or seen.ragged_decode:
        assert seen.shares_pages.tolist() == _padded([0, shared][:count], seen.shape.requests)


def _any_ints(rng, values, device):
    dtype = rng.choice([torch.int16, torch.int32, torch.int64])
    tensor = torch.tensor(values, dtype=dtype, device=device)
    return rng.choice([tensor, tensor.repeat_interleave(2)[::2]])


def _check_mask(step, spec, paths, is_in_tree):
    for words, (context, path), counts in zip(
        step.tree_mask.tolist(), paths, is_in_tree, strict=False
    ):
        hidden = max(0, _first_seen(spec, context + len(path) - 1) - context)
        bits = sum(word % 2**32 << 32 * at for at, word in enumerate(words))
        assert not counts or bits == sum(1 << node for node in path[hidden:])


def _check_group(step, spec, support, page, queries, computed, rows):
    shape, device, (kernel_page,) = step.shape, step.device, support.page_sizes
    split, spare = page // kernel_page, shape.requests - len(queries)
    if shape.decode:
        padding = [shape.max_query_len] * spare
    else:
        padding = _padded([shape.tokens - sum(queries)], spare + 1)[:spare]
    lengths = [c + q for c, q in zip(computed, queries, strict=True)]
    lengths += padding if support.padding == "QUERY" else [0] * spare
    assert device.counts.tolist() == [len(queries), sum(queries)]
    assert device.query_starts.tolist() == [0, *np.cumsum(queries + padding)]
    assert device.seq_lens.tolist() == lengths
    slots = [
        row[position // page] * page + position % page
        for row, context, query in zip(rows, computed, queries, strict=True)
        for position in range(context, context + query)
    ]
    assert step.slot_mapping.tolist() == _padded(slots, shape.tokens, NUM_PAGES * page)

    lists, dense = [], step.dense_page_table(-(-100 // kernel_page)).tolist()
    for request, length in enumerate(lengths):
        count = -(-length // kernel_page)
        pages, first = [NUM_PAGES * split] * max(count, 1), 0
        if request < len(queries):
            pages = [rows[request][at // split] * split + at % split for at in range(count)]
            first = _first_seen(spec, computed[request]) // kernel_page
        assert step.page_range[request].tolist() == [first, len(pages) - 1]
        assert step.page_table[request, first : len(pages)].tolist() == pages[first:]
        pages[:first] = [pages[-1]] * first
        assert dense[request] == _padded(pages, len(dense[request]), pages[-1])
        lists.append(pages[:count])
    starts = [0, *np.cumsum(list(map(len, lists)))]
    if Need.PAGE_LIST in support.needs:
        assert device.page_starts.tolist() == starts
        assert device.pages[: starts[-1]].tolist() == [each for pages in lists for each in pages]
    else:
        assert len(device.pages) == len(device.page_starts) == 0
    if Need.HOST_LENGTHS in support.needs:
        host = [each.tolist() for each in step.host]
        assert host == [device.query_starts.tolist(), lengths, starts, []]


def _first_seen(spec, position):
    if spec.chunked:
        return position // spec.window * spec.window
    return max(0, position + 1 - spec.window) if spec.window else 0


def _padded(values, size, fill=0):
    return [*values, *[fill] * (size - len(values))]


def _table(rows, form, order, device):
    if form == "lists" or not rows:
        return rows
    table = np.array(rows)
    if order is not None:
        table = np.full((6, table.shape[1]), -7)
        table[order] = rows
    if "array" in form:
        return table
    tensor = torch.from_numpy(table).to(device, torch.int32 if "32" in form else torch.int64)
    return tensor.T.contiguous().T if "strided" in form else tensor
