"""Layer specs from what the model really does, held against what its config declares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from attnreg._errors import ModelError
from attnreg._specs.layers import AttentionSpec, Layer, Spec, StateSpec, group_layers
from attnreg.hf._adapter.latents import check_latent, missing_rotary
from attnreg.hf._adapter.masks import Reach, marked_source
from attnreg.hf._adapter.probe import ProbedCall
from attnreg.hf._configs.sharing import can_read

_HONOURED = {"scaling", "softcap", "s_aux", "slopes", "is_causal"}
# These repeat what the mask says, or have no bearing on the result in evaluation mode.
_IGNORED = {"sliding_window", "dropout", "position_ids", "cache_position", "return_dict"}


def declared_specs(layers: Sequence[Layer]) -> tuple[dict[int, AttentionSpec], set[int]]:
    """The attention layers with their specs, in order, and the state layers."""
    attention, state = {}, set()
    for spec, members in group_layers(layers).items():
        if spec.needs:
            raise ModelError(f"layer {members[0]} needs {', '.join(spec.needs)}")
        if isinstance(spec, StateSpec):
            state.update(members)
        else:
            attention.update(dict.fromkeys(members, spec))
    return dict(sorted(attention.items())), state


def combine(count: int, *families: Mapping[int, Spec]) -> list[Layer]:
    """Each of `count` layers' specs."""
    return [[specs[layer] for specs in families if layer in specs] for layer in range(count)]


def attention_spec(name: str, call: ProbedCall, declared: AttentionSpec) -> AttentionSpec:
    """The spec that reproduces a call."""
    options = {k: v for k, v in call.options.items() if v is not None and v is not False}
    honoured = _HONOURED | ({"indices"} if declared.indexer else set())
    if unknown := options.keys() - honoured - _IGNORED:
        raise ModelError(f"{name} passes {', '.join(sorted(unknown))} to attention")
    declared_reach = Reach(declared.window, declared.chunked)
    if declared.indexer:
        _check_sparse(name, call, declared)
    elif (reach := _reach(name, call)) != declared_reach:
        raise ModelError(f"{name} is masked with {reach}, and the config declares {declared_reach}")
    _, heads, tokens, head_dim = call.query.shape
    if declared.latent:
        check_latent(name, call.module, declared.latent, call.query)
    elif call.key.shape[:3] != call.value.shape[:3] or call.key.shape[2:] != (tokens, head_dim):
        shapes = ", ".join(str(tuple(each.shape)) for each in (call.query, call.key, call.value))
        raise ModelError(f"{name} has queries, keys and values of unlike sizes: {shapes}")
    scale = float(options.get("scaling", head_dim**-0.5))
    head_dim += missing_rotary(call.module, declared.latent) if declared.latent else 0
    return replace(
        declared,
        num_heads=heads,
        num_kv_heads=call.key.shape[1],
        head_dim=head_dim,
        scale=None if math.isclose(scale, head_dim**-0.5) else scale,
        soft_cap=options.get("softcap"),
        sinks="s_aux" in options,
        temperature_len=None,
        v_head_dim=call.value.shape[3],
        alibi="slopes" in options,
        kv_source=None,
    )


def has_stray_window(name: str, call: ProbedCall, config: Any) -> bool:
    """Whether a `sliding_window` is left over from another family, and the layer does not slide."""
    text = config.get_text_config()
    is_stray = "sliding_window" in vars(text).keys() - text.__dataclass_fields__.keys()
    return is_stray and bool(text.sliding_window) and _reach(name, call) == Reach(None)


def with_kv_sources(
    specs: Mapping[int, AttentionSpec], calls: Sequence[ProbedCall]
) -> dict[int, AttentionSpec]:
    """Mark each layer that was handed the very keys and values of an earlier one."""
    writers: dict[object, int] = {}
    marked = dict(specs)
    for (layer, spec), call in zip(specs.items(), calls, strict=True):
        memory = tuple((t.data_ptr(), t.shape, t.stride()) for t in (call.key, call.value))
        source = writers.setdefault(memory, layer)
        if source != layer and can_read(spec, specs[source]):
            marked[layer] = replace(spec, kv_source=source)
    return marked


def _reach(name: str, call: ProbedCall) -> Reach:
    reach: Reach | None
    if call.mask is None:
        is_causal = call.options.get("is_causal", getattr(call.module, "is_causal", False))
        reach = Reach(call.options.get("sliding_window")) if is_causal else None
    elif (source := marked_source(call.mask)) is not None:
        reach = vars(source)["reach"]
    else:
        raise ModelError(f"{name} makes a mask or a bias of its own")
    if reach is None:
        raise ModelError(f"{name} is not causal: its mask is neither full, sliding nor chunked")
    return reach


def _check_sparse(name: str, call: ProbedCall, declared: AttentionSpec) -> None:
    """Its indices stand for its mask."""
    has_own = getattr(call.module, "indexer", None) is not None
    if call.options.get("indices") is None or has_own != bool(declared.index_dim):
        raise ModelError(f"{name} does not attend by the indexer that the config declares")
