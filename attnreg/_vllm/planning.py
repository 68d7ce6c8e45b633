"""From vLLM's config and layers to a `Plan`."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from attnreg import (
    BackendInfo,
    CacheLayout,
    Config,
    Device,
    Need,
    Plan,
    Refusal,
    Registry,
    Spec,
    Support,
    hookimpl,
    resolve,
)
from attnreg._vllm.layer import AttnregImpl
from attnreg._vllm.refusals import check_layer

installed = functools.cache(Registry.discover)


def our_layers(config: VllmConfig) -> list[list[Attention]]:
    """This rank's layers that were given to attnreg, in sets that one plan can serve."""
    sets = collections.defaultdict(list)
    for layer in get_layers_from_vllm_config(config, Attention).values():
        if isinstance(layer.impl, AttnregImpl):
            check_layer(layer)
            sets[layer.attn_backend, layer.impl.kv_dtype, *cache_shape(layer)].append(layer)
    return list(sets.values())


def cache_shape(layer_or_spec: Any) -> tuple[int, int]:
    return layer_or_spec.num_kv_heads, layer_or_spec.head_size


def plan_for(
    config: VllmConfig,
    layers: Sequence[Attention],
    page_size: int | None = None,
    query_len: int | None = None,
) -> Plan:
    """Resolve for layers that were given one backend name, and whose caches are alike.

    Args:
        config: vLLM's.
        layers: They hold this rank's share of the heads already.
        page_size: The size of vLLM's blocks, if that is settled.
        query_len: Tokens a request in a decode; by default, with all of its drafts.
    """
    drafts = config.num_speculative_tokens
    options = Config(
        device=Device.detect(current_platform.device_type),
        dtype=str(layers[0].dtype),
        kv_dtype=layers[0].impl.kv_dtype,
        mode=config.compilation_config.cudagraph_mode.name,
        backend=layers[0].attn_backend.choice or (),
        speculative_tokens=drafts if query_len is None else query_len - 1,
        max_seqs=config.scheduler_config.max_num_seqs,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        max_seq_len=config.model_config.max_model_len + drafts,
        page_size=page_size,
    )
    registry = Registry(_InVllm(plugin, layers, drafts) for plugin in installed())
    registry.failures += installed().failures
    return resolve([layer.impl.spec for layer in layers], options, registry=registry)


class _InVllm:
    """A plugin that also refuses where it needs something that vLLM cannot give."""

    def __init__(self, plugin: Any, layers: Sequence[Attention], drafts: int) -> None:
        self._plugin, self._layers, self._drafts = plugin, layers, drafts

    @hookimpl
    def attnreg_backend(self) -> BackendInfo:
        return self._plugin.info  # type: ignore[no-any-return]

    @hookimpl
    def attnreg_report(self, config: Config, spec: Spec) -> Support | Refusal:
        report: Support | Refusal = self._plugin.report(config, spec)
        if isinstance(report, Support) and (reasons := list(self._obstacles(report))):
            return Refusal(*reasons)
        return report

    @hookimpl
    def attnreg_unavailable(self, config: Config) -> object:
        return self._plugin.unavailable(config)

    @hookimpl
    def attnreg_build(self, context: object) -> object:
        return self._plugin.build(context)

    def _obstacles(self, support: Support) -> Iterator[str]:
        if support.layout is CacheLayout.CONTIGUOUS:
            yield "needs contiguous keys and values, and vLLM's cache interleaves them"
        if self._drafts and Need.HOST_LENGTHS in support.needs:
            yield "needs exact lengths on the host, which vLLM lacks in speculative decoding"
        by_head = any(layer._k_scale.numel() > 1 for layer in self._layers)
        if by_head and "tensor_scales" not in self._plugin.info.features:
            yield "does not support tensor_scales, and the cache has a scale for each head"
