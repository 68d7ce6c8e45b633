"""The double is FlashInfer's like, and refuses what the real kernels would get wrong."""

import ast
import inspect
import operator
import re

import pytest
import torch

from attnreg import RecordedDriver
from tests.doubles import flashinfer
from tests.doubles.flashinfer import planned, trtllm
from tests.support.wheels import Wheel, both_ends

PREFILL, DECODE = "BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"
RAGGED = "BatchPrefillWithRaggedKVCacheWrapper"
METHODS = ("__init__", "plan", "run", "reset_workspace_buffer")


@pytest.fixture(params=both_ends("flashinfer-python"))
def wheel(request):
    return Wheel("flashinfer", request.param)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("decode.py", "trtllm_batch_decode_with_kv_cache"),
        ("prefill.py", "trtllm_batch_context_with_kv_cache"),
        ("mla/_core.py", "trtllm_batch_decode_with_kv_cache_mla"),
        ("mla/_batch_mla/_backends/_fa_common.py", "get_batch_mla_module"),
        ("prefill.py", "trtllm_ragged_attention_deepseek"),
        *(("prefill.py", f"{RAGGED}.{method}") for method in METHODS),
        ("decode.py", "fast_decode_plan"),
        *(("prefill.py", f"{PREFILL}.{method}") for method in METHODS),
        *(("decode.py", f"{DECODE}.{method}") for method in METHODS),
    ],
)
def test_the_double_has_the_real_signatures(wheel, path, name):
    real = wheel.signature(path, name).parameters
    double = operator.attrgetter(name)(trtllm if "trtllm" in name else planned)
    for place, ours in enumerate(inspect.signature(double).parameters.values()):
        if ours.kind is ours.POSITIONAL_OR_KEYWORD:
            assert (list(real)[place], real[ours.name].kind) == (ours.name, ours.kind)
        if ours.kind is not ours.VAR_KEYWORD:
            default = str(ours.default) if isinstance(ours.default, torch.dtype) else ours.default
            assert real[ours.name].default == default, ours.name


@pytest.mark.parametrize("method", ["plan", "run"])
@pytest.mark.parametrize("binding", ["batch_mla_binding.cu", "batch_mla_sm90_binding.cu"])
def test_the_mla_module_takes_the_real_arguments_in_order(wheel, binding, method):
    source = wheel.read(f"data/csrc/{binding}").decode().replace(" ADDITIONAL_FUNC_PARAMS", "")
    declared = re.search(rf"{method.title()}\((.*?)\);", source, re.DOTALL)[1]
    _, *ours = inspect.signature(getattr(planned._MlaModule, method)).parameters
    assert ours == [each.split()[-1] for each in declared.split(",")]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("jit/env.py", "has_flashinfer_jit_cache"),
        ("jit/env.py", "get_aot_artifacts"),
        ("jit/env.py", "AOTProvider.modules"),
        ("jit/env.py", "FLASHINFER_AOT_PROVIDERS"),
        ("jit/env.py", "FLASHINFER_CUBIN_DIR"),
        ("jit/cpp_ext.py", "get_cuda_path"),
        ("jit/cubin_loader.py", "load_cubin"),
        ("artifacts.py", "ArtifactPath.TRTLLM_GEN_FMHA"),
        ("artifacts.py", "CheckSumHash.TRTLLM_GEN_FMHA"),
    ],
)
def test_what_the_plugins_ask_of_an_installation_is_there(wheel, path, name):
    assert name in wheel.definitions(path)


def test_the_real_wrapper_runs_on_the_mask_offsets_that_trees_replace(wheel):
    run = wheel.definitions("prefill.py")[f"{PREFILL}.run"]
    assert "self._mask_indptr_buf" in ast.unparse(run)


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
