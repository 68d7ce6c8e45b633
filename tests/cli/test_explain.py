import json
from pathlib import Path

import pytest

from attnreg import Plan, Registry
from tests.support.cli import run_command

PUBLISHED = Path(__file__).parents[3] / "shared" / "cases" / "configs"
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "max_position_embeddings": 163840}
TWO_LAYERS = {**LLAMA_8B, "num_hidden_layers": 2}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(model, options=""):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        return run_command(capsys, "explain", model, *options.split())

    return run


@pytest.fixture
def plan(explain):
    def run(model, options):
        status, out, err = explain(model, f"{options} --json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_json_is_a_plan_with_the_configs_defaults(explain):
    status, out, err = explain(LLAMA_8B, "--device H100 --mode full-decode-only --json")
    plan = Plan.from_json(out)
    assert (status, err, plan.mode) == (0, "", "FULL_DECODE_ONLY")
    assert (plan.config.dtype, plan.config.max_seq_len) == ("bfloat16", 131072)
    assert explain(LLAMA_8B, "--device h100 --mode FULL_DECODE_ONLY")[1] == f"{plan}\n"


@pytest.mark.parametrize(
    ("stored", "options", "dtype", "assumed"),
    [
        ("float32", "--device h100", "bfloat16", True),
        ("float32", "--device cpu", "float32", False),
        ("float32", "--device h100 --dtype fp32", "float32", False),
        ("float16", "--device h100 --kv-dtype float16", "float16", False),
        (None, "--device h100", "bfloat16", True),
    ],
)
def test_an_assumed_dtype_is_announced(explain, stored, options, dtype, assumed):
    _, out, err = explain({**LLAMA_8B, "dtype": stored}, f"{options} --json")
    assert json.loads(out)["config"]["dtype"] == dtype
    assert ("bfloat16 is assumed; --dtype" in err) == assumed


def test_a_checkpoints_fp8_cache_is_not_passed_over_in_silence(explain):
    scheme = {"type": "float", "num_bits": 8, "dynamic": False}
    model = {**LLAMA_8B, "quantization_config": {"kv_cache_scheme": scheme}}
    status, _, err = explain(model, "--device h100")
    assert status == 0
    assert "(quantization_config.kv_cache_scheme), and the cache is in bfloat16" in err
    assert "--kv-dtype fp8" in err
    assert explain(model, "--device h100 --kv-dtype fp8")[2] == ""
    scheme["num_bits"] = 4
    assert "a format that attnreg lacks" in explain(model, "--device h100 --kv-dtype fp8")[2]


def test_an_assumed_length_is_announced(explain):
    assert "8192 is assumed" in explain({"model_type": "mamba"}, "--device cpu")[2]
    assert "--max-seq-len" not in explain({"model_type": "mamba"}, "--max-seq-len 9")[2]


@pytest.mark.parametrize(("tp", "heads"), [(4, (8, 2)), (16, (2, 1))])
def test_tp_divides_heads_and_repeats_kv_heads(plan, tp, heads):
    (group,) = plan(LLAMA_8B, f"--device h100 --tp {tp}")["groups"]
    assert (group["num_heads"], group["num_kv_heads"]) == heads


def test_every_group_is_printed_when_one_has_no_backend(explain):
    model = {**TWO_LAYERS, "layer_types": ["full_attention", "[red]new\x1b"]}
    status, out, err = explain(model, "--device h100 --json")
    served, unserved = json.loads(out)["groups"]
    assert (status, unserved["layers"], unserved["backend"]) == (2, [1], None)
    assert served["backend"]
    assert all("(layer_types)" in " ".join(why) for why in unserved["rejected"].values())
    assert "no backend can serve" in err
    assert err.count("(layer_types)") == 1

    status, out, err = explain(model, "--device h100")
    assert status == 2
    assert out.index("group 0 (full)") < out.index("not triton: does not support layers of type")
    assert "[red]new\\x1b" in out
    assert "\x1b" not in out + err


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("./absent", "--device cpu", "no file or folder './absent'"),
        ("./absent", "--device h10", "did you mean h100?"),
        ("./absent", "--device cpu --backend tritn", "did you mean triton?"),
        ("./absent", "--device cpu --mode ful", "did you mean FULL?"),
        (LLAMA_8B, "--device h100 --tp 3", "tp=3 does not divide 32 query heads"),
        (LLAMA_8B, "--device h100 --no-piecewise --mode piecewise --strict", "strict"),
    ],
)
def test_bad_input_exits_2_with_the_cause(explain, model, options, cause):
    status, out, err = explain(model, f"{options} --json")
    assert (status, out) == (2, "")
    assert cause in err


def test_nemotron_h_keeps_piecewise_graphs_and_each_layers_place(plan):
    found = plan({"model_type": "nemotron_h", "hybrid_override_pattern": "M-*EM"}, "--device h100")
    layers = {group["kind"]: group["layers"] for group in found["groups"]}
    assert (found["mode"], layers) == ("FULL_AND_PIECEWISE", {"state": [0, 4], "full": [2]})


def test_blackwell_keeps_full_graphs_for_speculative_decodes(plan):
    found = plan(LLAMA_8B, "--device b200 --speculative-tokens 3")
    assert (found["mode"], found["groups"][0]["backend"]) == ("FULL_AND_PIECEWISE", "trtllm")
    assert {size % 4 for size in found["decode_sizes"]} == {0}


@pytest.mark.parametrize(
    ("model", "device", "backend"),
    [
        (DEEPSEEK_V3, "h100", "flashinfer_mla"),
        (DEEPSEEK_V3, "b200", "flashinfer_mla"),
        (LLAMA_8B, "ascend-910b", "ascend_fia"),
    ],
)
def test_vendor_backends_are_chosen(plan, model, device, backend):
    assert plan(model, f"--device {device}")["groups"][0]["backend"] == backend


@pytest.mark.parametrize("device", ["cpu", "a100", "h100", "b200", "rtx5090", "ascend-910b"])
def test_gpt_oss_never_gets_a_backend_without_sinks(plan, device):
    registry = Registry.discover()
    for group in plan({"model_type": "gpt_oss"}, f"--device {device}")["groups"]:
        assert group["sinks"]
        assert all("sinks" in registry[name].info.features for name in group["reports"])


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not at hand")
@pytest.mark.parametrize("device", ["h100", "b200"])
def test_published_configs(explain, plan, device):
    for path in PUBLISHED.iterdir():
        status, out, _ = explain(path, f"--device {device}")
        assert (status, "the top 2048 tokens" in out) == (0, "V3.2" in path.name)
    sparse = plan(PUBLISHED / "DeepSeek-V3.2.json", f"--device {device}")
    assert (sparse["mode"], sparse["groups"][0]["backend"]) == ("FULL_AND_PIECEWISE", "triton")
    grok = plan(PUBLISHED / "grok-2.json", f"--device {device}")
    assert (grok["mode"], grok["groups"][0]["backend"]) == ("FULL_AND_PIECEWISE", "triton")
