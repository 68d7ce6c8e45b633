"""The conformance kit and a real model, through `ascend_fia` on the double."""

from pathlib import Path

import pytest
import torch
import transformers

import attnreg.hf
import attnreg.kit
from attnreg import Batch
from attnreg_plugins.ascend_fia import attnreg_driver
from tests.doubles import torch_npu
from tests.doubles.torch_npu.__main__ import ON_THE_DOUBLE
from tests.support.kit import small
from tests.support.models import SMOLLM2

SAVED = Path(__file__).parents[2] / "docs" / "verified" / "ascend_fia-double.json"


@pytest.fixture(autouse=True)
def device():
    with torch_npu.installed():
        yield


def test_the_kit_passes_as_the_saved_report_says():
    saved = attnreg.kit.Report.from_json(SAVED.read_bytes())
    names = small(each.case for each in saved.results)
    report = attnreg.kit.check("ascend_fia", **ON_THE_DOUBLE, only=[*names, "memory"])
    assert report.passed, str(report)
    assert report.ran_on is saved.ran_on is attnreg.kit.RanOn.DOUBLE
    assert saved.passed, "regenerate it: see tests/doubles/torch_npu/__main__.py"


def test_the_kit_catches_a_replay_with_stale_lengths(monkeypatch):
    from attnreg_backends.ascend.fia import FiaBackend

    def stale(self, metadata, step):
        self._updater.update(metadata.tasks, metadata.lengths)

    monkeypatch.setattr(FiaBackend, "replay", stale)
    assert attnreg.kit.check("ascend_fia", **ON_THE_DOUBLE, only=["decode"]).failures


def test_smollm2_gives_the_same_tokens_under_full_graphs_and_the_references_logits():
    try:  # its first layers alone, since the CPU is slow in float16
        model = transformers.AutoModelForCausalLM.from_pretrained(
            SMOLLM2, dtype=torch.float16, num_hidden_layers=4
        )
    except OSError as error:
        pytest.skip(f"{SMOLLM2} is not at hand: {error}")
    tokenize = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode
    long = tokenize("The sea was calm, and the boats came home. " * 20)[:125]
    prompts = [long, tokenize("The capital of France is"), tokenize("Hello")]
    limits = {"max_seqs": 4, "max_tokens": 160, "max_seq_len": 256, "page_size": 128}

    def start(**options):
        return attnreg.hf.Engine(model, decode_sizes=[4], **limits, **options)

    def logits_of(engine):
        tokens = long + tokenize(" and the boats came")
        logits = [engine.step(Batch([126], [0], [[1]]), tokens[:126], rows=[125])]
        for at in range(126, len(tokens)):
            logits.append(engine.step(Batch([1], [at], [[1, 0]]), [tokens[at]]))
        return torch.cat(logits).float()

    with start(device="ascend-910b", driver=attnreg_driver(), mode="FULL_DECODE_ONLY") as engine:
        graphs, logits = engine.generate(prompts, max_new_tokens=8), logits_of(engine)
    with start(device="ascend-910b", driver=attnreg_driver(), mode="NONE") as engine:
        eager = engine.generate(prompts, max_new_tokens=8)
    with start(backend="reference", mode="NONE") as engine:
        expected = logits_of(engine)
    assert graphs.plan.groups[0].backend == eager.plan.groups[0].backend == "ascend_fia"
    assert (graphs.steps["FULL"], eager.steps["FULL"]) == (7, 0)
    assert graphs.token_ids == eager.token_ids
    error = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 1e-2
