"""Whole generations on the default backends, with chunked prompts and requests that wait."""

import json

import pytest

from attnreg import GraphMode
from attnreg._cli import main
from attnreg.hf import generate
from tests.support.models import greedy, random_prompts, tiny_config, tiny_model

DEVICE = "cuda"
PROMPTS = random_prompts(40, 1, 9, 3)
LIMITS = {"max_seqs": 2, "max_tokens": 16}


def check_tokens(family, **options):
    model = tiny_model(family).to(DEVICE)
    result = generate(model, PROMPTS, max_new_tokens=10, strict=True, **LIMITS, **options)
    assert result.token_ids == greedy(model, PROMPTS, 10)
    return result


@pytest.mark.parametrize("mode", GraphMode)
def test_each_mode_gives_the_greedy_tokens(mode):
    result = check_tokens("llama", mode=mode)
    assert result.steps[mode.mixed_mode]
    assert bool(result.steps["FULL"]) == mode.has_decode_graphs


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "lfm2", "nemotron_h", "qwen3_next"])
def test_other_families_give_the_greedy_tokens(family):
    assert not check_tokens(family).steps["NONE"]


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_compiled_models_give_the_greedy_tokens(family):
    assert not check_tokens(family, compile=True).steps["NONE"]


@pytest.mark.parametrize("options", ["", "--kv-dtype fp8", "--speculative-tokens 2"])
def test_the_command_runs_on_the_detected_device(options, tmp_path, capsys):
    tiny_config("llama").to_json_file(path := tmp_path / "config.json")
    flags = f"--random-weights --max-tokens 16 --max-new-tokens 4 --json {options}"
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(path), "a prompt that is longer than one step", "b", *flags.split()])
    record = json.loads(capsys.readouterr().out)
    assert (record["backends"], record["steps"]["NONE"]) == (["triton"], 0)
    assert [len(ids) for ids in record["token_ids"]] == [4, 4]
