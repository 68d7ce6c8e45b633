"""Layer specs from a model's published config."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnreg._specs.layers import AttentionSpec, Latent, Layer, StateSpec, StateTensor


@dataclass(frozen=True)
class ModelConfig:
    """What a config says of a model's layers, dtype and longest request."""

    layers: tuple[Layer, ...]
    dtype: str | None
    max_seq_len: int | None


def read_config(source: Any) -> ModelConfig:
    """Read a hub id, a folder, a JSON file, a dict or a transformers config."""
    from transformers import AutoConfig

    if isinstance(source, str | Path) and Path(source).is_file():
        source = json.loads(Path(source).read_bytes())
    if isinstance(source, dict):
        source = AutoConfig.for_model(**source)
    elif isinstance(source, str | Path):
        source = AutoConfig.from_pretrained(source, trust_remote_code=False)
    text = source.get_text_config(decoder=True)
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    types = getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers
    dtype = source.dtype and str(source.dtype).removeprefix("torch.")
    layers = tuple(_layer(text, name) for name in types)
    return ModelConfig(layers, dtype, getattr(text, "max_position_embeddings", None))


def _layer(config: Any, name: str) -> Layer:
    if name in ("mlp", "moe"):
        return None
    if name in ("conv", "linear_attention"):
        return StateSpec((StateTensor((config.hidden_size,)),))
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    latent = None
    if getattr(config, "kv_lora_rank", None):
        latent = Latent(config.kv_lora_rank, config.qk_rope_head_dim)
        head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    scalar = getattr(config, "query_pre_attn_scalar", None)
    return AttentionSpec(
        num_heads=heads,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=head_dim,
        scale=scalar and scalar**-0.5,
        window=getattr(config, windows[name]) if name in windows else None,
        chunked=name == "chunked_attention",
        soft_cap=getattr(config, "attn_logit_softcapping", None),
        sinks=config.model_type == "gpt_oss",
        latent=latent,
    )
