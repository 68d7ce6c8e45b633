"""Layer specs from what the model really does, held against what its config declares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from attnreg._errors import ModelError
from attnreg._specs.layers import AttentionSpec, Layer, Spec, StateSpec, group_layers
from attnreg.hf._adapter.probe import MaskRule, ProbedCall

_HONOURED = {"scaling", "softcap", "s_aux", "is_causal"}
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
    if unknown := options.keys() - _HONOURED - _IGNORED:
        raise ModelError(f"{name} passes {', '.join(sorted(unknown))} to attention")
    window, chunked = _window(name, call)
    if (window, chunked) != (declared.window, declared.chunked):
        raise ModelError(
            f"{name} is masked with {_describe(window, chunked)}, "
            f"and the config declares {_describe(declared.window, declared.chunked)}"
        )
    _, heads, tokens, head_dim = call.query.shape
    if declared.latent:
        _check_latent(name, call.module)
    elif call.key.shape != call.value.shape or call.key.shape[2:] != (tokens, head_dim):
        shapes = ", ".join(str(tuple(each.shape)) for each in (call.query, call.key, call.value))
        raise ModelError(f"{name} has queries, keys and values of unlike sizes: {shapes}")
    scale = float(options.get("scaling", head_dim**-0.5))
    return replace(
        declared,
        num_heads=heads,
        num_kv_heads=call.key.shape[1],
        head_dim=head_dim,
        scale=None if math.isclose(scale, head_dim**-0.5) else scale,
        soft_cap=options.get("softcap"),
        sinks="s_aux" in options,
        temperature_len=None,
    )


def _window(name: str, call: ProbedCall) -> tuple[int | None, bool]:
    """The window and whether it is chunked. Often only the mask knows."""
    rule = call.mask
    if rule is None:
        is_causal = call.options.get("is_causal", getattr(call.module, "is_causal", False))
        if not is_causal:
            raise ModelError(f"{name} is not causal")
        return call.options.get("sliding_window"), False
    if not isinstance(rule, MaskRule):
        raise ModelError(f"{name} makes a mask or a bias of its own")
    span = rule.window or 2**20
    edges = [0, 1, 2, span - 1, span, span + 1, 2 * span - 1, 2 * span]
    key, zero = torch.tensor(edges, device=call.query.device), call.query.new_zeros(1).long()
    seen = rule.visible(zero, zero, key[:, None], key).tolist()
    for chunked in (False, True):
        if seen == [[_sees(q, k, rule.window, chunked) for k in edges] for q in edges]:
            return rule.window, chunked
    raise ModelError(f"{name} is not causal: its mask is neither full, sliding nor chunked")


def _sees(query: int, key: int, window: int | None, chunked: bool) -> bool:
    first = 0 if not window else query - query % window if chunked else query - window + 1
    return first <= key <= query


def _describe(window: int | None, chunked: bool) -> str:
    return f"{'chunks' if chunked else 'a window'} of {window}" if window else "no window"


def _check_latent(name: str, module: nn.Module) -> None:
    projection = getattr(module, "kv_b_proj", None)
    is_plain = type(projection) is nn.Linear and projection.bias is None
    if not (is_plain and hasattr(module, "expand_kv")):
        raise ModelError(
            f"{name} has a latent cache, but no expand_kv with a plain kv_b_proj to absorb"
        )
