import math

import pytest
import torch

from tests.support.toy import SLIDING, Engine


@pytest.mark.parametrize("table", ["lists", "array", "tensor"])
def test_a_freed_page_does_not_expose_what_padding_wrote(table):
    engine = Engine([SLIDING])
    engine.step({"a": 13, "b": 2})
    engine.cache.kv[0].values[engine.num_pages, 0] = math.nan
    engine.pages["a"][:2] = -1, -1
    # Four requests fill the graph, so no padding overwrites the NaN.
    engine.step({"c": 8, "d": 8})
    assert engine.step({"a": 1, "b": 1, "c": 1, "d": 1}, table=table).key.decode
    assert torch.isnan(engine.cache.kv[0].values[engine.num_pages, 0]).all()
