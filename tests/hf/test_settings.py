"""Settings that come with a model, and that an engine does not apply."""

import pytest

from attnreg import AttnregWarning
from attnreg.hf import Engine
from tests.support.models import greedy, random_prompts, tiny_model

pytestmark = pytest.mark.filterwarnings("error::attnreg.AttnregWarning")

PROMPTS = random_prompts(7, 2)
SMALL = {"max_seqs": 2, "max_tokens": 8, "max_seq_len": 32, "mode": "none"}


@pytest.fixture(scope="module")
def running():
    model = tiny_model("llama")
    with Engine(model, **SMALL) as engine:
        yield model, engine


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("do_sample", True),
        ("repetition_penalty", 5.0),
        ("num_beams", 2),
        ("no_repeat_ngram_size", 2),
        ("min_new_tokens", 3),
        ("suppress_tokens", [0]),
        ("forced_bos_token_id", 0),
        ("stop_strings", "."),
        ("cache_implementation", "quantized"),
        ("next_years_setting", False),
    ],
)
def test_a_generation_setting_that_is_left_out_is_named(running, monkeypatch, name, value):
    model, engine = running
    monkeypatch.setattr(model.generation_config, name, value, raising=False)
    with pytest.warns(AttnregWarning, match=f"leaves out {name}="):
        engine.generate(PROMPTS, max_new_tokens=1)


def test_settings_that_change_no_token_pass_in_silence(running, monkeypatch):
    model, engine = running
    defaults = model.generation_config._get_default_generation_params()
    idle = {"temperature": 0.3, "top_k": 2, "length_penalty": 2.0, "bad_words_ids": None}
    for name, value in {**defaults, **idle, "use_cache": False}.items():
        monkeypatch.setattr(model.generation_config, name, value)
    assert engine.generate(PROMPTS, max_new_tokens=4).token_ids == greedy(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("kv_dtype", "said"), [(None, "the cache is in float32"), ("fp8", "does not load the scales")]
)
def test_a_checkpoints_fp8_cache_is_not_passed_over(kv_dtype, said):
    model, scheme = tiny_model("llama"), {"type": "float", "num_bits": 8, "dynamic": False}
    model.config.quantization_config = {"quant_method": "modelopt", "kv_cache_scheme": scheme}
    with pytest.warns(AttnregWarning, match=f"kv_cache_scheme.*{said}"):
        Engine(model, kv_dtype=kv_dtype, **SMALL).close()
