"""Releasing a runner's memory, and capturing again."""

import gc
import weakref

import pytest
import torch

import attnreg
from attnreg import Cache, ConfigError, StepError
from tests.support.toy import FULL, STATE, Engine


def test_a_released_runner_refuses_steps_and_then_goes_on_from_the_same_cache():
    engine = Engine([FULL, STATE], runner={"driver": attnreg.RecordedDriver()})
    early, runner = engine.step({"a": 5}), engine.runner
    graphs, pool = runner.stats.graphs, runner.stats.graph_pool_bytes
    runner.release()
    runner.release()
    with pytest.raises(StepError, match=r"call recapture\(\) first"):
        runner.run(early)
    runner.recapture()
    assert engine.step({"a": 1}).mode == "FULL"
    assert (runner.stats.graphs, runner.stats.graph_pool_bytes) == (graphs, pool)
    assert sum(runner.stats.steps.values()) == 2
    with pytest.raises(StepError, match="since its last capture"):
        runner.run(early, x=torch.ones(5, 16))


@pytest.mark.parametrize("compile", [False, True])
def test_new_weights_and_a_new_cache_are_what_the_new_graphs_use(compile):
    compiler = {"compiler": lambda module, inputs: module.forward} if compile else {}
    engine = Engine([FULL], compile=compile, runner=compiler, decode_sizes=[4], mixed_sizes=[8])
    engine.model.mlp = [weight.flip(0) for weight in engine.model.mlp]
    engine.runner.recapture(cache := Cache.allocate(engine.plan, engine.num_pages + 5))
    engine.free_pages.append(engine.num_pages + 4)
    engine.step({"a": 5})
    engine.step({"a": 1})
    assert cache.kv[0].keys[engine.num_pages + 4].any()
    assert not engine.cache.kv[0].keys[: engine.num_pages].any()


def test_once_released_only_the_runners_attribute_holds_the_cache():
    engine = Engine([FULL, STATE])
    step, runner = engine.step({"a": 5}), engine.runner
    memory = weakref.ref(engine.cache.kv[0].keys.untyped_storage())
    runner.release()
    del engine.cache, runner.cache
    gc.collect()
    assert (step.num_tokens, memory()) == (5, None)
    with pytest.raises(ConfigError, match="no cache"):
        runner.recapture()


def test_after_a_failed_recapture_another_can_succeed_and_after_close_none():
    engine = Engine([FULL])
    with pytest.raises(ConfigError, match="is missing"):
        engine.runner.recapture(Cache())
    engine.runner.recapture()
    engine.step({"a": 2})
    engine.runner.close()
    with pytest.raises(StepError, match=r"close\(\) has been called"):
        engine.runner.recapture()


def test_a_cache_of_one_page_shows_the_pool_that_a_large_one_will_need():
    engine = Engine([FULL])
    stats = engine.runner.stats
    large = stats.graph_pool_bytes, stats.buffer_bytes
    engine.runner.recapture(Cache.allocate(engine.plan, 1))
    assert (stats.graph_pool_bytes, stats.buffer_bytes) == large
    assert stats.graph_pool_bytes > 0
    assert stats.buffer_bytes == 2 * 16 * 16 * 4


def test_capture_and_verify_ignore_the_default_device():
    engine = Engine([FULL], decode_sizes=[4], mixed_sizes=[4])
    with torch.device("meta"):
        engine.runner.recapture()
        engine.runner.verify()
        engine.runner.verify({"x": [[0.5] * 16, [-1.0] * 16]})
    engine.step({"a": 3})
