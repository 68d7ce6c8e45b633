import json

import pytest

from tests.support.cli import run_command

TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 64,
    "dtype": "float32",
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("attnreg.bench._timing.REPEATS", 1)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return tmp_path / "config.json"


def test_the_table_has_a_row_for_each_step_and_the_reasons_of_the_rest(model, capfd):
    only = ("--only", "reference", "--only", "FlashInfer")
    status, out, err = run_command(capfd, "bench", model, *only, "--mode", "none")
    assert status == 0
    assert "group 0 (full): 2 heads" in out
    assert [line.split()[-1] for line in out.splitlines() if "prefill " in line] == ["reference"]
    assert "not flashinfer: " in out
    assert "group 0, reference: decode-one takes" in err


def test_explain_and_generate_choose_by_the_saved_result(model, capfd):
    saved = model.with_name("times.json")
    status, out, _ = run_command(capfd, "bench", model, "--only", "reference", "--json")
    assert status == 0
    assert all({"group", "backend", "case", "us"} <= {*row} for row in json.loads(out)["results"])
    saved.write_text(out, "utf-16")  # as PowerShell redirects it
    _, out, _ = run_command(capfd, "explain", model, "--measurements", saved)
    assert "backend  reference, chosen by measurement" in out
    options = ("--random-weights", "--max-new-tokens", 2, "--measurements", saved)
    _, out, _ = run_command(capfd, "generate", model, "Hi", *options)
    assert "with reference, chosen by measurement, on cpu" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("bench", "--only", "tritn"), "did you mean triton"),
        (("bench", "--only", "state"), "none of them serves this model's kinds of layer"),
        (("bench", "--backend", "triton"), "--only"),
        (("explain", "--measurements", __file__), "cannot read the measurements"),
        (("explain", "--measurements", "absent.json"), "absent.json"),
    ],
)
def test_bad_input_is_refused(model, capfd, arguments, cause):
    status, out, err = run_command(capfd, arguments[0], model, *arguments[1:])
    assert (status, out) == (2, "")
    assert cause in err
