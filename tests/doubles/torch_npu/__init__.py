"""A strict stand-in for torch_npu on the CPU.

It computes real attention, and raises `Violation` wherever the vendor's rules are broken, even
where hardware would let it pass, hang or give wrong numbers.
"""

import contextlib
import sys
from types import SimpleNamespace

import torch

from tests.doubles.torch_npu import npu
from tests.doubles.torch_npu.npu import Violation
from tests.doubles.torch_npu.ops import (
    _npu_fused_infer_attention_score_get_max_workspace,
    npu_fused_infer_attention_score,
    npu_scatter_pa_kv_cache,
)

__all__ = [
    "Violation",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "npu",
    "npu_fused_infer_attention_score",
    "npu_scatter_pa_kv_cache",
]
__version__ = "2.14.0"
_C = SimpleNamespace(_weak_ref_tensor=torch.Tensor.detach)


@contextlib.contextmanager
def installed():
    """A scope in which `import torch_npu` gives this module, with a fresh device."""
    npu.state.__init__()
    sys.modules["torch_npu"] = sys.modules[__name__]
    try:
        yield
    finally:
        sys.modules.pop("torch_npu", None)
