"""A model that changes under a live engine."""

import sys

import pytest
import torch

from attnreg import AttnregWarning, Batch, ModelError, RecordedDriver, StepError
from attnreg.hf import Engine
from tests.support.models import greedy, lora, random_prompts, tiny_model, with_adapter

pytestmark = pytest.mark.filterwarnings("error::attnreg.AttnregWarning")

PROMPTS = random_prompts(7, 2)
SMALL = {"max_seqs": 2, "max_tokens": 8, "max_seq_len": 32, "mixed_sizes": [8]}
BATCH = Batch([7], [0], [[0]], [0])


def tokens(engine):
    return engine.generate(PROMPTS, max_new_tokens=5).token_ids


def noise(tensor):
    return torch.randn_like(tensor) / 4


def new_data(model):
    for weight in model.parameters():
        weight.data = noise(weight)


def assign(model):
    model.load_state_dict({k: noise(v) for k, v in model.state_dict().items()}, assign=True)


def new_head_data(model):
    model.lm_head.weight.data = noise(model.lm_head.weight)


def new_body_data(model):
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = noise(weight)


def new_module(model):
    model.model.layers[1].mlp = torch.nn.Linear(32, 32)


def new_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 3


def rescale(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(3)


def transposed_in_place(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.view(weight.shape[::-1]).T


def fewer_layers(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


def plain():
    return tiny_model("llama")


def adapted():
    model = with_adapter(plain(), lora())
    model.add_adapter("other", lora(target_modules=["down_proj"]))
    return model.eval()


def inside_its_wrapper():
    return adapted().get_base_model()


SEEN_BY_A_STEP = {
    "new data": (plain, new_data),
    "new data for the head": (plain, new_head_data),
    "assigned": (plain, assign),
    "assigned when compiled": (plain, lambda model: assign(torch.compile(model, backend="eager"))),
    "half": (plain, lambda model: model.half()),
    "module": (plain, new_module),
    "buffer": (plain, new_buffer),
    "vocabulary": (plain, lambda model: model.resize_token_embeddings(200, mean_resizing=False)),
    "adapter added": (plain, lambda model: with_adapter(model, lora())),
    "adapter switched": (adapted, lambda model: model.set_adapter("other")),
    "adapter disabled": (adapted, lambda model: model.base_model.disable_adapter_layers()),
    "adapter merged": (adapted, lambda model: model.merge_adapter()),
    "adapter merged and unloaded": (adapted, lambda model: model.merge_and_unload()),
    "adapter unloaded": (adapted, lambda model: model.unload()),
    "adapter rescaled": (adapted, rescale),
    "adapter rescaled inside": (inside_its_wrapper, rescale),
}
SEEN_BY_GENERATE = {
    "new data in the body": (plain, new_body_data),
    "attribute": (plain, lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0)),
    "hook": (plain, lambda model: model.model.norm.register_forward_hook(lambda *a: -a[2])),
    "strides": (plain, transposed_in_place),
    "layer deleted": (plain, fewer_layers),
    "config": (lambda: tiny_model("mistral"), lambda m: setattr(m.config, "sliding_window", 2)),
}
CHANGES = SEEN_BY_A_STEP | SEEN_BY_GENERATE


@pytest.mark.parametrize("name", CHANGES)
def test_generate_follows_a_change_and_a_step_refuses_it(name):
    build, change = CHANGES[name]
    model = build()
    with Engine(model, **SMALL) as engine:
        assert tokens(engine) == greedy(model, PROMPTS, 5)
        change(model)
        if name in SEEN_BY_A_STEP:
            with pytest.raises(StepError, match=r"model has changed.*recapture\(\)"):
                engine.step(BATCH, PROMPTS[0])
        with pytest.warns(AttnregWarning, match="captures its graphs again"):
            result = engine.generate(PROMPTS, max_new_tokens=5)
        assert result.token_ids == greedy(model, PROMPTS, 5) == tokens(engine)
        assert result.plan is engine.plan is engine.runner.plan
        expected = model(torch.tensor(PROMPTS[:1])).logits[0]
        tolerance = 2e-2 if name == "half" else 1e-4
        actual = engine.step(BATCH, PROMPTS[0])
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_values_written_in_place_and_a_new_end_token_need_no_capture():
    model = plain()
    with Engine(model, **SMALL) as engine:
        runner, before = engine.runner, tokens(engine)
        model.load_state_dict({k: noise(v) for k, v in model.state_dict().items()})
        endless = tokens(engine)
        assert endless == greedy(model, PROMPTS, 5) != before
        model.generation_config.eos_token_id = endless[0][1]
        assert tokens(engine) == greedy(model, PROMPTS, 5) != endless
        assert engine.runner is runner


def test_what_changes_no_result_is_not_taken_for_a_change():
    model = plain()
    with Engine(model, **SMALL) as engine:
        before = engine.step(BATCH, PROMPTS[0])
        model.train().requires_grad_(False).float()
        model.model.norm = model.model.norm
        Engine(model, **SMALL).close()
        assert torch.equal(engine.step(BATCH, PROMPTS[0]), before)
        assert tokens(engine) == greedy(model.eval(), PROMPTS, 5)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_recapture_keeps_the_cache_of_an_unchanged_plan(family):
    model = tiny_model(family)
    with Engine(model, driver=RecordedDriver(), **SMALL) as engine:
        engine.step(BATCH, PROMPTS[0])
        model.lm_head.weight = torch.nn.Parameter(noise(model.lm_head.weight))
        engine.recapture()
        actual = engine.step(Batch([1], [7], [[0]], [0]), [5])
    expected = model(torch.tensor([[*PROMPTS[0], 5]])).logits[0, -1:]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_new_plan_keeps_the_options_that_were_given():
    model = plain()
    with Engine(model, num_pages=5, **SMALL) as engine:
        model.bfloat16()
        engine.recapture()
        assert (engine.plan.config.dtype, engine.plan.config.max_seqs) == ("bfloat16", 2)
        assert (engine.runner.cache.kv[0].keys.dtype, engine.num_pages) == (torch.bfloat16, 5)


def test_an_engine_outlives_a_change_that_cannot_be_run():
    model = plain()
    with Engine(model, **SMALL) as engine:
        expected = tokens(engine)
        model.double()
        with pytest.raises(ModelError, match="float64"):
            engine.recapture()
        with pytest.raises(StepError, match="recapture"):
            engine.step(BATCH, PROMPTS[0])
        model.float()
        engine.recapture()
        assert tokens(engine) == expected


def test_a_capture_that_failed_is_tried_again(monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    with Engine(plain(), **SMALL) as engine:
        expected = tokens(engine)
        with monkeypatch.context() as patch:
            patch.setattr("attnreg.hf._engine.ModelRunner", fail)
            with pytest.raises(torch.OutOfMemoryError):
                engine.recapture()
        with pytest.raises(StepError, match=r"recapture\(\) failed"):
            engine.step(BATCH, PROMPTS[0])
        with pytest.warns(AttnregWarning, match="captures its graphs again"):
            assert tokens(engine) == expected


def test_a_closed_engine_does_not_capture_again():
    model = plain()
    engine = Engine(model, **SMALL)
    engine.close()
    assign(model)
    for call in (engine.recapture, lambda: tokens(engine)):
        with pytest.raises(StepError, match="close"):
            call()


def test_a_steps_check_does_not_grow_with_the_model():
    def calls(layers):
        model = with_adapter(tiny_model("llama", num_hidden_layers=layers), lora())
        events = []
        with Engine(model, mode="none", **SMALL) as engine:
            sys.setprofile(lambda *event: events.append(event[1]))
            try:
                engine._watch.poll()
            finally:
                sys.setprofile(None)
        return len(events)

    assert calls(1) == calls(6)


def test_the_watch_breaks_no_trace_of_other_code():
    module = torch.nn.Module()

    @torch.compile(backend="eager", fullgraph=True)
    def register(x):
        module.register_buffer("kept", x + 1)
        return module.kept

    with Engine(plain(), mode="none", **SMALL):
        assert register(torch.ones(1)).item() == 2
