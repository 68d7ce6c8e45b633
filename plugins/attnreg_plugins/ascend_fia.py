"""Plugin for Huawei's fused infer attention (FIA), and for graphs on Ascend NPUs."""

import importlib.metadata
from collections.abc import Iterator

from packaging.version import Version

import attnreg
from attnreg import (
    TESTED_VERSIONS,
    AttentionSpec,
    BackendInfo,
    CacheLayout,
    Config,
    GraphSupport,
    Need,
    Padding,
    Refusal,
    Support,
    hookimpl,
)
from attnreg_backends.ascend import DOCUMENTED_HEAD_DIMS, MASK_SIZE

LEAST_VERSION, _ = TESTED_VERSIONS["torch-npu"]
# The vendor's documents disagree on block sizes. This one alone meets them all.
PAGE_SIZE = 128
ITEM_BYTES = 2


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="ascend_fia",
        summary="Huawei's fused infer attention, on Ascend NPUs",
        contract=2,
        kinds=("full", "sliding"),
        platforms=("npu",),
        libraries=("torch-npu",),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    if reasons := list(_obstacles(config, spec)):
        return Refusal(*reasons)
    reason = (
        "its lengths are rebound before each replay, but a mixed batch's graph would need "
        "requests with no query, which FIA is not known to take there"
    )
    if spec.head_dim not in DOCUMENTED_HEAD_DIMS:
        reason += f"; head size {spec.head_dim} is undocumented, so it is tried at start-up"
    return Support(
        GraphSupport.UNIFORM_BATCH,
        reason,
        priority=50,
        page_sizes=(PAGE_SIZE,),
        layout=CacheLayout.CONTIGUOUS,
        # A graph is captured on padding alone, and that has to be a real call.
        padding=Padding.QUERY,
        needs=(Need.HOST_LENGTHS,),
        # The query and the output that all captured calls share.
        workspace_bytes=2 * config.decode_tokens * spec.num_heads * spec.head_dim * ITEM_BYTES,
        metadata_bytes=MASK_SIZE**2,
    )


def _obstacles(config: Config, spec: AttentionSpec) -> Iterator[str]:
    if config.dtype == "float32":
        yield "dtype must be float16 or bfloat16, not float32"
    if spec.head_dim % 16:
        yield f"head size {spec.head_dim} is not a multiple of 16"
    for what, value, most in (
        ("head size", spec.head_dim, 256),
        ("the number of heads", spec.num_heads, 256),
        ("the ratio of query to KV heads", spec.num_heads // spec.num_kv_heads, 64),
        ("KV heads x head size", spec.num_kv_heads * spec.head_dim, 65_535),
        ("max_seqs", config.max_seqs, 4096),
        ("max_tokens", config.step_tokens, 65_536),
        ("max_seq_len", config.max_seq_len, 262_144),
    ):
        if value > most:
            yield f"{what} must be at most {most}, not {value}"


@hookimpl
def attnreg_unavailable() -> str | None:
    try:
        version = importlib.import_module("torch_npu").__version__
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return f"torch_npu is not installed; run {_install()}, and install the CANN toolkit"
        return f"torch_npu fails to import ({error}); check the CANN toolkit, then run {_install()}"
    if Version(version).release < Version(LEAST_VERSION).release:
        return f"torch_npu {version} is older than {LEAST_VERSION}; run {_install()}"
    return None


def _install() -> str:
    """Each torch_npu pins one minor of torch, so the newest would replace the user's."""
    torch = Version(importlib.metadata.version("torch"))
    return f'pip install "torch-npu=={torch.major}.{torch.minor}.*"'


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.ascend.fia import FiaBackend

    return FiaBackend(context)


@hookimpl
def attnreg_driver() -> object:
    from attnreg_backends.ascend.driver import NpuDriver

    return NpuDriver()
