"""Plugin for attnreg's own Triton kernels."""

from packaging.version import Version

import attnreg
from attnreg import (
    AttentionSpec,
    BackendInfo,
    Config,
    GraphSupport,
    Need,
    Padding,
    Refusal,
    Support,
    hookimpl,
)
from attnreg_backends.triton.latent_sizes import expands, metadata_bytes, workspace_bytes
from attnreg_backends.triton.sparse_sizes import sparse_limits
from attnreg_backends.triton.tiling import fits

MAX_HEAD_DIM = 512
MAX_LATENT = (512, 64)


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="triton",
        summary="attnreg's paged kernels, balanced over each step's real lengths",
        contract=2,
        kinds=("full", "sliding", "chunked", "mla"),
        features=(
            *("soft_cap", "sinks", "temperature", "fp8_kv", "tensor_scales", "lse", "value_width"),
            *("shared_kv", "alibi", "spans", "indexer", "expanded_latent", "tree_drafts"),
        ),
        platforms=("cuda", "rocm", "cpu"),
        libraries=("triton",),
        interpreted_on=("cpu",),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    platform, capability = config.device.platform, config.device.capability
    reasons = []
    if platform == "cuda" and capability < 80:
        reasons.append(f"needs SM80 or newer, not SM{capability}")
    if platform == "cuda" and capability < 89 and config.kv_dtype == "float8_e4m3fn":
        reasons.append(f"an e4m3 cache needs SM89 or newer, not SM{capability}; e5m2 works")
    if platform == "rocm" and capability != 942:
        reasons.append("of AMD's GPUs, its tiles are sized for gfx942 alone")
    if not spec.latent and (size := max(spec.head_dim, spec.value_dim)) > MAX_HEAD_DIM:
        reasons.append(f"head size {size} is above {MAX_HEAD_DIM}")
    reasons += sparse_limits(config, spec) if spec.indexer else ()
    if spec.latent and (spec.latent.rank > MAX_LATENT[0] or spec.latent.rope_dim > MAX_LATENT[1]):
        reasons.append("the latent is wider than {} + {}".format(*MAX_LATENT))
    if platform != "cpu" and not reasons and not fits(config, spec):
        chip = f"{'gfx' if platform == 'rocm' else 'SM'}{capability}"
        reasons.append(f"{config.dtype} heads this wide exceed {chip}'s shared memory")
    if reasons:
        return Refusal(*reasons)
    return Support(
        GraphSupport.ALWAYS,
        "its grids are fixed, and the device schedules the work from each step's lengths",
        priority=_priority(config, spec),
        padding=Padding.EMPTY,
        workspace_bytes=workspace_bytes(config, spec),
        needs=(Need.PREFILL_LENGTHS,) * expands(config, spec),
        metadata_bytes=metadata_bytes(config, spec),
    )


def _priority(config: Config, spec: AttentionSpec) -> int:
    if config.device.platform == "cpu":
        return -100  # interpreted: for tests, not for speed
    if spec.latent:
        # FlashInfer's kernel is the faster one once arithmetic bounds a decode.
        has_few_rows = spec.num_heads * config.query_len <= 32
        return 80 if has_few_rows and config.device.capability == 90 else 30
    # Its tiles were tuned on Hopper. On SM10x the vendor's kernels come first.
    return 40 if config.device.capability // 10 == 10 else 60


@hookimpl
def attnreg_unavailable(config: Config) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}): pip install triton"
    if config.device.platform != "cpu":
        return None
    if config.dtype == "bfloat16":
        return "on the CPU, Triton's interpreter cannot compute in bfloat16; try float32"
    if Version(triton.__version__).release < (3, 7):
        return "the interpreter, which runs it on the CPU, needs Triton 3.7: pip install -U triton"
    return None


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.triton import latent
    from attnreg_backends.triton.backend import TritonBackend

    spec = context.spec
    assert isinstance(spec, AttentionSpec)
    if expands(context.config, spec):
        return (latent.ExpandingSparseBackend if spec.indexer else latent.ExpandingBackend)(context)
    return (latent.SparseBackend if spec.indexer else TritonBackend)(context)
