"""The kernels compile for other GPUs and fit their shared memory. Nothing is run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from attnreg import Config, Indexer, Latent
from attnreg_backends.triton.tiling import tilings
from tests.backends.triton_cases import heads

pytest.importorskip("triton")
from tests.support.cross_compile import compile_kernels


@pytest.mark.parametrize(
    ("device", "shared_kib", "spec", "kv_dtype"),
    [
        ("rtx4090", 99, heads(8, 1, 256, soft_cap=30.0), "e5m2"),
        ("mi300x", 64, heads(8, 1, 256, soft_cap=30.0), "fp8"),
        ("b200", 227, heads(16, 16, 192, latent=Latent(512, 64)), "auto"),
    ],
)
def test_the_largest_heads_fit(device, shared_kib, spec, kv_dtype):
    # The other kernels do not depend on the head size, so one other vendor's compiler suffices.
    only = None if device == "mi300x" else {"attend", "merge"}
    kernels = compile_kernels(spec, device, only=only, kv_dtype=kv_dtype)
    assert {"attend", "merge"} <= {kernel.name for kernel in kernels}
    assert max(kernel.metadata.shared for kernel in kernels) <= shared_kib * 1024


def test_hoppers_own_kernel_fits_with_keys_wider_than_values():
    # The test of trees builds the other kernels for Hopper. They hold no tile of keys or values.
    spec, only = heads(2, 1, 256, v_head_dim=128), {"attend", "attend_hopper"}
    kernels = compile_kernels(spec, "h100", only=only, kv_dtype="fp8", max_seqs=1)
    assert "attend_hopper" in {kernel.name for kernel in kernels}
    assert max(kernel.metadata.shared for kernel in kernels) <= 227 * 1024


def test_sparse_kernels_touch_no_key_before_the_last_kernel_is_done():
    indexer, names = Indexer(num_heads=16, head_dim=32, top_k=32), {"_score", "_attend"}
    spec = heads(16, 16, 48, latent=Latent(32, 16), indexer=indexer)
    kernels = compile_kernels(spec, "h100", only=names, max_seq_len=64)
    assert {kernel.name for kernel in kernels} == names
    for kernel in kernels:
        # Older releases of Triton write the wait as assembly.
        *_, before, after = re.split(
            "griddepcontrol.wait|grid_dependency_wait", kernel.asm["ttgir"]
        )
        assert "tt.load" in before
        for operation in ("async_copy_global_to_local", "tt.store"):
            assert (operation in before, operation in after) == (False, True)


def test_other_limits_need_no_other_kernels():
    small = Config(device="h100", max_seqs=4, max_tokens=64, max_seq_len=128)
    large = Config(device="h100", max_seqs=512, max_tokens=8192, max_seq_len=2**17)
    assert tilings(small, heads(32, 8, 128)) == tilings(large, heads(32, 8, 128))


@pytest.mark.parametrize(
    ("device", "drafts", "rows"), [("h100", 1, 8), ("h100", 2, 16), ("a100", 0, 16)]
)
def test_a_decode_has_half_tiles_on_hopper_if_a_request_fits_one(device, drafts, rows):
    config = Config(device=device, speculative_tokens=drafts)
    decodes = tilings(config, heads(32, 8, 128)).decodes
    assert {(each.rows, each.request_tiles) for each in decodes} == {(rows, 1)}


def test_interpreting_first_does_not_break_compiling_for_hopper():
    pytest.importorskip("triton", minversion="3.7")
    script = """
from tests.support.toy import FULL, Engine
Engine([FULL], backend="triton", mode="NONE")
import triton.experimental.gluon.language as gl, triton.language as tl
assert gl.static_range is tl.static_range
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
