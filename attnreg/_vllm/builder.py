"""vLLM's metadata builder: it turns each step into a `PaddedBatch`, and finds its graph."""

import dataclasses

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec as KVCacheSpec

from attnreg import PaddedBatch
from attnreg._vllm.planning import cache_shape, our_layers, plan_for
from attnreg._vllm.refusals import check_layer, refuse
from attnreg._vllm.runtimes import Runtimes

logger = init_logger("vllm.attnreg")  # vLLM shows only the loggers under its own name

_NO_GRAPH, _MIXED = -1, 0


class AttnregMetadataBuilder(AttentionMetadataBuilder):
    """Serves the layers of one of vLLM's groups, which share a block table.

    vLLM does not say whether a step will replay a full graph. So any step that has a graph's shape
    is loaded for that graph. If the layers' Python runs after all, it is loaded again for that.
    """

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        by_name = vllm_config.compilation_config.static_forward_context
        self._layers = [by_name[name] for name in layer_names]
        for layer in self._layers:
            check_layer(layer)
        self._query_len: int = 1 + vllm_config.num_speculative_tokens
        self._runtimes: dict[int, Runtimes] = {}
        # By tokens and requests: the query length of a decode graph, or `_MIXED`.
        self._graphs: dict[tuple[int, int], int] = {}

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        """The weakest report among the backends of the layers that have such a cache."""
        levels = (
            group.served_by.level
            for layers in our_layers(vllm_config)
            if cache_shape(layers[0]) == cache_shape(kv_cache_spec)
            for group in plan_for(vllm_config, layers, kv_cache_spec.block_size).groups
        )
        return AttentionCGSupport[min(levels).name]

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Runtimes:
        """Load a step that is all padding. An idle rank replays its graphs on such steps too."""
        step = common_attn_metadata
        tokens, requests = shape = step.num_actual_tokens, step.num_reqs
        is_decode = self.vllm_config.compilation_config.cudagraph_mode.separate_routine()
        query_len = self._graphs[shape] = tokens // requests if is_decode else _MIXED
        runtimes = self._runtimes_for(query_len, step)
        runtimes.load_graph(dataclasses.replace(_batch(step, is_decode), query_starts=(0,)))
        return runtimes

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Runtimes:
        step = common_attn_metadata
        refuse({"attention that is not causal": step.causal is not True})
        tokens, longest = step.num_actual_tokens, step.max_query_len
        graph = self._graphs.get((tokens, step.num_reqs), _NO_GRAPH)
        if graph in (_MIXED, longest) and step.slot_mapping.shape[0] == tokens:
            runtimes = self._runtimes_for(graph, step)
            runtimes.load_graph(_batch(step, decode=graph != _MIXED))
        else:
            runtimes = self._runtimes_for(longest if longest in self._runtimes else _MIXED, step)
        runtimes.load_later(lambda query_len: _eager_batch(step, query_len))
        return runtimes

    def _runtimes_for(self, query_len: int, step: CommonAttentionMetadata) -> Runtimes:
        """Those whose decodes have this length: a drafter's are shorter than its target's.

        They are made in vLLM's warm-up, since only then is there a cache, and a final graph mode.
        """
        query_len = self._query_len if query_len == _MIXED else query_len
        if query_len not in self._runtimes:
            config = self.vllm_config
            plan = plan_for(config, self._layers, self.kv_cache_spec.block_size, query_len)
            for group in plan.groups:
                names = " and ".join(offer.backend for offer in group.served_by.offers)
                logger.info_once("attnreg serves %s attention with %s.", group.spec.kind, names)
            logger.debug("attnreg's plan for %s:\n%s", self.layer_names, plan)
            runtimes = Runtimes(plan, self._layers, config.cache_config.enable_prefix_caching)
            runtimes.warm_up(_batch(step, decode=False))
            self._runtimes[query_len] = runtimes
        return self._runtimes[query_len]


def _batch(step: CommonAttentionMetadata, decode: bool) -> PaddedBatch:
    return PaddedBatch(
        query_starts=step.query_start_loc_cpu.numpy(),
        seq_lens=step.seq_lens,
        page_table=step.block_table_tensor,
        slot_mapping=step.slot_mapping,
        decode=decode,
        host_seq_lens=step.seq_lens_cpu_upper_bound.numpy(),
    )


def _eager_batch(step: CommonAttentionMetadata, query_len: int) -> PaddedBatch:
    """In a decode each request has a context, and `query_len` tokens or, if ragged, fewer."""
    query_lens = np.diff(step.query_start_loc_cpu.numpy()[: step.num_reqs + 1])
    has_context = step.seq_lens_cpu_upper_bound.numpy() > query_lens
    batch = _batch(step, decode=bool(((query_lens == query_len) & has_context).all()))
    batch.ragged_decode = not batch.decode and bool(((query_lens <= query_len) & has_context).all())
    return batch
