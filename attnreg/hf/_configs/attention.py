"""One layer's attention spec."""

import math

from attnreg._errors import ConfigError
from attnreg._specs.layers import AttentionSpec, Indexer, Latent
from attnreg.hf._configs import families
from attnreg.hf._configs.keys import HEAD_DIM, HEADS, KV_HEADS, WIDTH, Keys
from attnreg.hf._configs.layout import CHUNK, WINDOW, LayerType
from attnreg.hf._configs.needs import attention_needs

_SCALE = ("attention_multiplier", "attn_output_multiplier", "attn_config.softmax_scale")
_SOFT_CAP = ("attn_logit_softcapping", "max_attn_value")
_TOP_K = ("index_topk", "index_topk_blocks", "indexer_budget")
_INDEXER = {"num_heads": "index_n_heads", "head_dim": "index_head_dim", "top_k": "index_topk"}
# Each marks an indexer that scores groups of tokens, or keeps some tokens whatever their scores.
_OTHER_INDEXERS = (
    *("index_kpool", "index_pool_size", "index_compression", "index_block_size"),
    *("index_num_local_tokens", "index_num_sink_tokens", "index_local_tokens", "index_init_tokens"),
)


def attention_spec(keys: Keys, kind: LayerType, *, probed: bool) -> AttentionSpec:
    """In a `probed` model, a latent that no spec describes is cached as the heads it makes."""
    sliding = kind.attention == "sliding"
    heads, kv_heads, head_dim = _shape(keys, sliding)
    window = {"sliding": WINDOW, "chunked": (CHUNK,)}.get(str(kind.attention))
    needs = [*kind.needs, *attention_needs(keys)]
    latent = None
    if rank := keys.optional_count("kv_lora_rank"):
        rope_dim = keys.optional_count("qk_rope_head_dim") or 0
        head_dim = keys.count("qk_nope_head_dim") + rope_dim
        if rope_dim and not window:
            latent = Latent(rank, rope_dim)
        elif not probed:
            form = "with a window" if window else "with no rotary part"
            needs.append(f"latent attention {form} ({keys.quote('kv_lora_rank')})")
    indexer = _indexer(keys) if latent and kind.attention == "indexed" else None
    if kind.attention == "indexed" and not indexer:
        where = keys.quote(*_TOP_K) if keys.find(*_TOP_K) else "layer_types"
        needs.insert(0, f"a sparse-attention indexer unlike DeepSeek-V3.2's ({where})")
    return AttentionSpec(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        scale=_scale(keys, head_dim),
        window=keys.count(*window) if window else None,
        chunked=kind.attention == "chunked",
        soft_cap=keys.factor(*_SOFT_CAP),
        sinks=_has_sinks(keys, sliding),
        temperature_len=keys.optional_count("attn_temperature_len"),
        latent=latent,
        v_head_dim=keys.optional_count(*("swa_v_head_dim",) * sliding, "v_head_dim"),
        alibi=_has_alibi(keys),
        indexer=indexer,
        needs=tuple(needs),
    )


def _indexer(keys: Keys) -> Indexer | None:
    if not all(map(keys.get, _INDEXER.values())) or any(map(keys.get, _OTHER_INDEXERS)):
        return None
    counts = {field: keys.count(name) for field, name in _INDEXER.items()}
    return Indexer(**counts, shared=_shares_indices(keys))


def _shares_indices(keys: Keys) -> bool:
    if keys.find("indexer_types"):
        return bool(keys.entry("indexer_types") == "shared")
    if isinstance(pattern := keys.get("index_topk_pattern"), str):
        return pattern[keys.layer : keys.layer + 1] == "S"
    first = keys.get("index_skip_topk_offset")
    since = max(keys.layer + 1 - (first if isinstance(first, int) else 2), 0)
    return since % (keys.optional_count("index_topk_freq") or 1) != 0


def _has_alibi(keys: Keys) -> bool:
    if keys.family in families.ALIBI_UNLESS_POSITIONED and not keys.get("max_position_embeddings"):
        return True
    switches = [keys.get(name) for name in ("alibi", "use_alibi", "attn_config.alibi")]
    is_named = keys.get("position_embedding_type") == "alibi"
    return any(switches) or is_named or keys.family in families.ALIBI


def has_spans(keys: Keys, spec: AttentionSpec) -> bool:
    """Whether the layer would let the tokens of an image see each other."""
    if keys.family in families.SPANS_WHEN_SLIDING:
        return keys.get("use_bidirectional_attention") == "vision" and spec.kind == "sliding"
    return keys.family not in families.NO_SPANS


def _shape(keys: Keys, sliding: bool) -> tuple[int, int, int]:
    """Query heads, KV heads and head size. Sliding layers may have keys of their own."""

    def own(names: tuple[str, ...]) -> tuple[str, ...]:
        special = keys.find(*(f"swa_{name}" for name in names))
        return (special,) if special and sliding else names

    heads = keys.count(*own(HEADS))
    kv_names = ("multi_query_group_num",) if keys.get("multi_query_attention") else own(KV_HEADS)
    kv_heads = keys.count(*kv_names) if keys.find(*kv_names) else heads
    if keys.get("multi_query") and not keys.get("new_decoder_architecture", "n_head_kv"):
        kv_heads = 1
    if sliding and keys.family in families.DOUBLE_KV_HEADS_WHEN_SLIDING and kv_names == KV_HEADS:
        kv_heads *= 2
    if heads % kv_heads:
        raise ConfigError(f"{keys.quote(*kv_names)} does not divide {keys.quote(*own(HEADS))}")
    head_dim = keys.optional_count(*own(HEAD_DIM), "qk_nope_head_dim")
    return heads, kv_heads, head_dim or _implied_head_dim(keys, heads)


def _implied_head_dim(keys: Keys, heads: int) -> int:
    head_dim, rest = divmod(keys.count(*WIDTH), heads)
    # transformers' own models round down. In others, a remainder means a key we do not know.
    if rest and not keys.has_class:
        raise ConfigError(f"it has no head_dim, and {heads} does not divide {keys.quote(*WIDTH)}")
    return head_dim


def _scale(keys: Keys, head_dim: int) -> float | None:
    """`None` where it is the usual one."""
    usual = head_dim**-0.5
    if keys.family in families.SCALES:
        scale = families.SCALES[keys.family](head_dim)
    elif scalar := keys.factor("query_pre_attn_scalar"):
        scale = scalar**-0.5
    elif keys.get("scale_attn_weights") is False:
        scale = 1.0
    else:
        scale = keys.factor(*_SCALE) or usual * _yarn_correction(keys)
    if keys.get("scale_attn_by_inverse_layer_idx"):
        scale /= keys.layer + 1
    return None if scale == usual else scale


def _yarn_correction(keys: Keys) -> float:
    """Latent attention applies YaRN's correction to whole scores, not just to the rotary part."""
    rope = keys.find("rope_parameters", "rope_scaling")
    if not keys.get("kv_lora_rank") or keys.get(f"{rope}.rope_type") == "default":
        return 1.0
    weight = keys.factor(f"{rope}.mscale_all_dim") or 0
    stretch = max(keys.factor(f"{rope}.factor") or 1, 1)
    correction = 1 + 0.1 * weight * math.log(stretch)
    return correction * correction


def _has_sinks(keys: Keys, sliding: bool) -> bool:
    declared = keys.get("add_full_attention_sink_bias"), keys.get("add_swa_attention_sink_bias")
    by_family = families.SINKS + (families.SINKS_WHEN_SLIDING if sliding else ())
    return keys.family in by_family or bool(declared[sliding])
