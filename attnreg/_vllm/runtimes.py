"""The `GroupRuntime`s behind one metadata builder. vLLM hands them to the layers as metadata."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import torch
from vllm.model_executor.layers.attention import Attention

from attnreg import Group, GroupRuntime, KVCache, PaddedBatch, Plan, StepError
from attnreg._vllm.planning import installed

NULL_BLOCK = 0
"""vLLM gives this block to no request."""


class Runtimes:
    """A runtime for each group of a plan: layers in one of vLLM's may differ in window or scale.

    Args:
        plan: It was resolved for `layers`.
        layers: Their caches are bound.
        shared_decodes: As in `GroupRuntime`.
    """

    def __init__(self, plan: Plan, layers: Sequence[Attention], shared_decodes: bool) -> None:
        self._plan = plan
        self._groups: dict[GroupRuntime, list[Attention]] = {}
        self._layers: dict[Attention, tuple[GroupRuntime, KVCache]] = {}
        self._first_layers: dict[GroupRuntime, Attention] = {}
        self._eager_batch: Callable[[int], PaddedBatch] | None = None
        with contextlib.ExitStack() as cleanup:
            for group in plan.groups:
                members = [layers[index] for index in group.layers]
                runtime = GroupRuntime(
                    plan,
                    group.index,
                    num_pages=len(members[0].kv_cache),
                    scratch_page=NULL_BLOCK,
                    shared_decodes=shared_decodes,
                    registry=installed(),
                )
                self._groups[cleanup.enter_context(runtime)] = members
                self._layers |= {each: (runtime, _cache_of(each, plan, group)) for each in members}
            # vLLM has no call for the end of a builder. It drops it, along with its graphs.
            weakref.finalize(self, cleanup.pop_all().close).atexit = False

    def warm_up(self, batch: PaddedBatch) -> None:
        """Run steps that are all padding, so that no kernel is compiled while requests wait."""
        tokens = self._plan.config.query_len
        slots = batch.slot_mapping.new_full((tokens,), -1)
        empty = dataclasses.replace(batch, query_starts=(0,), slot_mapping=slots)
        for runtime, (layer, *_) in self._groups.items():
            query, key, value = (
                slots.new_zeros((tokens, heads, layer.head_size), dtype=layer.dtype)
                for heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
            )
            kinds = [(False, False), (True, False), *[(False, True)] * runtime.takes_ragged_decodes]
            for decode, ragged in kinds:
                runtime.load(dataclasses.replace(empty, decode=decode, ragged_decode=ragged))
                runtime.derive()
                runtime.attention(query, key, value, self._layers[layer][1], sinks=layer.impl.sinks)

    def load_graph(self, batch: PaddedBatch) -> None:
        """Get ready for the capture or the replay of a full graph."""
        self._load(batch, captured=True)

    def load_later(self, batch: Callable[[int], PaddedBatch]) -> None:
        """Load a step, given the plan's query length, if and when a layer's Python runs."""
        self._eager_batch = batch

    def attend(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        out: torch.Tensor,
    ) -> torch.Tensor:
        if self._eager_batch is not None:
            self._load(self._eager_batch(self._plan.config.query_len), captured=False)
        runtime, cache = self._layers[layer]
        # vLLM makes new views when it has settled the cache's size, but of the same memory.
        if kv_cache.data_ptr() != cache.keys.data_ptr():
            raise StepError(f"the KV cache of {layer.layer_name} has moved since start-up")
        # Each pass derives anew, so that a capture records it even after a warm-up on one step.
        if self._first_layers.setdefault(runtime, layer) is layer:
            runtime.derive()
        return runtime.attention(query, key, value, cache, sinks=layer.impl.sinks, out=out)

    def _load(self, batch: PaddedBatch, captured: bool) -> None:
        self._eager_batch = None
        self._first_layers.clear()
        for runtime in self._groups:
            is_mixed = batch.ragged_decode and not runtime.takes_ragged_decodes
            own = dataclasses.replace(batch, ragged_decode=False) if is_mixed else batch
            runtime.load(own, captured=captured)


def _cache_of(layer: Attention, plan: Plan, group: Group) -> KVCache:
    """vLLM's is `[blocks, heads, tokens, keys and values]`, and holds fp8 as plain bytes."""
    pages = layer.kv_cache.view(getattr(torch, plan.config.kv_dtype)).transpose(1, 2)
    keys, values = pages.chunk(2, -1)
    if not plan.config.fp8_kv:
        return KVCache(keys, values)
    plugins = (installed()[offer.backend] for offer in group.served_by.offers)
    if all("tensor_scales" in plugin.info.features for plugin in plugins):
        return KVCache(keys, values, layer._k_scale, layer._v_scale)
    return KVCache(keys, values, layer._k_scale_float, layer._v_scale_float)
