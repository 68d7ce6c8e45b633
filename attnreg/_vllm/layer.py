"""One of vLLM's attention layers, in attnreg's terms."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attnreg import AttentionSpec
from attnreg._vllm.refusals import check_engine, refuse

if TYPE_CHECKING:
    from attnreg._vllm.runtimes import Runtimes

KV_DTYPES = {
    "auto": "auto",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


class AttnregImpl(AttentionImpl):
    """A layer's settings. Its work is done by the `Runtimes` that each step brings as metadata.

    Attributes:
        spec: This rank's share of the layer.
        kv_dtype: The cache's dtype, by attnreg's name for it.
        sinks: In float32, once the weights are loaded.
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        check_engine(get_current_vllm_config())
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                f"{attn_type} attention": attn_type != AttentionType.DECODER,
                "layers that share another's KV cache": kv_sharing_target_layer_name is not None,
                f"a cache of {kv_cache_dtype}": kv_cache_dtype not in KV_DTYPES,
                **{f"the option {name}": value is not None for name, value in options.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.kv_dtype = KV_DTYPES[kv_cache_dtype]
        self.spec = AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_size,
            scale=float(scale),
            window=sliding_window,
            soft_cap=logits_soft_cap or None,
            sinks=sinks is not None,
        )
        self.sinks = self._model_sinks = sinks

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Convert the sinks once, and in place when weights are loaded again: graphs hold them."""
        if self.sinks is None or self._model_sinks is None:
            return
        if self.sinks is self._model_sinks:
            self.sinks = self._model_sinks.float()
        else:
            self.sinks.copy_(self._model_sinks)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: "Runtimes | None",
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The two scales are for fused quantisation, which vLLM uses only where it is offered."""
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        return attn_metadata.attend(layer, query, key, value, kv_cache, output)
