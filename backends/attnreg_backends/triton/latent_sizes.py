"""The memory that a latent layer needs beyond the dense kernels'. It imports no kernel."""

from dataclasses import replace

from attnreg import AttentionSpec, Config
from attnreg_backends.expansion_sizes import can_expand, expansion_bytes
from attnreg_backends.triton import tiling
from attnreg_backends.triton.sparse_sizes import sparse_workspace_bytes


def expanded(config: Config, spec: AttentionSpec) -> tuple[Config, AttentionSpec]:
    """The plain layer that a latent one is once it has been expanded, out of any fp8 cache."""
    heads = AttentionSpec(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_heads,
        head_dim=spec.head_dim,
        v_head_dim=spec.head_value_dim,
        scale=spec.softmax_scale,
    )
    return replace(config, kv_dtype=config.dtype, tree_drafts=False), heads


def prompt_tiling(config: Config, spec: AttentionSpec) -> tiling.Tiling:
    return replace(tiling.tilings(*expanded(config, spec)).mixed[0], shortest=1)


def expands(config: Config, spec: AttentionSpec) -> bool:
    is_cpu = config.device.platform == "cpu"
    return can_expand(config, spec) and (is_cpu or tiling.fits(*expanded(config, spec)))


def workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """The kernels run in turn and share their scratch memory. Expanded heads lie behind it."""
    scratch = tiling.workspace_bytes(config, spec)
    if spec.indexer:
        scratch = max(scratch, sparse_workspace_bytes(config, spec))
    if not expands(config, spec):
        return scratch
    partials = 4 * prompt_tiling(config, spec).partial_floats(*expanded(config, spec))
    return max(scratch, partials) + expansion_bytes(config, spec)


def metadata_bytes(config: Config, spec: AttentionSpec) -> int:
    """With lists for the requests that stay absorbed, for the new tokens, and for one piece."""
    own, by_token = tiling.metadata_bytes(config, spec), 8 * config.step_tokens * bool(spec.indexer)
    if not expands(config, spec):
        return own + by_token
    rows = tiling.work_list_rows(prompt_tiling(config, spec), *expanded(config, spec))
    return 2 * own + by_token + 2 * 4 * tiling.ITEM_FIELDS * rows
