"""A config's layers, each with its specs."""

from dataclasses import replace

from attnreg._specs.layers import Layer, Spec
from attnreg.hf._configs.attention import attention_spec, has_spans
from attnreg.hf._configs.keys import Keys
from attnreg.hf._configs.layout import count_layers, layer_type
from attnreg.hf._configs.loops import loop_needs, run_order
from attnreg.hf._configs.sharing import with_kv_sources
from attnreg.hf._configs.state import state_spec
from attnreg.hf._configs.unread import unread_keys


def read_layers(
    keys: Keys, *, probed: bool, spans: bool
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    """The layers, and the keys that may change them in some way that was not read."""
    specs = [_specs(keys.at(index), probed, spans) for index in range(count_layers(keys))]
    order, needs = run_order(keys.at(0), len(specs)), loop_needs(keys.at(0))
    unread = () if probed else unread_keys(keys, specs)
    needs += tuple(f"a key that attnreg cannot interpret ({each})" for each in unread)
    if len(order) == len(specs):  # in a loop, each pass keeps a copy
        specs = with_kv_sources(keys.at(0), specs)
    return tuple(_layer(specs[index], needs) for index in order), unread


def _specs(keys: Keys, probed: bool, spans: bool) -> list[Spec]:
    kind, attention = layer_type(keys), list[Spec]()
    if kind.attention:
        spec = attention_spec(keys, kind, probed=probed)
        attention.append(replace(spec, spans=spans and has_spans(keys, spec)))
    return [*attention, state_spec(keys)] if kind.state else attention


def _layer(specs: list[Spec], needs: tuple[str, ...]) -> Layer:
    marked = tuple(replace(spec, needs=spec.needs + needs) for spec in specs)
    return marked[0] if len(marked) == 1 else marked or None
