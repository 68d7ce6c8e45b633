"""The kit on a caller's own layers, and a run in several parts."""

import json
from dataclasses import replace

import pytest

from attnreg import AttentionSpec, Config, ConfigError, Mamba2, StateSpec, StateTensor, kit
from tests.kit import kernels
from tests.kit.broken import registry_with
from tests.support.cli import run_command

LAYER = AttentionSpec(num_heads=12, num_kv_heads=2, head_dim=40, window=24, sinks=True)
MAMBA = StateSpec.of(Mamba2(num_heads=6, head_dim=8, state_size=8, groups=2))
LIMITS = {"max_seqs": 3, "max_tokens": 20, "max_seq_len": 50}
CONFIG = Config(device="cpu", dtype="float16", tp=2, page_size=8, speculative_tokens=2, **LIMITS)


def test_cases_keep_the_caller_s_options_and_reach_its_limits():
    report = kit.check("reference", spec=LAYER, config=CONFIG, only=["large_steps", "longest"])
    assert report.tally == "2 passed"
    assert report.results[0].summary == (
        "float16, 6/1 heads of 40, pages of 8, sliding window of 24, sinks, decodes of 3 tokens, "
        "one of 2 ranks, ALWAYS; max_seqs 3, max_tokens 20, max_seq_len 50"
    )


def test_a_fault_that_only_the_caller_s_shape_has_is_caught_and_ends_the_run():
    registry = registry_with(kernels.builder(kernels.HeadsInWholeTiles))
    report = kit.check("subject", registry=registry, spec=LAYER, config=CONFIG, fail_fast=True)
    assert [(each.case, each.status) for each in report.results] == [
        ("report", "passed"),
        ("decode", "failed"),
    ]


def test_each_group_of_a_model_is_checked_or_said_not_to_be():
    unnamed = StateSpec([StateTensor((4, 3)), StateTensor((2, 50), "float32")])
    layers = [MAMBA, LAYER, None, MAMBA, unnamed]
    only = ["group_0_stacked", "group_1_decode", "group_2_stacked"]
    report = kit.check("state", spec=layers, config=CONFIG, only=only)
    assert [each.status for each in report.results] == ["passed", "not run", "passed"]
    assert report.results[1].not_run == "does not serve sliding layers"


def test_a_feature_that_the_kit_cannot_compute_is_not_passed():
    registry = registry_with(kernels.builder(kernels.Kernel), features=["rotation"])
    layer = AttentionSpec(num_heads=2, num_kv_heads=1, head_dim=32, needs=("rotation",))
    report = kit.check("subject", registry=registry, device="cpu", spec=layer)
    assert (report.status, report.results[1].not_run) == (
        "not run",
        "the kit cannot check rotation",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spec": "llama"}, "must be a spec"),
        ({"spec": [None]}, "no layer"),
        ({"config": {"tp": 2}}, "must be an attnreg.Config"),
        ({"spec": LAYER, "config": Config(device="cpu", tp=5)}, "does not divide"),
        ({"config": CONFIG, "device": "h100"}, "the config's is cpu"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        kit.check("reference", **arguments)


def test_the_command_checks_a_model(capsys, tmp_path):
    shapes = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tmp_path / "config.json"
    model.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2, **shapes}))
    options = "--device cpu --kv-dtype fp8 --tp 2 --case stacked --json"
    status, out, _ = run_command(capsys, "check", "reference", "--model", model, *options.split())
    (result,) = kit.Report.from_json(out).results
    assert (status, result.status) == (0, "passed")
    assert "float8_e4m3fn KV, 2/1 heads of 24" in result.summary


def test_cases_that_ran_apart_make_one_report(capsys, tmp_path):
    for case in kit.cases("reference", device="cpu", only=["mla", "sinks"]):
        case.test(save_to=tmp_path)
    arguments = "check", "reference", "--device", "cpu", "--merge", tmp_path, "--json"
    status, out, _ = run_command(capsys, *arguments)
    report = kit.Report.from_json(out)
    assert (status, report.ran_on) == (0, "recorded driver")
    assert [each.case for each in report.results if each.status == "passed"] == ["sinks", "mla"]
    assert report.results[1].not_run == "no report of it was saved"


def test_reports_merge_away_from_their_device(capsys, tmp_path):
    (case,) = kit.cases("triton", device="h100", only=["report"])
    case.test(save_to=tmp_path)
    _, out, _ = run_command(capsys, "check", "triton", "--merge", tmp_path, "--json")
    names = [each.case for each in kit.Report.from_json(out).results]
    assert names == [each.name for each in kit.cases("triton", device="h100")]
    assert names != [each.name for each in kit.cases("triton", device="cpu")]


def test_a_merge_keeps_failures_and_refuses_strangers():
    passed = kit.check("reference", device="cpu", only=["head_64"])
    failure = kit.Failure("eager", "it is off", "a slip")
    failed = replace(passed, results=(replace(passed.results[0], failure=failure),))
    assert kit.Report.merge([failed, passed]) == kit.Report.merge([passed, failed]) == failed
    for stranger in ({"backend": "flex"}, {"libraries": {"torch": "1.0"}}, {"ran_on": "double"}):
        with pytest.raises(ConfigError, match="the reports are of different"):
            kit.Report.merge([passed, replace(passed, **stranger)])


def test_a_config_alone_drops_no_feature():
    cases = kit.cases("reference", config=Config(device="cpu", dtype="float32"))
    assert {"lse", "speculative", "tree_drafts", "fp8_kv"} <= {case.name for case in cases}


def test_a_config_may_have_more_drafts_than_the_small_steps_have_tokens():
    config = Config(device="cpu", speculative_tokens=63, tree_drafts=True)
    assert [*map(str, kit.cases("reference", config=config, only=["decode"]))] == ["decode"]
