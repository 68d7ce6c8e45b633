"""Where configs come from, and how broken ones are refused."""

import contextlib
import copy
import json

import huggingface_hub
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from attnreg import AttentionSpec, ModelError
from attnreg.hf._configs import ModelConfig, read_config
from attnreg.hf._configs.sources import MAX_BYTES, MAX_DEPTH

CONFIG = {
    "model_type": "mistral",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 8,
    "max_position_embeddings": 99,
    "torch_dtype": "float16",
    "time_step_limit": [0.0, float("inf")],
}
TEXT = json.dumps(CONFIG, indent=2)
SPEC = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=16, window=8)
EXPECTED = ModelConfig((SPEC, SPEC), "float16", 99)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(TEXT)
    return path


def test_every_kind_of_source_reads_the_same(file, monkeypatch):
    hub = {("some/model", "config.json"): str(file)}
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: hub[key])
    loaded = transformers.AutoConfig.from_pretrained(file.parent)
    for source in (file, str(file), file.parent, CONFIG, loaded, "some/model"):
        assert read_config(source) == EXPECTED


def test_an_unreachable_hub_is_not_retried(monkeypatch):
    def unreachable(url):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", pytest.fail)
    with pytest.raises(ModelError, match=r"no file or folder 'some/modle'\n.*no network"):
        read_config("some/modle")


def test_a_dict_is_left_as_it_was():
    config = {**CONFIG, "layer_types": ["new", "new"], "rope_scaling": {"type": "default"}}
    before = copy.deepcopy(config)
    read_config(config)
    assert config == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_read_the_same(file, encoding, newline):
    file.write_text(TEXT, encoding=encoding, newline=newline)
    assert read_config(file) == EXPECTED


def test_a_models_own_code_is_not_run(file):
    (file.parent / "own.py").write_text("raise SystemExit('remote code ran')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    file.write_text(json.dumps({**CONFIG, **own}))
    assert read_config(file.parent).layers == EXPECTED.layers


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace('layers": 2,', 'layers": 2').encode(), "line 5, column 3: not valid JSON"),
        (b"", "line 1, column 1: not valid JSON"),
        (b'{\n"name": "caf\xe9"}', "line 2: not valid utf-8"),
        (b"[]", "must hold a JSON object"),
        (b"{}", "has no num_hidden_layers"),
        (b" " * MAX_BYTES + b"{}", "larger than 16 MiB"),
        (b"[" * 100_000, "nested more than 32 levels"),
        (b'{"a":' * (MAX_DEPTH + 1) + b"1" + b"}" * (MAX_DEPTH + 1), "nested more than 32 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(ModelError, match=f"config.json: .*{cause}"):
        read_config(file)


@pytest.mark.parametrize("model_type", ["qwen3", "brand_new"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000; the limit is 10,000"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_attention_heads": "4"}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 does not divide"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"attn_logit_softcapping": float("inf")}, "attn_logit_softcapping"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"hybrid_override_pattern": "M*M"}, "hybrid_override_pattern has 3 entries"),
        ({"layer_types": ["chunked_attention"] * 2}, "attention_chunk_size"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(model_type, keys, cause):
    with pytest.raises(ModelError, match=cause):
        read_config({**CONFIG, "model_type": model_type, **keys})


def test_a_mistyped_path_suggests_its_neighbour(file):
    with pytest.raises(ModelError, match=r"no file or folder .*did you mean .*config\.json"):
        read_config(file.parent / "confg.json")
    file.unlink()
    with pytest.raises(ModelError, match=r"config\.json: cannot read it: No such file"):
        read_config(file.parent)


@pytest.mark.parametrize(
    ("source", "cause"), [({"model_type": "vit"}, "generates text"), (7, "transformers config")]
)
def test_what_is_no_language_model_is_refused(source, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(source)


@settings(max_examples=300)
@given(
    st.sampled_from(["mistral", "gemma2", "nemotron_h", "brand_new"]),
    st.dictionaries(
        st.sampled_from([*CONFIG, "layer_types", "text_config", "kv_lora_rank", "architectures"]),
        st.sampled_from([None, 0, -3, 1.5, "x", [], [[1]], {"a": 1}, True, 10**400, float("nan")]),
        max_size=2,
    ),
)
def test_junk_is_read_or_refused_but_never_crashes(model_type, junk):
    with contextlib.suppress(ModelError):
        assert read_config({**CONFIG, "model_type": model_type, **junk}).layers
