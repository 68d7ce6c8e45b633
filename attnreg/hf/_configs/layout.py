"""Which type each layer has."""

import re
from typing import NamedTuple

from attnreg._errors import ConfigError
from attnreg._specs.layers import MAX_LAYERS
from attnreg._specs.validate import check_count
from attnreg.hf._configs import families
from attnreg.hf._configs.keys import LAYERS, Keys

PATTERN = "hybrid_override_pattern"
WINDOW = (
    "sliding_window",
    "sliding_window_size",
    "attention_window_size",
    "interleaved_sliding_window",
    "window_size",
)
CHUNK = "attention_chunk_size"
LISTS = ("layer_types", "layers_block_type", PATTERN, "attention_layers")
_FULL_EVERY = ("sliding_window_pattern", "global_attn_every_n_layers", "global_attn_every_n")
_INDICES = ("attn_layer_indices", "full_attn_idxs")
# Each says which layers have attention and which a state.
PLACEMENTS = (*LISTS, *_INDICES, "full_attention_interval", "attn_layer_period", "attn_type_list")
# They matter only to layers that slide, so leaving them unread misses nothing.
WINDOW_KEYS = (*WINDOW, "use_sliding_window", "max_window_layers")


class LayerType(NamedTuple):
    """What a layer holds.

    Attributes:
        attention: `full`, `sliding`, `chunked`, `indexed`, or `None` for no attention.
        needs: Set where the type is one that attnreg does not know.
    """

    attention: str | None = None
    state: bool = False
    needs: tuple[str, ...] = ()


_SPELLINGS = {
    LayerType("full"): "full_attention attention global *",
    LayerType("sliding"): "sliding_attention local",
    LayerType("chunked"): "chunked_attention",
    LayerType("indexed"): "indexed_attention deepseek_sparse_attention qwen_sparse_attention",
    LayerType(state=True): "linear_attention mamba mamba2 conv recurrent M",
    LayerType("full", state=True): "hybrid",
    LayerType("sliding", state=True): "hybrid_sliding",
    LayerType(): "mlp moe - E",
}
LAYER_TYPES = {name: kind for kind, names in _SPELLINGS.items() for name in names.split()}


def count_layers(keys: Keys) -> int:
    """How many layers the decoder has, without those that only draft tokens."""
    check_pattern(keys)
    types = keys.get(*LISTS)
    if types is not None and not isinstance(
        types, str if keys.find(*LISTS) == PATTERN else list | tuple
    ):
        raise ConfigError(f"{keys.quote(*LISTS)} does not list the layers' types")
    if keys.is_kin(families.TWO_ATTENTIONS):
        count = 2 * _double_layers(keys)
    else:
        count = len(types) if types and not keys.find(*LAYERS) else keys.count(*LAYERS)
        _check_class_kept_count(keys, count)
    check_count("the number of layers", count, most=MAX_LAYERS)
    drafting = keys.optional_count("num_nextn_predict_layers") or 0
    if types and len(types) not in (count, count + drafting):
        raise _miscount(keys, *LISTS)
    return count


def _double_layers(keys: Keys) -> int:
    """Engines differ on whether `num_hidden_layers` counts LongCat's layers or its attentions."""
    if "num_layers" in keys.given:
        return check_count("num_layers", keys.given["num_layers"])
    _check_class_kept_count(keys, 2 * keys.count("num_layers"))
    return keys.count("num_layers")


def _check_class_kept_count(keys: Keys, count: int) -> None:
    stated = Keys(keys.given)
    # An encoder-decoder model states its encoder's.
    differs_rightly = keys.family in families.RECOUNTED or keys.get("is_encoder_decoder")
    if stated.get(*LAYERS) not in (None, count) and not differs_rightly:
        raise ConfigError(
            f"{stated.quote(*LAYERS)}, but transformers' {keys.family} class makes {count} "
            "layers from its other keys and their defaults"
        )


def check_pattern(keys: Keys) -> None:
    """Refuse a pattern of the wrong length, which transformers would let win over the count."""
    pattern = keys.get(PATTERN)
    if isinstance(pattern, str) and keys.get(*LAYERS) not in (None, len(pattern)):
        raise _miscount(keys, PATTERN)


def _miscount(keys: Keys, *names: str) -> ConfigError:
    listed = f"{keys.find(*names)} has {len(keys.get(*names))} entries"
    return ConfigError(f"{listed}, but {keys.quote(*LAYERS)}")


def layer_type(keys: Keys) -> LayerType:
    """The type of `keys.layer`: as listed, or else as other keys imply."""
    if keys.is_kin(families.SLIDING_FLAGS) and keys.get("hybrid_layer_pattern"):
        return LayerType("sliding" if keys.entry("hybrid_layer_pattern") else "full")
    if not (types := keys.get(*LISTS)):
        return LayerType(state=True) if _is_state(keys) else LayerType(_implied_attention(keys))
    name = str(types[keys.layer])
    if name not in LAYER_TYPES:
        return LayerType("full", needs=(f"layers of type {name!r} ({keys.find(*LISTS)})",))
    listed = LAYER_TYPES[name]
    if listed.attention and keys.family in families.ALWAYS_SLIDING and keys.get(*WINDOW):
        return listed._replace(attention="sliding")
    return listed


def _is_state(keys: Keys) -> bool:
    if every := keys.optional_count("full_attention_interval"):
        return (keys.layer + 1) % every != 0
    if period := keys.optional_count("attn_layer_period"):
        return bool(keys.layer % period != (keys.get("attn_layer_offset") or 0))
    if (indices := keys.indices(*_INDICES)) is not None:
        return keys.layer not in indices
    if keys.is_kin(families.LAYER_GROUPS) and keys.get("layer_group_size"):
        return not _ends_group(keys)
    return keys.entry("attn_type_list") == 0 or keys.family in families.ONLY_STATE


def _ends_group(keys: Keys) -> bool:
    if isinstance(keys.get("layer_group_size"), list):  # a 1 for each layer that keeps a state
        return bool(keys.entry("layer_group_size") != 1)
    size = keys.count("layer_group_size")
    if keys.count(*LAYERS) % size:
        raise ConfigError(
            f"layer_group_size={size} does not divide {keys.quote(*LAYERS)}, and engines differ "
            "on the layers that are left over; give layer_types"
        )
    return (keys.layer + 1) % size == 0


def _implied_attention(keys: Keys) -> str:
    if keys.get("index_topk"):
        return "indexed"
    if _is_global(keys):
        return "full"
    if keys.optional_count(*WINDOW):
        return "sliding"
    return "chunked" if keys.optional_count(CHUNK) else "full"


def _is_global(keys: Keys) -> bool:
    """Whether the layer is exempt from the model's window."""
    switch, first_sliding = keys.get("use_sliding_window"), keys.get("max_window_layers")
    if switch is not None and not switch:
        return True
    # transformers' classes list layer types if, and only if, their code heeds this key.
    if not keys.has_class and isinstance(first_sliding, int):
        return keys.layer < first_sliding
    if isinstance(cycle := keys.get(*_FULL_EVERY), str) and re.fullmatch("[LG]+", cycle):
        return cycle[keys.layer % len(cycle)] == "G"
    every = keys.optional_count(*_FULL_EVERY)
    return every is not None and (keys.layer + 1) % every == 0
