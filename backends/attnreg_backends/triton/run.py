"""Running a work list for one layer: the attention kernel, and the merge of what it split."""

from typing import Any, NamedTuple

import torch
import triton

from attnreg import AttentionSpec, KVCache, Step, warn_if_untested
from attnreg_backends.triton.attend import attend
from attnreg_backends.triton.launch import launch
from attnreg_backends.triton.layer import Layer, layer_of
from attnreg_backends.triton.merge import merge_parts
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.tiling import ceil_power_of_2
from attnreg_backends.triton.write import Packed, cache_argument, new_argument

_ALIGNMENT = 16


class Operands(NamedTuple):
    """What one layer's attention reads and fills.

    Attributes:
        query: `[tokens, heads, key_dim]`.
        out: `[tokens, heads, value_dim]`, contiguous.
        lse: `[tokens, heads]` in float32, contiguous, for the natural log-sum-exp.
        rests: The last columns of the keys, where `cache.keys` holds only the first.
        new: In a decode, the keys and values that the kernel is to store before it attends.
        slopes: `[heads]` in float32, for ALiBi.
        packed: Rows that Hopper's kernel can read in place of the cache's, if `takes_packed`.
    """

    query: torch.Tensor
    cache: KVCache
    out: torch.Tensor
    sinks: torch.Tensor | None = None
    lse: torch.Tensor | None = None
    rests: torch.Tensor | None = None
    new: tuple[torch.Tensor, torch.Tensor] | None = None
    slopes: torch.Tensor | None = None
    packed: Packed | None = None


class _Outputs(NamedTuple):
    """Parts leave their normalised results in `partials`, beside their softmax's `log_totals`."""

    out: torch.Tensor
    lse: torch.Tensor | None
    sinks: torch.Tensor | None
    partials: torch.Tensor
    log_totals: torch.Tensor
    slopes: torch.Tensor | None
    lookahead: torch.Tensor | None
    tree_mask: torch.Tensor | None
    positions: torch.Tensor | None


class Attention:
    """One work list, with the scratch memory for its parts."""

    def __init__(
        self, work: WorkList, spec: AttentionSpec, workspace: torch.Tensor, sm_count: int
    ) -> None:
        self.work, self._spec, self._sm_count = work, spec, sm_count
        floats = workspace[: 4 * work.partial_floats].view(torch.float32)
        rows = len(floats) // (spec.value_dim + 1)
        self._scratch = floats[:-rows], floats[-rows:]
        if work.tiling.fallback:  # that kernel is written in Gluon, which is experimental
            warn_if_untested("triton", triton.__version__, "the triton backend on Hopper")

    def takes_packed(self, operands: Operands, packed: Packed) -> bool:
        """Whether Hopper's kernel will run, and can take these rows for what the cache holds."""
        keys, values, rests = packed[:3]
        if not self.work.tiling.fallback or keys.dtype != operands.cache.keys.dtype:
            return False
        if not (keys.stride(1) and values.stride(1)):  # only `rests` may be the same for all heads
            return False
        is_aligned = (
            _is_aligned(keys) and _is_aligned(values) and (rests is None or _is_aligned(rests))
        )
        layer = layer_of(self._spec, operands.cache, operands.rests)
        return is_aligned and _can_copy(operands, layer)

    def run(
        self, step: Step, operands: Operands, *, always_merge: bool, follows_write: bool = False
    ) -> None:
        """`follows_write` says that the kernel that was launched last is `write_kv`'s."""
        work, tiling, shape = self.work, self.work.tiling, step.shape
        query, cache, out, sinks, lse, rests, new, slopes, packed = operands
        layer = layer_of(self._spec, cache, rests)
        trees = (step.tree_mask, step.device.positions) if tiling.tree else (None, None)
        outputs = _Outputs(out, lse, sinks, *self._scratch, slopes, work.lookahead(step), *trees)
        arguments = (
            *(work.table, work.items, step.page_table, step.page_table.stride(0)),
            *((query, *query.stride()[:2]), cache_argument(cache), rests, outputs),
            float(self._spec.softmax_scale),
        )
        programs = work.programs(shape) * layer.kv_heads
        if tiling.fallback and (packed or _can_copy(operands, layer)):
            from attnreg_backends.triton.hopper.kernel import run_hopper

            programs = min(programs, self._sm_count)
            run_hopper(programs, (*arguments, int(follows_write)), packed, layer, tiling)
        else:
            tiles = tiling.fallback or tiling
            writes = new and (
                new_argument(*new),
                *(step.slot_mapping, step.shares_pages, step.device.counts),
            )
            new_tokens = ceil_power_of_2(tiling.longest) if new else 0
            options: dict[str, Any] = {"num_warps": tiles.warps, "num_stages": tiles.stages}
            options |= {"maxnreg": tiles.registers} if tiles.registers else {}
            rest = (int(work.is_new), writes, work.shares, layer, tiles, new_tokens)
            launch(attend, programs, *arguments, *rest, **options)
        work.is_new = False

        if work.may_split(shape) or always_merge:
            rows = min(tiling.slot_rows, shape.max_query_len * layer.group)
            tiles_split = min(work.max_tiles(shape), work.split_tiles)
            merge_parts(work, tiles_split, outputs, rows, layer, self._sm_count)


def _can_copy(operands: Operands, layer: Layer) -> bool:
    """Whether the rows are on a GPU, and Triton can tell that each is aligned for its copies."""
    query, cache, rests = operands.query, operands.cache, operands.rests
    if query.is_cpu:
        return False
    addresses = query.data_ptr() | cache.keys.data_ptr() | cache.values.data_ptr()
    addresses |= 0 if rests is None else rests.data_ptr()
    return layer.is_aligned and not (addresses | query.stride(0) | query.stride(1)) % _ALIGNMENT


def _is_aligned(rows: torch.Tensor) -> bool:
    token_stride, head_stride, _ = rows.stride()
    return token_stride > 0 and not (rows.data_ptr() | token_stride | head_stride) % _ALIGNMENT
