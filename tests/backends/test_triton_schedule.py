"""The work lists, built in the interpreter with a real GPU's tilings."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnreg import Config, Step, StepShape, StepTensors
from tests.backends.triton_cases import heads

pytest.importorskip("triton", minversion="3.7")
import triton
import triton.language as tl

from attnreg_backends.triton.balance import DecodeList
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.schedule import WorkList, in_sections
from attnreg_backends.triton.tiling import tilings

REQUESTS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20_000)), min_size=1, max_size=4)
WINDOWS = st.sampled_from([None, 100, 5000])
PAGE, CPU = 64, torch.device("cpu")


def built(kind, tiling, spec, config, requests, table=None, padding=0):
    counts = torch.tensor([len(requests), sum(new for new, _ in requests)]).int()
    query, computed = np.array([*requests, *[(1, -1)] * padding]).T
    starts, lens = (torch.tensor(each).int() for each in ([0, *query.cumsum()], query + computed))
    shape = StepShape(*map(int, (query.sum(), len(query), 0, query.max(), lens.max(), 0)))
    tensors = StepTensors(counts, None, starts, lens, starts, *[None] * 3)
    if table is None:
        table = torch.arange(len(lens) * 320).view(-1, 320).int()
    work = kind(tiling, spec, config, CPU)
    work.build(Step(shape, 0, 0, None, tensors, page_table=table, shares_pages=0 * lens), PAGE)
    return work, shape, starts.tolist()


@settings(max_examples=12)
@given(REQUESTS, WINDOWS)
def test_items_cover_each_tiles_keys_once_and_stay_within_the_buffers(requests, window):
    spec, config = heads(14, 2, 128, window=window), Config(device="h100", max_seqs=4)
    (tiling,) = tilings(config, spec).mixed
    work, shape, starts = built(WorkList, tiling, spec, config, requests)

    count, ranges = work.table[0, 0].item(), defaultdict(list)
    assert count <= work.programs(shape) <= len(work.items)
    for first, _, _, _, row, low, high, slot in work.items[:count].tolist():
        assert slot < tiling.target
        ranges[first, row] += range(low, high)
    expected = {}
    for first, (new, context) in zip(starts, requests, strict=False):
        for row in range(0, new * 7, tiling.rows):
            low = max(0, context + row // 7 + 1 - (window or 10**9))
            high = context + min(new, (row + tiling.rows - 1) // 7 + 1)
            expected[first, row] = high - low, low, high - 1
    assert {tile: (len(keys), keys[0], keys[-1]) for tile, keys in ranges.items()} == expected


@pytest.mark.parametrize(
    ("requests", "sections"),
    [([(1500, 0)], 0), ([(4096, 0)], 2), ([(4096, 0), (1, 60_000)], 0), ([(2048, 30_000)], 1)],
)
def test_heads_go_in_sections_only_if_each_outlasts_the_longest_item(requests, sections):
    spec, config = heads(32, 8, 128), Config(device="h100", max_seqs=4, max_tokens=8192)
    work, _, _ = built(WorkList, *tilings(config, spec).mixed, spec, config, requests)
    assert work.table[0, 4] == sections


@triton.jit
def _order(out, count, sections, HEADS: tl.constexpr, OVERLAP: tl.constexpr):
    tl.store(out + tl.program_id(0), in_sections(tl.program_id(0), count, sections, HEADS))


@pytest.mark.parametrize(
    ("sections", "split"),
    [(0, [[0, 1, 2, 3, 4]]), (3, [[0], [1, 2], [3, 4]]), (9, [[0], [1], [2], [3], [4]])],
)
def test_each_section_runs_all_items_in_turn(sections, split):
    order = torch.zeros(16, dtype=torch.int32)
    launch(_order, 16, order, 15, sections, 5)
    expected = [5 * item + head for section in split for item in range(3) for head in section]
    assert order.tolist() == [*expected, 15]


def decode_list(contexts, window=None, **options):
    spec, config = heads(64, 16, 128, window=window), Config(device="h100", max_seqs=16)
    tiling, requests = tilings(config, spec).decodes[0], [(1, context) for context in contexts]
    work, _, _ = built(DecodeList, tiling, spec, config, requests, **options)
    return work, work.items[: work.shares[-1]].tolist()


@settings(max_examples=8)
@given(st.lists(st.integers(1, 20_000), min_size=1, max_size=12), WINDOWS)
def test_a_decode_reads_each_key_once_in_shares_of_about_equal_size(contexts, window):
    work, items = decode_list(contexts, window)
    ranges, shares, tiling = defaultdict(list), work.shares.tolist(), work.tiling
    for request, _, _, _, _, low, high, _ in items:
        ranges[request] += range(low, high)
    firsts = [max(0, context + 1 - (window or 10**9)) for context in contexts]
    assert [*ranges.values()] == [[*range(a, b + 1)] for a, b in zip(firsts, contexts, strict=True)]
    slots = [item[7] for item in items if item[7] >= 0]
    assert slots == [*range(len(slots))]
    assert len(slots) <= 2 * tiling.target

    loads = [
        sum(item[6] - item[5] for item in items[start:end])
        for start, end in itertools.pairwise(shares)
    ]
    fair = (sum(loads) + len(contexts) * tiling.start_cost) / tiling.target
    assert max(loads) <= 1.2 * fair + 3 * tiling.keys


@pytest.mark.parametrize("contexts", [[2000] * 9, [80, 1300, 400]])
def test_padding_adds_no_work_to_a_decode(contexts):
    (plain, items), (padded, padded_items) = (decode_list(contexts, padding=n) for n in (0, 7))
    assert (padded_items, padded.shares.tolist()) == (items, plain.shares.tolist())


def prefixes(rows, context):
    """The size and the length of each group, given each request's first pages."""
    table = torch.arange(1000, 1000 + len(rows) * 320).view(-1, 320).int()
    for row, pages in zip(table, rows, strict=True):
        row[: len(pages)] = torch.tensor(pages)
    _, items = decode_list([context] * len(rows), table=table)
    found = defaultdict(int)
    for first_member, members, length, _, _, low, high, _ in items:
        found[first_member, members] += (high - low) * (length < 0)
    return [(members, keys) for (_, members), keys in found.items() if keys]


def test_long_documents_win_over_a_prompt_that_all_share():
    prompt, first, second = [*range(8)], [*range(100, 170)], [*range(200, 290)]
    rows = [prompt + document for document in (first, second, [], first, second, first)]
    assert prefixes(rows, 9000) == [(3, 78 * PAGE), (2, 98 * PAGE)]


def test_a_prefix_ends_at_the_first_page_that_differs_and_before_any_that_is_written():
    same, holed = [*range(100)], [*range(30), 999, *range(31, 100)]
    assert prefixes([same, holed, same], 9000) == [(2, 100 * PAGE)]
    assert prefixes([same, same], 90 * PAGE - 1) == [(2, 89 * PAGE)]


@pytest.mark.parametrize("contexts", [[2600, *[500] * 3], [1500] * 4, [500] * 8])
def test_requests_that_nearly_fill_whole_shares_have_programs_to_themselves(contexts):
    work, items = decode_list(contexts)
    assert np.diff(work.shares).max() == 1
    assert max(high - low for *_, low, high, _ in items) <= 1.2 * sum(contexts) / 8 + 128
