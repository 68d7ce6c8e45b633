"""The engine's own cache and page tables."""

import pytest
import torch

import attnreg
from attnreg import Cache, ConfigError, KVCache
from tests.support.plugins import CPU_BACKENDS, registry_of
from tests.support.spy import spy_plugin
from tests.support.toy import FULL, SLIDING, WIDTH, Engine, plan_for

PAGES = 64 + plan_for([FULL]).scratch_pages


def head_major():
    """One `[pages, 2, heads, page, dim]` tensor, as views."""
    keys, values = torch.zeros(PAGES, 2, 2, 4, 16).transpose(2, 3).unbind(1)
    return {"cache": Cache({0: KVCache(keys, values)})}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_strided_views_are_used_in_place(backend):
    engine = Engine([FULL], runner=head_major(), backend=backend, mixed_sizes=[8], decode_sizes=[4])
    for work in ({"a": 6}, {"a": 1}):
        engine.step(work)
    assert engine.cache.kv[0].values[engine.pages["a"][0]].all()


@pytest.mark.parametrize("table", ["lists", "tensor"])
def test_an_engine_page_is_split_into_kernel_pages(table):
    log = []
    registry = registry_of(spy_plugin(log, page_sizes=(2, 4), padding="QUERY"))
    engine = Engine([FULL], registry=registry, page_size=12, mode="FULL")
    for work in ({"a": 13, "b": 2}, {"a": 1, "b": 1}):
        engine.step(work, table=table)
    assert log[-1][2].host.page_starts.tolist() == [0, 4, 5]


@pytest.mark.parametrize(
    ("support", "message"),
    [({"layout": "CONTIGUOUS"}, "CONTIGUOUS layout"), ({"page_sizes": (2,)}, "cannot be split")],
)
def test_a_layout_that_the_backend_cannot_take_is_refused(support, message):
    with pytest.raises(ConfigError, match=message):
        Engine([FULL], registry=registry_of(spy_plugin([], **support)), runner=head_major())


def pages(count=PAGES, page=4, **options):
    return torch.zeros(count, page, 2, 16, **options)


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        ({}, r"cache.kv\[0\] is missing"),
        ([KVCache(pages(), pages())], "must be a dict by layer index, not list"),
        ({0: KVCache(pages(page=8), pages())}, "keys must be float32 of shape"),
        ({0: KVCache(pages(), pages(dtype=torch.half))}, "values must be float32"),
        ({0: KVCache(pages(), pages(device="meta"))}, "on cpu"),
        ({0: KVCache(pages(2), pages(2))}, "scratch"),
        ({0: KVCache(*[pages()] * 2)}, "same memory"),
        ({0: KVCache(pages(), pages(), key_scale=2)}, "only an fp8 cache"),
    ],
)
def test_a_bad_cache_is_named(kv, message):
    with pytest.raises(ConfigError, match=message):
        Engine([FULL], runner={"cache": Cache(kv)})


def test_a_cache_whose_memory_was_given_back_is_named():
    kv = KVCache(pages(), pages())
    kv.values.untyped_storage().resize_(0)
    with pytest.raises(ConfigError, match=r"kv\[0\].values has no memory"):
        Engine([FULL], runner={"cache": Cache({0: kv})})


def test_pages_that_left_the_window_may_be_freed():
    engine = Engine([SLIDING])
    engine.step({"a": 13})
    engine.pages["a"][:2] = [-1, -1]
    engine.step({"a": 1})
    engine.pages["a"][2] = -1
    with pytest.raises(attnreg.StepError, match=r"page_table\[0\]\[2\] is -1"):
        engine.step({"a": 1})


def test_a_forward_pass_needs_no_cache():
    model = Engine([FULL]).model
    with attnreg.without_cache():
        assert model(torch.arange(99), torch.randn(99, WIDTH)).isfinite().all()
    with pytest.raises(attnreg.StepError, match="no step is in progress"):
        model(torch.arange(99), torch.randn(99, WIDTH))


def test_a_window_may_reuse_its_old_pages_as_a_ring():
    engine = Engine([SLIDING])
    engine.step({"a": 12})
    engine.pages["a"].append(engine.pages["a"][0])
    assert engine.step({"a": 1}).key.decode
