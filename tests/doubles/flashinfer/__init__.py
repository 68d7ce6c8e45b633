"""A strict stand-in for FlashInfer 0.7.8 that computes real attention on the CPU.

It has the real names and defaults, and raises where the real kernels would misbehave in silence.
Each launch is one opaque call, so a recorded graph freezes its host arguments as CUDA does.
"""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from attnreg import Device, RecordedDriver, Registry, Support, kit
from attnreg_plugins import flashinfer, flashinfer_mla, triton
from attnreg_plugins import trtllm as trtllm_plugin
from tests.doubles.flashinfer import planned, trtllm
from tests.doubles.flashinfer.kernels import QueueDriver, machine
from tests.support.plugins import make_plugin

__all__ = ["QueueDriver", "check", "installed"]


@contextlib.contextmanager
def installed(device):
    """A scope in which `import flashinfer` gives the double, on the GPU of this name."""
    library = SimpleNamespace(
        __version__="0.7.8",
        BatchDecodeWithPagedKVCacheWrapper=planned.BatchDecodeWithPagedKVCacheWrapper,
        BatchPrefillWithPagedKVCacheWrapper=planned.BatchPrefillWithPagedKVCacheWrapper,
        BatchPrefillWithRaggedKVCacheWrapper=planned.BatchPrefillWithRaggedKVCacheWrapper,
        fast_decode_plan=planned.fast_decode_plan,
        decode=SimpleNamespace(
            trtllm_batch_decode_with_kv_cache=trtllm.trtllm_batch_decode_with_kv_cache
        ),
        prefill=SimpleNamespace(
            trtllm_batch_context_with_kv_cache=trtllm.trtllm_batch_context_with_kv_cache,
            trtllm_ragged_attention_deepseek=trtllm.trtllm_ragged_attention_deepseek,
        ),
        mla=SimpleNamespace(
            trtllm_batch_decode_with_kv_cache_mla=trtllm.trtllm_batch_decode_with_kv_cache_mla,
            get_batch_mla_module=planned.get_batch_mla_module,
        ),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flashinfer", library)
        machine.reset(Device.named(device))
        yield machine


def check(backend, device, **options):
    """The kit's report for a backend on the double."""
    # Trees' prefills go to triton, whose interpreter has no bfloat16. Plain torch stands in for it.
    features = triton.attnreg_backend().features
    stand_in = make_plugin("triton", Support(padding="EMPTY"), contract=2, features=features)
    options.setdefault("registry", Registry([flashinfer, flashinfer_mla, trtllm_plugin, stand_in]))
    with installed(device):
        return kit.check(backend, device=device, driver=RecordedDriver, **options)
