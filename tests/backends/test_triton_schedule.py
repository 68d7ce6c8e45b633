"""The work list, built in the interpreter with a real GPU's tilings."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnreg import Config, Step, StepShape, StepTensors
from tests.backends.triton_cases import heads

pytest.importorskip("triton", minversion="3.7")
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.tiling import tilings

REQUESTS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20_000)), min_size=1, max_size=4)


@settings(max_examples=20)
@given(REQUESTS, st.sampled_from([None, 100, 5000]), st.integers(0, 2))
def test_items_cover_each_tiles_keys_once_and_stay_within_the_buffers(requests, window, which):
    spec = heads(14, 2, 128, window=window)
    config = Config(device="h100", max_seqs=4, max_tokens=160)
    tiling = sum(tilings(config, spec), ())[which]
    tiling = replace(tiling, longest=2**30, slot_rows=tiling.rows, prefix=None, sharers=0)
    query, computed = np.array(requests).T
    starts, lens = (torch.tensor(each).int() for each in ([0, *query.cumsum()], query + computed))
    shape = StepShape(query.sum(), len(query), False, query.max(), lens.max().item(), False)
    shape = StepShape(*map(int, shape))
    work = WorkList(tiling, spec, config, torch.device("cpu"))
    tensors = StepTensors(None, None, starts, lens, starts, *[None] * 3)
    work.build(Step(shape, 0, 0, None, tensors), page_size=16)

    count, ranges = work.table[0, 0].item(), defaultdict(list)
    assert count <= work.max_items(shape) <= len(work.items)
    for index, (first, _, _, _, row, low, high, part) in enumerate(work.items[:count].tolist()):
        assert part < 0 or index < tiling.target
        ranges[first, row] += range(low, high)
    expected = {}
    for first, (new, context) in zip(starts.tolist(), requests, strict=False):
        for row in range(0, new * 7, tiling.rows):
            low = max(0, context + row // 7 + 1 - (window or 10**9))
            high = context + min(new, (row + tiling.rows - 1) // 7 + 1)
            expected[first, row] = high - low, low, high - 1
    assert {tile: (len(keys), keys[0], keys[-1]) for tile, keys in ranges.items()} == expected
