"""The default compiler, and transformers models."""

from types import SimpleNamespace

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config
from torch._dynamo.utils import counters
from torch._inductor.runtime.autotune_cache import AutotuneCache

import attnreg
from attnreg._compile import model as compiled_model
from attnreg.hf import Engine
from tests.compile.support import Counting, compiled_engine, copying, dynamo_compiles
from tests.support.models import greedy, random_prompts, tiny_model
from tests.support.toy import STATE

PROMPTS = random_prompts(1, 11, 4)
OPTIONS = {"compile": True, "strict": True, "max_seqs": 2, "max_tokens": 8, "mixed_sizes": [8]}
# An older Inductor's views assume more than one token, so that one token gets a trace of its own.
TRACES = {1} if torch.__version__ >= "2.13" else {1, 2}
SETTINGS = (
    torch._dynamo.config,
    torch._functorch.config,
    torch._inductor.config,
    torch.compiler.config,
    torch.fx.experimental._config,
)


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_inductors_pieces_are_what_is_replayed(family, monkeypatch):
    monkeypatch.setattr(compiled_model, "inductor", compiler := Counting(compiled_model.inductor))
    model = tiny_model(family)
    settings, traces = [each.get_config_copy() for each in SETTINGS], dynamo_compiles()
    with Engine(model, fit=(PROMPTS, 6), **OPTIONS) as engine:
        runs, stats, started = compiler.runs, engine.runner.stats, dynamo_compiles()
        result = engine.generate(PROMPTS, max_new_tokens=6)
        # Some releases of transformers compute between a Mamba layer's convolution and its scan.
        pieces = {
            1 + sum(len(g.layers) * splits[g.spec.kind] for g in engine.plan.groups)
            for splits in ({"full": 1, "state": 1}, {"full": 1, "state": 2})
        }
        assert (compiler.runs - runs) / sum(result.steps.values()) in pieces
        engine.runner.verify()
    assert result.token_ids == greedy(model, PROMPTS, 6)
    assert [bool(count) for count in result.steps.values()] == [True, True, False]
    assert stats.compiled_steps == sum(result.steps.values())
    assert dynamo_compiles() == started
    assert started - traces in TRACES
    assert [each.get_config_copy() for each in SETTINGS] == settings


def test_a_second_start_comes_from_the_cache():
    model, cache = tiny_model("llama"), counters["aot_autograd"]
    for _ in range(2):
        hits = cache["autograd_cache_hit"]
        with Engine(model, fit=(PROMPTS, 6), **OPTIONS) as engine:
            result = engine.generate(PROMPTS, max_new_tokens=6)
    assert cache["autograd_cache_hit"] - hits == engine.runner.stats.compilations
    assert engine.runner.stats.compilations / 3 in TRACES
    assert result.token_ids == greedy(model, PROMPTS, 6)


def test_a_cached_piece_does_not_bring_another_models_guards():
    def branching(positions, x):
        return attnreg.recurrent(x, layer=0) * (2 if x.shape[0] > 4 else 3)

    def plain(positions, x):
        return attnreg.recurrent(x, layer=0) * 2

    for forward, compiled_steps in ((branching, 0), (plain, 1)):
        engine = compiled_engine([STATE], wrap=lambda _, f=forward: f, compiler=None, mode="NONE")
        batch, x, _ = engine.schedule({"a": 3})
        engine.runner.run(batch, x=x)
        assert engine.runner.stats.compiled_steps == compiled_steps


def test_a_kernel_tuned_by_a_compile_worker_is_not_tuned_again(tmp_path):
    """A cold start builds kernels in workers, and a warm one loads them before those are up."""
    kernel, options, found = str(tmp_path / "kernel.py"), {"coordinate_descent_tuning": True}, []
    best = SimpleNamespace(kwargs={"XBLOCK": 8}, num_warps=2, num_stages=1)
    # A worker is another process, so it has none of the settings that a trace patches.
    AutotuneCache.create(options, kernel, "configs").save(best, 0, found_by_coordesc=True)

    def compiler(module, example_inputs):
        found.append(AutotuneCache.create(options, kernel, "configs").read_best(options, []))
        return copying(module, example_inputs)

    compiled_engine(compiler=compiler, mode="NONE", strict=True)
    assert found
    assert all(config and config.kwargs == best.kwargs for config in found)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_other_kinds_of_model_trace(family, monkeypatch):
    monkeypatch.setattr(compiled_model, "inductor", copying)
    model = tiny_model(family)
    with Engine(model, fit=(PROMPTS, 4), **OPTIONS) as engine:
        result = engine.generate(PROMPTS, max_new_tokens=4)
        assert engine.runner.stats.compiled_steps == sum(result.steps.values())
    assert result.token_ids == greedy(model, PROMPTS, 4)


def test_a_module_that_reads_back_runs_between_compiled_pieces(monkeypatch):
    monkeypatch.setattr(compiled_model, "inductor", copying)
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: forward(hidden) * (hidden.abs().max().item() >= 0)
    with Engine(model, fit=(PROMPTS, 4), mode="PIECEWISE", **OPTIONS) as engine:
        assert engine.generate(PROMPTS, max_new_tokens=4).token_ids == greedy(model, PROMPTS, 4)
    assert engine.plan.config.uncapturable == ("model.layers.0.mlp",)
