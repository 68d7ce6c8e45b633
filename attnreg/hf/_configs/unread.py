"""Accounting for the keys that nothing read.

A key that may change the layers goes into their `needs`, so that no backend serves them. Its name
and the form of its value decide. Where transformers has the model's code, the class has seen to
the keys that it mentions, and only the plainest signs count: many files carry stale keys.
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from attnreg._specs.layers import AttentionSpec, Spec
from attnreg.hf._configs import families, words
from attnreg.hf._configs.keys import LAYERS, Keys
from attnreg.hf._configs.layout import LISTS, WINDOW_KEYS
from attnreg.hf._configs.sources import MAX_DEPTH

# Larger numbers count steps of training.
_MOST_PASSES = 64
_MOST_NAMED = 12


class _Entry(NamedTuple):
    """A value, with the dotted path to it."""

    path: str
    value: Any

    @property
    def top(self) -> str:
        return self.path.partition(".")[0]

    @property
    def name(self) -> str:
        return words.words_of(self.path)

    @property
    def is_one(self) -> bool:
        return type(self.value) is int and self.value == 1


def unread_keys(keys: Keys, layers: Sequence[Sequence[Spec]]) -> tuple[str, ...]:
    """Once all layers are read: each `key=value` that may change them. The rest get a note."""
    reading = _Reading(keys.at(0), layers)
    doubts: list[_Entry] = []
    others: list[_Entry] = []
    for entry in _unread(keys, open_sections=not reading.is_native):
        (doubts if reading.is_in_doubt(entry) else others).append(entry)
    if not reading.is_native:
        if words.RECURRENT.search(words.words_of(keys.family)) and "state" not in reading.kinds:
            doubts.append(_Entry("model_type", keys.family))
        _note(keys, others)
    return tuple(sorted(f"{path}={reprlib.repr(value)}" for path, value in doubts)[:_MOST_NAMED])


def _note(keys: Keys, entries: list[_Entry]) -> None:
    unusual = {entry.top for entry in entries if not words.COMMONPLACE.search(entry.name)}
    if names := sorted(unusual - keys.declared):
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        keys.note(
            "these keys were not read, and are taken to leave the layers as they are: "
            f"{', '.join(names[:_MOST_NAMED])}{more}"
        )


def _unread(keys: Keys, *, open_sections: bool) -> Iterator[_Entry]:
    """What is switched on, may concern the layers, and was not looked up."""
    known = {*keys.asked, *WINDOW_KEYS, *families.RECOUNTED.get(keys.family, ())}
    record = keys.given
    if keys.has_class:
        record = {**record, **vars(keys.source)}
        known.add("per_layer_config")  # every class applies it
    # `use_cla: false` also switches `cla_share_factor` off.
    off = tuple(
        f"{key.removeprefix('use_')}_"
        for key, value in record.items()
        if key.startswith("use_") and value is False and key != "use_cache"
    )
    for key, value in record.items():
        if key.lstrip("_") not in known and not key.startswith(off):
            entries = _leaves(_Entry(key, value), MAX_DEPTH if open_sections else 0)
            yield from (entry for entry in entries if entry.path not in known and _is_on(entry))


def _leaves(entry: _Entry, depth: int) -> Iterator[_Entry]:
    """A section is judged whole where its name is telling, or where it is another network's."""
    path, value = entry
    if words.ELSEWHERE.search(entry.name):
        return
    if isinstance(value, tuple):  # as it would be in a file
        entry = _Entry(path, list(value))
    if (
        not isinstance(value, Mapping)
        or any(each.search(entry.name) for each in (words.LAYOUT, words.OVERRIDES, words.MASKS))
        or any(each in value for each in ("model_type", *LAYERS))
        or not depth
    ):
        yield entry
        return
    for key, item in value.items():
        yield from _leaves(_Entry(f"{path}.{key}", item), depth - 1)


def _is_on(entry: _Entry) -> bool:
    value = entry.value
    if words.CAUSAL.search(entry.name):
        return value is False
    if isinstance(value, str):
        return bool(value) and not words.PLAIN.fullmatch(words.words_of(value))
    if isinstance(value, list):
        return any(each is not None and each is not False for each in value)
    return isinstance(value, int | float | Mapping) and bool(value) and value != -1


class _Reading:
    """The layers as they were read, against which each other key is judged."""

    def __init__(self, keys: Keys, layers: Sequence[Sequence[Spec]]) -> None:
        import transformers

        specs = {spec for layer in layers for spec in layer}
        self.kinds = {spec.kind for spec in specs}
        self._attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        self._layers = [tuple(layer) for layer in layers]
        self._declared = keys.declared
        # A relative with code of its own may share the `model_type`.
        is_relative = keys.architecture and keys.architecture not in dir(transformers)
        self.is_native = bool(keys.declared) and not is_relative
        self._class_lists_types = bool(keys.find(*LISTS))
        # A list of one type may only be a parent class's default.
        lists = (keys.given.get(name) for name in LISTS)
        self._file_lists_types = any(
            isinstance(each, list | str) and len(set(map(str, each))) > 1 for each in lists
        )

    def is_in_doubt(self, entry: _Entry) -> bool:
        name, value = entry.name, entry.value
        if words.REPEATS.search(name):
            return type(value) not in (int, float) or 1 < value <= _MOST_PASSES
        if entry.top.lstrip("_") in self._declared:
            return not self._class_lists_types and self._lays_out(entry)
        if words.SHARING.search(name):
            return not entry.is_one or "layer" in name
        if words.OVERRIDES.search(name):
            return True
        if words.LAYOUT.search(name):
            return self._lays_out(entry) or self._splits_a_group(value)
        return not self.is_native and (self._names_a_feature(entry) or self._varies(entry))

    def _lays_out(self, entry: _Entry) -> bool:
        """Whether it places kinds of layer, other than by giving them all full attention."""
        if self._file_lists_types or not words.LAYOUT.search(entry.name):
            return False
        if entry.name == "num_attention_layers":
            return bool(entry.value != len(self._layers))
        return not (entry.is_one and words.FULL_INTERVAL.fullmatch(entry.name))

    def _names_a_feature(self, entry: _Entry) -> bool:
        """Whether it speaks of something that the layers do not have."""
        name, value = entry.name, entry.value
        if isinstance(value, str) and not words.COMMONPLACE.search(name) and len(value) < 32:
            name = f"{name}_{words.words_of(value)}"  # as in `attention: "linear"`
        if words.STATE.search(name):
            return "state" not in self.kinds
        if words.LATENT.search(name):
            return "mla" not in self.kinds
        if field := next((key for key, each in words.SIZES.items() if each.search(name)), None):
            return any(value != getattr(spec, field) for spec in self._attention)
        if "hybrid" in name.split("_"):
            return len(self.kinds) == 1
        return bool(words.MASKS.search(name) or words.CAUSAL.search(entry.name))

    def _varies(self, entry: _Entry) -> bool:
        """Whatever its name: a list or a pattern with an entry a layer, or a list of layers."""
        value = entry.value
        if isinstance(value, list) and "layer" in entry.name and not self._file_lists_types:
            return not any(isinstance(each, float) for each in value)
        return not words.COMMONPLACE.search(entry.name) and self._splits_a_group(value)

    def _splits_a_group(self, value: Any) -> bool:
        """Whether it has an entry for each layer, and tells apart layers that were read alike."""
        if not isinstance(value, str | list) or len(value) != len(self._layers):
            return False
        if isinstance(value, str) and len(set(value)) > min(4, len(value) // 2):
            return False  # a word, and not a pattern
        if any(isinstance(each, float) for each in value):
            return False
        return len(set(zip(self._layers, map(str, value), strict=True))) > len(set(self._layers))
