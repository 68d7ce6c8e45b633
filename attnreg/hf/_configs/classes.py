"""Letting transformers' own config classes fill in what a file leaves out."""

import re
from typing import Any

from attnreg._errors import ConfigError, ModelError, describe
from attnreg.hf._configs.families import MISLABELLED
from attnreg.hf._configs.keys import Keys
from attnreg.hf._configs.layout import LAYER_TYPES, PATTERN, check_pattern
from attnreg.hf._configs.sources import INSTALL_HINT, checked_copy

# Where multimodal models with code of their own keep the language model's config.
_FOREIGN_SECTIONS = ("llm_config", "language_config")
_GENERATES = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")


def keys_of(source: object) -> Keys:
    """The text decoder's part of a dict or of a transformers config."""
    try:
        from transformers import PreTrainedConfig
    except ImportError:
        raise ModelError(INSTALL_HINT) from None
    if isinstance(source, dict):
        return _from_record(checked_copy(source))
    if not isinstance(source, PreTrainedConfig):
        kind = type(source).__name__
        raise ConfigError(f"it must be a name, a dict or a transformers config, not a {kind}")
    return _from_object(source, {})


def _from_record(record: dict[str, Any]) -> Keys:
    model_type = _model_type(record)
    for name in _FOREIGN_SECTIONS if model_type else (*_FOREIGN_SECTIONS, "text_config"):
        if isinstance(record.get(name), dict):
            dtype = record.get("dtype") or record.get("torch_dtype")
            return _from_record({"torch_dtype": dtype, **record[name]})
    if model_type:
        return _through_class(model_type, record)
    keys = Keys(record)
    keys.note("transformers has no class for this model, so only what its config declares was read")
    return keys


def _model_type(record: dict[str, Any]) -> str | None:
    """The name of the class to use: the declared one, or else the architecture's."""
    from transformers.models.auto import configuration_auto

    classes: dict[str, str] = configuration_auto.CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
    declared, architecture = record.get("model_type"), _architecture(record)
    if architecture in MISLABELLED:
        return None
    if isinstance(declared, str) and declared in classes:
        return declared
    wanted = f"{_GENERATES.split(architecture)[0]}Config"
    return next((name for name, each in classes.items() if each == wanted), None)


def _architecture(record: dict[str, Any]) -> str:
    names = record.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _through_class(model_type: str, record: dict[str, Any]) -> Keys:
    from transformers import CONFIG_MAPPING

    if not (_GENERATES.search(_architecture(record)) or _generates_text(model_type)):
        raise ConfigError(f"model_type={model_type!r} is not a model that generates text")
    text = record["text_config"] if isinstance(record.get("text_config"), dict) else record
    check_pattern(Keys(text))
    hidden = _hide_unknown_layer_types(text)
    try:
        config = CONFIG_MAPPING[model_type].from_dict({**record, "model_type": model_type})
    except Exception as error:
        raise ConfigError(
            f"transformers' {model_type} class refuses it: {describe(error)}"
        ) from error
    return _from_object(config, hidden)


def _generates_text(model_type: str) -> bool:
    from transformers.models.auto import modeling_auto as auto

    return any(
        name in mapping
        for name in (model_type, model_type.removesuffix("_text"))
        for mapping in (
            auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        )
    )


def _hide_unknown_layer_types(text: dict[str, Any]) -> dict[str, Any]:
    """A class would refuse the whole config over them, and we want to name each layer."""
    from transformers.configuration_utils import ALLOWED_LAYER_TYPES

    known = (*LAYER_TYPES, *ALLOWED_LAYER_TYPES)
    types, pattern = text.get("layer_types"), text.get(PATTERN)
    if isinstance(types, list) and not all(name in known for name in types):
        text["layer_types"] = [name if name in known else "full_attention" for name in types]
        return {"layer_types": types}
    if isinstance(pattern, str) and not all(name in known for name in pattern):
        text[PATTERN] = "".join(name if name in known else "*" for name in pattern)
        return {"layer_types": None, "layers_block_type": None, PATTERN: pattern}
    return {}


def _from_object(config: Any, values: dict[str, Any]) -> Keys:
    try:
        text = config.get_text_config(decoder=True)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    shared = {name: getattr(config, name, None) for name in ("dtype", "is_encoder_decoder")}
    return Keys(text, {**values, **{name: value for name, value in shared.items() if value}})
