"""A config's layers, each with its specs."""

from dataclasses import replace

from attnreg._specs.layers import Layer, Spec, StateSpec
from attnreg.hf._configs.attention import attention_spec
from attnreg.hf._configs.keys import Keys
from attnreg.hf._configs.layout import count_layers, layer_type
from attnreg.hf._configs.needs import unread_needs
from attnreg.hf._configs.state import state_spec


def read_layers(keys: Keys) -> tuple[Layer, ...]:
    layers = [_specs(keys.at(index)) for index in range(count_layers(keys))]
    has_state = any(isinstance(spec, StateSpec) for specs in layers for spec in specs)
    unread = unread_needs(keys, has_state=has_state)
    return tuple(_layer(specs, unread) for specs in layers)


def _specs(keys: Keys) -> list[Spec]:
    kind = layer_type(keys)
    attention: list[Spec] = [attention_spec(keys, kind)] if kind.attention else []
    return [*attention, state_spec(keys)] if kind.state else attention


def _layer(specs: list[Spec], needs: tuple[str, ...]) -> Layer:
    marked = tuple(replace(spec, needs=spec.needs + needs) for spec in specs)
    return marked[0] if len(marked) == 1 else marked or None
