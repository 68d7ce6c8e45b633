"""Models that are compiled, or wrapped by PEFT."""

import pytest
import torch

from attnreg import AttnregWarning, ModelError
from attnreg.hf import generate
from tests.support.models import greedy, lora, random_prompts, tiny_model, with_adapter

PROMPTS = random_prompts(7, 2)
VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}


def tokens(model):
    return generate(model, PROMPTS, max_new_tokens=5, strict=True).token_ids


def never(graph, inputs):
    raise AssertionError("the model's own compiler was called")


def whole(model):
    return torch.compile(model, backend=never)


def in_place(model):
    model.compile(backend=never)
    return model


def forwards(model):
    for module in (model, model.model, model.model.layers[0].self_attn):
        module.forward = torch.compile(module.forward, backend=never)
    return model


def submodules(model):
    layers = model.model.layers
    layers[0].self_attn, layers[1] = whole(layers[0].self_attn), in_place(layers[1])
    layers[0] = whole(layers[0])
    model.model = whole(model.model)
    return model


@pytest.mark.parametrize("compiled", [whole, in_place, forwards, submodules])
def test_a_compiled_model_runs_from_its_plain_code(compiled):
    with pytest.warns(AttnregWarning, match="pass compile=True"):
        assert tokens(compiled(tiny_model("llama"))) == greedy(tiny_model("llama"), PROMPTS, 5)


@pytest.mark.parametrize(
    "config",
    [
        lambda peft: lora(),
        lambda peft: lora(use_dora=True),
        lambda peft: lora(target_modules=["embed_tokens", "lm_head"], modules_to_save=["norm"]),
        lambda peft: peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        lambda peft: lora(layer_replication=[(0, 2), (1, 2)]),
    ],
    ids=["lora", "dora", "ends", "ia3", "copied-layers"],
)
def test_an_adapter_in_the_layers_runs(config):
    model = with_adapter(tiny_model("llama"), config(pytest.importorskip("peft")))
    assert tokens(model) == greedy(model, PROMPTS, 5) != greedy(tiny_model("llama"), PROMPTS, 5)


def test_an_adapter_on_a_latents_projection_is_absorbed_with_it():
    model = with_adapter(tiny_model("deepseek_v3"), lora(target_modules=["kv_b_proj"]))
    with pytest.warns(AttnregWarning, match="each step multiplies its matrix out"):
        actual = tokens(model)
    assert actual == greedy(model, PROMPTS, 5) != greedy(tiny_model("deepseek_v3"), PROMPTS, 5)


def test_a_mixed_peft_model_runs():
    model = pytest.importorskip("peft").get_peft_model(tiny_model("llama"), lora(), mixed=True)
    assert tokens(model) == greedy(model, PROMPTS, 5) != greedy(tiny_model("llama"), PROMPTS, 5)


def test_a_compiled_peft_model_runs():
    model = with_adapter(tiny_model("llama"), lora())
    with pytest.warns(AttnregWarning, match="pass compile=True"):
        assert tokens(whole(model)) == greedy(model, PROMPTS, 5)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda peft: peft.PromptTuningConfig(**VIRTUAL), "virtual tokens"),
        (lambda peft: peft.PrefixTuningConfig(**VIRTUAL), "virtual tokens"),
        (lambda peft: lora(alora_invocation_tokens=[3, 4]), "switched on by tokens"),
    ],
    ids=["prompt", "prefix", "alora"],
)
def test_an_adapter_that_needs_its_wrapper_is_refused(config, cause):
    model = with_adapter(tiny_model("llama"), config(pytest.importorskip("peft")))
    with pytest.raises(ModelError, match=cause):
        tokens(model)


def test_a_wrapper_that_changes_the_logits_is_refused():
    def negate(module, args, output):
        output.logits.neg_()

    model = with_adapter(tiny_model("llama"), lora())
    model.register_forward_hook(negate)
    with pytest.raises(ModelError, match="its wrapper changes the logits"):
        tokens(model)
