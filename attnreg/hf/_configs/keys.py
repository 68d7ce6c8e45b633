"""Looking up a config's values under the names that different families give them."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from attnreg._errors import ConfigError, describe
from attnreg._specs.validate import check_count, check_positive

WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim")
HEADS = (
    "num_attention_heads_per_layer",
    "num_attention_heads",
    "num_query_heads",
    "num_heads",
    "n_heads",
    "n_head",
)
KV_HEADS = (
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
    "n_head_kv",
    "num_query_groups",
    "num_attention_groups",
    "attn_config.kv_n_heads",
)
HEAD_DIM = ("attention_head_dim", "head_dim", "kv_channels", "dim_head", "d_head", "d_kv")
LAYERS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "num_transformer_layers")


@dataclass(frozen=True)
class Keys:
    """A text decoder's config. Each method takes a key's names, and reads the first that is set.

    Attributes:
        source: A transformers config, or a dict where transformers has no class for it.
        values: Those looked up so far, by name. A value put here hides the source's.
        given: What the file itself says, without a class's defaults.
        declared: The names that the code of transformers' class mentions.
        asked: The names that any layer has looked up.
        notes: For `ModelConfig.notes`, in order.
        layer: Whose entry is meant, where a number is given as a list.
    """

    source: Any
    values: dict[str, Any] = field(default_factory=dict)
    given: Mapping[str, Any] = field(default_factory=dict)
    declared: frozenset[str] = frozenset()
    asked: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)
    layer: int = 0

    def at(self, layer: int) -> Self:
        """The config as one layer sees it."""
        if getattr(self.source, "is_heterogeneous", False):
            own = self.source.per_layer_config[layer]
            return replace(self, source=own, values=dict(self.values), layer=layer)
        return replace(self, layer=layer)

    @property
    def family(self) -> str:
        """`model_type`, less the ending that marks a multimodal model's text part."""
        return str(self.get("model_type")).removesuffix("_text")

    @property
    def architecture(self) -> str:
        """The name of the model's class, or an empty string."""
        names = self.get("architectures")
        return str(names[0]) if names and isinstance(names, list) else ""

    def is_kin(self, stem: str) -> bool:
        """Whether the family or the architecture starts with `stem`, as a model's variants do."""
        return self.family.startswith(stem) or self.architecture.lower().startswith(stem)

    @property
    def has_class(self) -> bool:
        """Whether transformers knows the family, and so has supplied its defaults."""
        return not isinstance(self.source, dict)

    def find(self, *names: str) -> str | None:
        """The first name that is set. A dot leads into a nested config."""
        self.asked.update(names)
        for name in names:
            if name not in self.values:
                self.values[name] = _look_up(self.source, name)
        return next((name for name in names if self.values[name] is not None), None)

    def get(self, *names: str) -> Any:
        name = self.find(*names)
        return name and self.values[name]

    def count(self, *names: str) -> int:
        """A positive whole number that has to be there."""
        if (name := self.find(*names)) is None:
            raise ConfigError(f"it has no {next(each for each in names if 'per_' not in each)}")
        return check_count(name, self.entry(name))

    def optional_count(self, *names: str) -> int | None:
        """Likewise, or `None` where it is absent or switched off."""
        return None if self.entry(*names) in (None, 0, -1) else self.count(*names)

    def factor(self, *names: str) -> float | None:
        """A positive number, or `None` where it is absent or zero."""
        if not (value := self.entry(*names)):
            return None
        name = str(self.find(*names))
        (check_count if isinstance(value, int) else check_positive)(name, value)
        return float(value)

    def entry(self, *names: str) -> Any:
        """This layer's item of a list, or else the value itself."""
        value = self.get(*names)
        if not isinstance(value, list | tuple):
            return value
        if self.layer >= len(value):
            raise ConfigError(f"{self.find(*names)} has no entry for layer {self.layer}")
        return value[self.layer]

    def indices(self, *names: str) -> list[int] | None:
        """A list of layers, or `None` where it is absent."""
        value = self.get(*names)
        if value is None:
            return None
        if not isinstance(value, list | tuple) or not all(type(each) is int for each in value):
            raise ConfigError(f"{self.quote(*names)} is not a list of layers")
        return list(value)

    def quote(self, *names: str) -> str:
        """`key=value`, for a message."""
        return f"{self.find(*names)}={reprlib.repr(self.get(*names))}"

    def note(self, text: str) -> None:
        self.notes[text] = None


def _look_up(value: Any, name: str) -> Any:
    try:
        for part in name.split("."):
            value = value.get(part) if isinstance(value, Mapping) else getattr(value, part, None)
    except Exception as error:  # a class may compute the value from others
        raise ConfigError(f"cannot work out {name}: {describe(error)}") from error
    return value
