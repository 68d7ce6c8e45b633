"""Layers that attend to an earlier layer's keys and values."""

from collections.abc import Sequence
from dataclasses import replace

from attnreg._specs.layers import AttentionSpec, Spec
from attnreg.hf._configs.keys import Keys

SHARED_KV = ("num_kv_shared_layers", "kv_source_layers")


def with_kv_sources(keys: Keys, layers: Sequence[list[Spec]]) -> list[list[Spec]]:
    """A layer that differs from its source cannot be in its group, and keeps a copy."""
    specs = {
        index: spec
        for index, layer in enumerate(layers)
        for spec in layer
        if isinstance(spec, AttentionSpec)
    }
    sources = _sources(keys, specs, len(layers))
    shared = list(layers)
    for index, source in sources.items():
        spec = specs[index]
        if source < index and source not in sources and can_read(spec, specs.get(source)):
            shared[index] = [replace(spec, kv_source=source), *layers[index][1:]]
        else:
            keys.note(
                f"some layers reuse the keys and values of a layer that is unlike them "
                f"({keys.quote(*SHARED_KV)}), so the plan gives each a copy"
            )
    return shared


def can_read(spec: AttentionSpec, source: AttentionSpec | None) -> bool:
    return spec == source and not spec.indexer


def _sources(keys: Keys, specs: dict[int, AttentionSpec], count: int) -> dict[int, int]:
    if listed := keys.indices("kv_source_layers"):
        return {at: source for at, source in enumerate(listed) if source != at and at in specs}
    # Each of the last layers reads the last of its kind that has keys of its own.
    first = count - (keys.optional_count("num_kv_shared_layers") or 0)
    last = {spec.kind: index for index, spec in specs.items() if index < first}
    return {i: last[spec.kind] for i, spec in specs.items() if i >= first and spec.kind in last}
