"""The double is FlashInfer's like, and refuses what the real kernels would get wrong."""

import inspect

import pytest
import torch

from attnreg import RecordedDriver
from tests.doubles import flashinfer
from tests.doubles.flashinfer import planned, trtllm

PREFILL, DECODE = "BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"
METHODS = ("__init__", "plan", "run", "reset_workspace_buffer")


def resolve(root, path):
    for name in path.split("."):
        root = getattr(root, name)
    return root


@pytest.mark.parametrize(
    "path",
    [
        "decode.trtllm_batch_decode_with_kv_cache",
        "prefill.trtllm_batch_context_with_kv_cache",
        "mla.trtllm_batch_decode_with_kv_cache_mla",
        "mla.get_batch_mla_module",
        "fast_decode_plan",
        *(f"{wrapper}.{method}" for wrapper in (PREFILL, DECODE) for method in METHODS),
    ],
)
def test_the_double_has_the_real_signatures(path):
    real = inspect.signature(resolve(pytest.importorskip("flashinfer"), path)).parameters
    module = trtllm if "trtllm" in path else planned
    double = resolve(module, path if path.startswith("Batch") else path.rpartition(".")[2])
    for place, ours in enumerate(inspect.signature(double).parameters.values()):
        if ours.kind is ours.POSITIONAL_OR_KEYWORD:
            assert list(real)[place] == ours.name
        if ours.kind is not ours.VAR_KEYWORD:
            assert real[ours.name].default == ours.default


@pytest.fixture
def call():
    """A valid TRTLLM-gen decode of two requests."""
    keys, values = torch.randn(2, 4, 2, 16, 64, dtype=torch.bfloat16)
    with flashinfer.installed("b200"):
        yield {
            "query": torch.randn(2, 4, 64, dtype=torch.bfloat16),
            "kv_cache": (keys, values),
            "workspace_buffer": torch.zeros(2**16, dtype=torch.uint8),
            "block_tables": torch.tensor([[0, 1], [2, 3]], dtype=torch.int32),
            "seq_lens": torch.tensor([3, 5], dtype=torch.int32),
            "max_seq_len": 8,
            "out": torch.empty(2, 4, 64, dtype=torch.bfloat16),
            "multi_ctas_kv_counter_buffer": torch.zeros(1024, dtype=torch.uint8),
        }


@pytest.mark.parametrize(
    ("name", "spoil", "rule"),
    [
        ("block_tables", lambda table: table.long(), "packed int32"),
        ("block_tables", lambda table: table[:, :1], "packed int32"),
        ("block_tables", lambda table: table[:1], "a table row"),
        ("kv_cache", list, "tuple"),
        ("kv_cache", lambda kv: (kv[0], kv[1].mT.contiguous().mT), "same strides"),
        ("multi_ctas_kv_counter_buffer", lambda counters: counters + 1, "counters are zero"),
        ("multi_ctas_kv_counter_buffer", lambda counters: counters[:64], "counters fit"),
        ("q_len_per_req", lambda _: 3, "multiple of q_len_per_req"),
    ],
)
def test_a_broken_rule_raises(call, name, spoil, rule):
    assert trtllm.trtllm_batch_decode_with_kv_cache(**call).isfinite().all()
    with pytest.raises(ValueError, match=rule):
        trtllm.trtllm_batch_decode_with_kv_cache(**{**call, name: spoil(call.get(name))})


def test_a_graph_freezes_max_seq_len_and_reads_lengths_afresh(call):
    driver = RecordedDriver()
    driver.begin()
    trtllm.trtllm_batch_decode_with_kv_cache(**call)
    graph, before = driver.end(), call["out"].clone()
    call["seq_lens"][:] = torch.tensor([0, 8])
    graph.replay()
    assert call["out"][0].isnan().all()
    assert not torch.equal(call["out"][1], before[1])
    call["seq_lens"][1] = 9
    with pytest.raises(ValueError, match="past the max_seq_len"):
        graph.replay()
