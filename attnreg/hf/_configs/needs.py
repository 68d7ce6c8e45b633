"""What a config asks of attention beyond a spec's fields, in words and with its key."""

from collections.abc import Iterator

from attnreg.hf._configs import families
from attnreg.hf._configs.keys import Keys
from attnreg.hf._configs.sharing import SHARED_KV

# Features, each with the keys that switch it on.
_SWITCHES = {
    "a relative position bias": ("relative_attention_num_buckets", "rel_extent"),
    "cross attention": ("is_encoder_decoder", "add_cross_attention", "cross_layer_interval"),
    "a bidirectional prefix": ("prefix_lm", "attn_config.prefix_lm"),
    "a dynamic mask": ("keep_window_size",),
    "dual chunk attention": ("dual_chunk_attention_config",),
    "block-sparse attention": ("sparse_config", "blocksparse_block_size"),
    "layers with parts left out": ("skip",),
}


def attention_needs(keys: Keys) -> Iterator[str]:
    """Each thing that the layer's attention does and that no field of a spec says."""
    if keys.family in families.NEEDS:
        yield f"{families.NEEDS[keys.family]} ({keys.quote('model_type')})"
    for feature, names in _SWITCHES.items():
        yield from (f"{feature} ({keys.quote(name)})" for name in names if keys.get(name))
    if keys.get("position_embedding_type") in ("relative_key", "relative_key_query"):
        yield f"a position bias ({keys.quote('position_embedding_type')})"
    if keys.layer in (keys.indices("cross_attention_layers") or ()):
        yield "cross attention (cross_attention_layers)"
    if key := _bidirectional_key(keys):
        yield f"bidirectional attention ({keys.quote(key)})"
    if (shared := keys.get(*SHARED_KV)) and shared == keys.get("num_hidden_layers"):
        yield f"another model's keys and values ({keys.quote(*SHARED_KV)})"


def _bidirectional_key(keys: Keys) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    # Other models carry an `is_decoder` of false too, and ignore it.
    is_encoder = keys.family in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    signs = {
        "use_bidirectional_attention": keys.get("use_bidirectional_attention") in (True, "all"),
        "is_causal": keys.get("is_causal") is False,
        "causal": keys.get("causal") is False,
        "is_decoder": is_encoder and keys.get("is_decoder") is False,
        "architectures": "ForMaskedLM" in str(keys.get("architectures")),
    }
    return next((key for key, found in signs.items() if found), None)
