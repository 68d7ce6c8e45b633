import json

import pytest
from transformers import AutoTokenizer

from tests.support.cli import run_command
from tests.support.models import SMOLLM2, greedy, tiny_config, tiny_model, tiny_multimodal


@pytest.fixture
def generate(capsys):
    def run(*arguments):
        capsys.readouterr()
        return run_command(capsys, "generate", *arguments)

    return run


@pytest.fixture
def config_file(tmp_path):
    path = tmp_path / "tiny.json"
    path.write_text(tiny_config("nemotron_h").to_json_string(), encoding="utf-8-sig")
    return path


def test_the_demo_answers_in_text(generate):
    question = "What is the capital of France?"
    status, out, _ = generate(SMOLLM2, question, "--chat", "--mixed-sizes", 40)
    assert status == 0
    assert out.startswith(f"{question}\nThe capital of France is Paris.")
    assert "FULL_AND_PIECEWISE with reference on cpu" in out


def test_a_folder_gives_transformers_tokens_as_json(generate, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = tiny_model("llama", vocab_size=len(tokenizer))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompts = ["Hello there", "a"]
    status, out, _ = generate(tmp_path, *prompts, "--max-new-tokens", 4, "--mode", "full", "--json")
    record = json.loads(out)
    assert (status, record["mode"]) == (0, "FULL")
    assert record["token_ids"] == greedy(model, map(tokenizer.encode, prompts), 4)
    assert record["texts"] == tokenizer.batch_decode(record["token_ids"])
    assert record["steps"] == {"FULL": 4, "PIECEWISE": 0, "NONE": 0}


def test_with_no_tokenizer_bytes_are_the_tokens(generate, tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    status, out, err = generate(tmp_path, "hé\x1b", "--max-new-tokens", 3)
    (expected,) = greedy(model, [[0x68, 0xC3 % 128, 0xA9 % 128, 0x1B]], 3)
    assert status == 0
    assert out.startswith(f"hé\\x1b\n{' '.join(map(str, expected))}\n")
    assert "there is no tokenizer" in err


def test_a_family_whose_only_class_also_takes_images_runs_on_text(generate, tmp_path):
    model = tiny_multimodal("mistral3", tiny_config("mistral"))
    model.save_pretrained(tmp_path)
    status, out, _ = generate(tmp_path, "ab", "--max-new-tokens", 3, "--mode", "none", "--json")
    assert (status, json.loads(out)["token_ids"]) == (0, greedy(model, [[97, 98]], 3))


@pytest.mark.parametrize("in_config", [False, True])
def test_a_checkpoints_fp8_cache_is_named_once(generate, tmp_path, in_config):
    settings = {"quantization": {"kv_cache_quant_algo": "FP8"}}
    tiny_model("llama", **settings if in_config else {}).save_pretrained(tmp_path)
    if not in_config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    status, _, err = generate(tmp_path, "a", "--max-new-tokens", 1, "--mode", "none")
    assert status == 0
    assert err.count("kv_cache_quant_algo), and the cache is in float32") == 1


def test_a_key_that_transformers_would_ignore_stops_the_model(generate, tmp_path):
    tiny_config("llama", num_recursions=2).save_pretrained(tmp_path)
    status, _, err = generate(tmp_path, "a", "--random-weights")
    assert (status, "num_recursions=2" in err) == (2, True)


def test_random_weights_are_seeded_and_warnings_leave_the_json_alone(generate, config_file):
    common = (config_file, "abc", "--random-weights", "--max-new-tokens", 3, "--json")
    _, eager, _ = generate(*common, "--mode", "none")
    _, full, err = generate(*common, "--no-piecewise")
    assert json.loads(eager)["token_ids"] == json.loads(full)["token_ids"]
    assert json.loads(full)["mode"] == "FULL_DECODE_ONLY"
    assert "warning: FULL_AND_PIECEWISE was downgraded" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tp", 2], "generate runs in one"),
        (["--device", "ascend-910b"], "no npu device"),
        (["--backend", "refrence"], "did you mean reference"),
        (["--max-new-tokens", -1], "max_new_tokens must be"),
        (["--max-seq-len", 8], "max_seq_len is 8"),
        (["--speculative-tokens", 256], "speculative_tokens must be"),
        (["--chat"], "needs a tokenizer with a chat template"),
        ([""], "prompts[1] is empty"),
    ],
)
def test_bad_input_exits_2_with_the_cause(generate, config_file, arguments, cause):
    status, out, err = generate(config_file, "abc", "--random-weights", "--json", *arguments)
    assert (status, out) == (2, "")
    assert cause in err


def test_a_model_that_cannot_be_loaded_exits_2_with_the_cause(generate, config_file, tmp_path):
    tiny_config("llama").save_pretrained(tmp_path / "bare")
    tiny_model("llama").save_pretrained(tmp_path / "short")
    tiny_config("llama", num_hidden_layers=3).save_pretrained(tmp_path / "short")
    tiny_config("llama", vocab_size=2**36).save_pretrained(tmp_path / "huge")
    tiny_config("llama", architectures=["Grok1ForCausalLM"]).save_pretrained(tmp_path / "grok")
    for arguments, cause in [
        ([tmp_path / "grok", "--random-weights"], "transformers has no code"),
        ([config_file], "pass --random-weights"),
        ([tmp_path / "absent"], "there is no file or folder"),
        ([tmp_path / "bare"], "cannot load"),
        ([tmp_path / "short"], "lacks 9 of its weights"),
        ([tmp_path / "huge", "--random-weights"], "takes 16384 GiB"),
    ]:
        status, out, err = generate(*arguments, "abc")
        assert (status, out) == (2, "")
        assert cause in err
