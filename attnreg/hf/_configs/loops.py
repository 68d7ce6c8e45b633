"""Layers that run several times a step, and keep keys and values for each pass."""

from attnreg._errors import ConfigError
from attnreg._specs.layers import MAX_LAYERS
from attnreg._specs.validate import check_count
from attnreg.hf._configs.keys import Keys

_WHOLE_STACK = ("num_loops", "loop_num", "total_ut_steps")
_MIDDLE = "n_recurrent_loops"
_AROUND_MIDDLE = ("n_input_layers", "n_output_layers")
_OTHER = "loop_num_passes"


def run_order(keys: Keys, count: int) -> list[int]:
    """The `count` layers in the order that they run. A plan has a layer for each entry."""
    names: tuple[str, ...]
    if _loops(keys, *_WHOLE_STACK):
        names, before, after = _WHOLE_STACK, 0, 0
    elif _middle_loops(keys):
        names = (_MIDDLE,)
        before, after = (keys.optional_count(name) or 0 for name in _AROUND_MIDDLE)
    else:
        return list(range(count))
    passes, looped = keys.count(*names), range(before, count - after)
    if not looped:
        raise ConfigError(f"{' and '.join(_AROUND_MIDDLE)} leave no layer for {_MIDDLE}")
    total = count + (passes - 1) * len(looped)
    check_count(f"the number of layers with {keys.quote(*names)}", total, most=MAX_LAYERS)
    keys.note(
        f"{len(looped)} layers run {passes} times a step ({keys.quote(*names)}); each pass has its "
        f"own cache, so the plan has {total} layers, numbered in the order that they run"
    )
    return [*range(before), *list(looped) * passes, *range(count - after, count)]


def loop_needs(keys: Keys) -> tuple[str, ...]:
    """The loops that `run_order` cannot lay out."""
    names = (_OTHER,) if _middle_loops(keys) else (_OTHER, _MIDDLE)
    return tuple(
        f"layers that run several times a step ({keys.quote(name)})"
        for name in names
        if _loops(keys, name)
    )


def _loops(keys: Keys, *names: str) -> bool:
    return (keys.optional_count(*names) or 1) > 1


def _middle_loops(keys: Keys) -> bool:
    """Whether the config says which layers loop, and gives each pass a cache."""
    is_placed = all(keys.find(name) for name in (*_AROUND_MIDDLE, "n_recurrent_layers"))
    has_caches = keys.get("recurrent_kv_cache_mode") in (None, "per_loop")
    return is_placed and has_caches and _loops(keys, _MIDDLE)
