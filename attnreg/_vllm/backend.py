"""What vLLM asks of a backend before it has any layers, or any cache."""

import functools
import math
from importlib.metadata import entry_points
from typing import ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend

from attnreg._vllm.builder import AttnregMetadataBuilder
from attnreg._vllm.layer import KV_DTYPES, AttnregImpl
from attnreg._vllm.planning import installed, our_layers, plan_for


class AttnregBackend(AttentionBackend):
    """It admits what some backend could serve. The resolver then gives each one's reasons.

    vLLM refuses, by name, every feature for which there is no `supports_` method here.

    Attributes:
        choice: The backend that the user named, or `None` for the resolver's.
    """

    choice: ClassVar[str | None]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(KV_DTYPES)

    @staticmethod
    def get_impl_cls() -> type[AttnregImpl]:
        return AttnregImpl

    @staticmethod
    def get_builder_cls() -> type[AttnregMetadataBuilder]:
        return AttnregMetadataBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Blocks of any size will do that divide into the kernels' pages."""
        config = get_current_vllm_config()
        page_sizes = (plan_for(config, layers).page_size for layers in our_layers(config))
        return math.lcm(default_block_size, *page_sizes)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


@functools.cache
def backend_class(name: str, entry_name: str | None) -> type[AttnregBackend]:
    """vLLM knows a backend by its class, which it finds again by module and name."""
    choice = entry_name and _backend_behind(entry_name)
    members = {"__module__": __package__, "choice": choice, "get_name": staticmethod(lambda: name)}
    return type(name, (AttnregBackend,), members)


def _backend_behind(entry_name: str) -> str:
    """A backend need not be named as its entry point is. One that failed to load always is."""
    sources = {entry.value for entry in entry_points(group="attnreg", name=entry_name)}
    loaded = (plugin.name for plugin in installed() if plugin.origin.split()[0] in sources)
    return next(loaded, entry_name)
