"""`generate` and `Engine`: options, bad input, and what becomes of the model."""

import contextlib
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from attnreg import (
    AttnregError,
    Batch,
    ConfigError,
    ModelError,
    RecordedDriver,
    StepError,
)
from attnreg.hf import Engine, generate
from tests.support.models import VOCAB, greedy, random_prompts, tiny_model
from tests.support.plugins import make_plugin, registry_of

PROMPTS = random_prompts(5, 1, 11)
SMALL = {"max_seqs": 2, "max_tokens": 4, "max_seq_len": 32}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def snapshot(model):
    modules = {
        name: (
            {key: id(value) for key, value in vars(module).items()},
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    }
    tensors = [tensor.tolist() for tensor in (*model.parameters(), *model.buffers())]
    return modules, tensors, repr(vars(model.config))


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(family, fails):
    model = tiny_model(family).train()
    before = snapshot(model)
    with pytest.raises(AttnregError) if fails else contextlib.nullcontext():
        generate(model, PROMPTS, max_new_tokens=2, backend="no-such-backend" if fails else None)
    assert snapshot(model) == before


def test_a_model_in_training_runs_without_dropout():
    model = tiny_model("llama", attention_dropout=0.5, output_hidden_states=True)
    expected = greedy(tiny_model("llama"), PROMPTS, 4)
    assert generate(model.train(), PROMPTS, max_new_tokens=4).token_ids == expected


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("count", [1, 2])
def test_it_stops_at_the_end_tokens(drafts, count):
    model = tiny_model("llama")
    endless = greedy(model, PROMPTS, 8)
    ends = [endless[0][3], endless[2][0]]
    model.generation_config.eos_token_id = ends if count == 2 else ends[0]
    result = generate(model, PROMPTS, max_new_tokens=8, speculative_tokens=drafts)
    assert result.token_ids == greedy(model, PROMPTS, 8) != endless


def test_limits_follow_from_the_prompts(model):
    with Engine(model, fit=(PROMPTS, 4), page_size=4) as engine:
        config = engine.plan.config
        assert (config.max_seqs, config.max_seq_len, config.dtype) == (3, 15, "float32")
        assert (engine.plan.decode_sizes, engine.plan.mixed_sizes) == ((3,), (17,))
        assert engine.num_pages == 3 + 2 + 4


def test_a_numpy_count_of_pages_becomes_an_int(model):
    with Engine(model, num_pages=np.uint8(200), page_size=4, mode="none", **SMALL) as engine:
        assert type(engine.num_pages) is int
        assert engine.generate(PROMPTS, max_new_tokens=2).token_ids == greedy(model, PROMPTS, 2)


def test_an_engine_serves_many_calls_from_one_capture(model):
    with Engine(model, num_pages=4, page_size=4, **SMALL) as engine:
        stats, graphs = engine.runner.stats, engine.runner.stats.graphs
        assert not any(stats.steps.values())
        first, second = (engine.generate(PROMPTS, max_new_tokens=5) for _ in range(2))
        with pytest.raises(StepError, match="come to 17; the cache's 4 pages hold 16"):
            engine.generate(PROMPTS, max_new_tokens=6)
    assert first == second
    assert first.token_ids == greedy(model, PROMPTS, 5)
    assert (stats.steps["FULL"], stats.graphs) == (2 * first.steps["FULL"], graphs)
    with pytest.raises(StepError, match="close"):
        engine.generate(PROMPTS, max_new_tokens=1)


def test_the_cache_goes_with_the_engine_without_a_collection(model):
    gc.disable()
    try:
        with Engine(model, **SMALL) as engine:
            keys = weakref.ref(engine.runner.cache.kv[0].keys)
        del engine
        assert keys() is None
    finally:
        gc.enable()


def test_a_step_gives_logits_for_the_rows_asked_for(model):
    batch = Batch([4], [0], [[0]])
    with Engine(model, **SMALL) as engine:
        every = engine.step(batch, torch.tensor([5, 6, 7, 8]))
        torch.testing.assert_close(engine.step(batch, [5, 6, 7, 8], rows=[3, 1]), every[[3, 1]])
        with pytest.raises(StepError, match="rows has 4, outside 0 to 3"):
            engine.step(batch, [5, 6, 7, 8], rows=[4])
        with pytest.raises(StepError, match=f"token_ids has {VOCAB}"):
            engine.step(batch, [5, 6, 7, VOCAB])


@pytest.mark.parametrize("second", ["generate", "step", "recapture", "close"])
def test_a_second_thread_waits_for_the_call_in_progress(second):
    model, inside, go_on = tiny_model("llama"), threading.Event(), threading.Event()
    expected, holds = greedy(model, PROMPTS, 4), []

    def hold(*_):
        if holds and holds.pop():
            inside.set()
            go_on.wait(10)

    model.lm_head.register_forward_hook(hold)
    with Engine(model, **SMALL) as engine, ThreadPoolExecutor(2) as pool:
        calls = {
            "generate": lambda: engine.generate(PROMPTS[::-1], max_new_tokens=4).token_ids,
            "step": lambda: engine.step(Batch([2], [0], [[engine.num_pages - 1]]), [9, 9]),
            "recapture": engine.recapture,
            "close": engine.close,
        }
        holds.append(True)
        first = pool.submit(engine.generate, PROMPTS, max_new_tokens=4)
        assert inside.wait(10)
        later = pool.submit(calls[second])
        with pytest.raises(TimeoutError):
            later.result(timeout=0.2)
        go_on.set()
        assert first.result().token_ids == expected
        result = later.result()
        assert second != "generate" or result == expected[::-1]


def test_a_driver_of_ones_own_runs_a_plan_for_another_device(model):
    options = {"device": "ascend-910b", "registry": registry_of(make_plugin("double"))}
    result = generate(model, PROMPTS, max_new_tokens=3, driver=RecordedDriver(), **options)
    assert result.token_ids == greedy(model, PROMPTS, 3)
    assert result.plan.groups[0].backend == "double"


def test_an_fp8_cache_passes_the_guards(model):
    assert generate(model, PROMPTS, max_new_tokens=3, kv_dtype="e5m2").steps["FULL"] == 2


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple])
def test_prompts_may_be_arrays(model, convert):
    prompts = random_prompts(3, 3)
    result = generate(model, convert(prompts), max_new_tokens=2, mode="none")
    assert result.token_ids == greedy(model, prompts, 2)


@pytest.mark.parametrize(("prompts", "new"), [(PROMPTS, 0), ([], 3), ([[3]], 0)])
def test_nothing_to_do_takes_no_step(model, prompts, new):
    result = generate(model, prompts, max_new_tokens=new)
    assert result.token_ids == [[] for _ in prompts]
    assert not any(result.steps.values())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": [[3], []]}, StepError, r"prompts\[1\] is empty"),
        ({"prompts": [[3, VOCAB]]}, StepError, r"prompts\[0\] has 128, outside 0 to 127"),
        ({"prompts": [[-1]]}, StepError, r"prompts\[0\] has -1"),
        ({"prompts": [[1.5]]}, StepError, "flat list of integers"),
        ({"prompts": [3, 4]}, StepError, "flat list of integers"),
        ({"prompts": "hello"}, ConfigError, "lists of token ids, not str"),
        ({"max_new_tokens": -1}, ConfigError, "max_new_tokens"),
        ({"max_seq_len": 12}, StepError, r"prompts\[2\] .* come to 13; max_seq_len is 12"),
        ({"max_seq": 2}, ConfigError, "unknown option 'max_seq'; did you mean max_seqs"),
        ({"tp": 2}, ConfigError, "several processes"),
        ({"dtype": "bf16"}, ConfigError, "the model is in float32"),
        ({"device": "h100"}, ConfigError, "the model is on cpu"),
        ({"num_pages": 0}, ConfigError, "num_pages"),
        ({"model": "a name"}, ModelError, "not a transformers model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, arguments, error, message):
    with pytest.raises(error, match=message):
        generate(**{"model": model, "prompts": PROMPTS, "max_new_tokens": 2, **arguments})


def test_the_package_loads_no_torch_and_says_how_to_get_transformers():
    code = (
        "import sys, attnreg.hf; assert 'torch' not in sys.modules;"
        "sys.modules['transformers'] = None; attnreg.hf.generate"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModelError" in done.stderr
    assert 'pip install "transformers>=5.17,<6"' in done.stderr


@pytest.mark.filterwarnings("ignore::attnreg.AttnregWarning")
def test_an_option_may_be_spelt_as_its_flag():
    result = generate(tiny_model("llama"), [[3, 4]], max_new_tokens=2, no_piecewise=True)
    assert result.steps == {"FULL": 1, "PIECEWISE": 0, "NONE": 1}
