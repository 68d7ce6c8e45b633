"""Letting transformers' own config classes fill in what a file leaves out, and no more."""

import functools
import inspect
import re
from typing import Any

from attnreg._errors import ConfigError, ModelError, describe
from attnreg.hf._configs.families import MISLABELLED
from attnreg.hf._configs.keys import HEAD_DIM, HEADS, KV_HEADS, LAYERS, WIDTH, Keys
from attnreg.hf._configs.layout import LAYER_TYPES, PATTERN, PLACEMENTS, WINDOW, check_pattern
from attnreg.hf._configs.sources import INSTALL_HINT, checked_copy
from attnreg.hf._configs.state import SSM_SYNONYMS
from attnreg.hf._configs.words import REPEATS, words_of

# Where multimodal models keep the language model's config.
_SECTION = re.compile(r"(text|llm|lm|language|thinker)(_model)?(_config|_cfg)?|decoder")
_GENERATES = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")
_SYNONYMS = (LAYERS, WIDTH, HEADS[1:], KV_HEADS, HEAD_DIM, WINDOW[:-1], *SSM_SYNONYMS)
# A wrapper has no use for these, so beside its sections they describe the language model.
_DECODER_KEYS = (*LAYERS, *HEADS, *KV_HEADS, *HEAD_DIM, *PLACEMENTS, "sliding_window")

Record = dict[str, Any]


def keys_of(source: object, *, probed: bool) -> Keys:
    """The text decoder's part of a dict or of a transformers config."""
    try:
        from transformers import PreTrainedConfig
    except ImportError as error:
        if error.__cause__:  # it is installed, and something that it imports is broken
            raise ModelError(f"transformers fails to import: {describe(error.__cause__)}") from None
        raise ModelError(INSTALL_HINT) from None
    if isinstance(source, dict):
        return _from_record(checked_copy(source))
    if not isinstance(source, PreTrainedConfig):
        kind = type(source).__name__
        raise ConfigError(f"it must be a name, a dict or a transformers config, not a {kind}")
    text = _text_config(source)
    if text is not source and not probed:
        _check_wrapper(source, text)
    return _from_object(source, {}, _attributes(text))


def _from_record(record: Record) -> Keys:
    model_type = _model_type(record)
    if model_type and not (
        _GENERATES.search(Keys(record).architecture) or _generates_text(model_type)
    ):
        raise ConfigError(f"model_type={model_type!r} is not a model that generates text")
    name = _section(record)
    if name and not (model_type and name in _sections_of(model_type)):
        return _from_section(record, record[name])
    if model_type:
        return _through_class(model_type, record)
    keys = Keys(record, given=record)
    keys.note("transformers has no class for this model, so only what its config declares was read")
    return keys


def _section(record: Record) -> str | None:
    """The key that holds the language model's config. Where there are several, the fullest."""
    names = [key for key in record if _SECTION.fullmatch(key) and isinstance(record[key], dict)]
    name = max(names, key=lambda key: _describes_decoder(record[key]), default=None)
    is_aside = name and _describes_decoder(record) and not _describes_decoder(record[name])
    return None if is_aside and name != "text_config" else name


def _describes_decoder(record: Record) -> bool:
    return any(record.get(key) is not None for key in _DECODER_KEYS)


def _from_section(record: Record, section: Record) -> Keys:
    dtype = record.get("dtype") or record.get("torch_dtype")
    return _from_record({"torch_dtype": dtype, **_completed(section, record)})


def _completed(section: Record, record: Record) -> Record:
    """A section, with the keys beside it that describe the same layers."""
    beside = {key: value for key, value in record.items() if not _is_wrappers(key, value)}
    count = Keys(section).get(*LAYERS)
    if not _describes_decoder(record) or count not in (None, Keys(record).get(*LAYERS)):
        beside = {key: value for key, value in beside.items() if REPEATS.search(words_of(key))}
    return {**beside, **section}


def _is_wrappers(key: str, value: Any) -> bool:
    is_section = isinstance(value, dict) and "model_type" in value
    return key in ("model_type", "architectures") or bool(_SECTION.fullmatch(key)) or is_section


def _model_type(record: Record) -> str | None:
    """The name of the class to use: the declared one, or else the architecture's."""
    from transformers.models.auto import configuration_auto

    classes: dict[str, str] = configuration_auto.CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
    declared, architecture = record.get("model_type"), Keys(record).architecture
    if architecture in MISLABELLED:
        return None
    if isinstance(declared, str) and declared in classes:
        return declared
    wanted = f"{_GENERATES.split(architecture)[0]}Config"
    return next((name for name, each in classes.items() if each == wanted), None)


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


def _sections_of(model_type: str) -> set[str]:
    from transformers import CONFIG_MAPPING

    # Others, such as `llm_config`, name their own class, and need no help from the wrapper's.
    return {*CONFIG_MAPPING[model_type].sub_configs} & {"text_config", "thinker_config", "decoder"}


def _through_class(model_type: str, record: Record) -> Keys:
    from transformers import CONFIG_MAPPING

    wrapper, record = CONFIG_MAPPING[model_type], {**record, "model_type": model_type}
    text, is_flat = record, True
    while name := _section(text):
        text[name] = _completed(text[name], text)
        text, is_flat = text[name], name == "thinker_config"  # itself a wrapper
    if text is record and not _sections_of(model_type):
        return _text_through_class(wrapper, record)

    given = checked_copy(text)
    check_pattern(Keys(text))
    hidden = _hide_unknown_layer_types(text)
    try:
        config = _build(wrapper, record)
    except ConfigError:
        if text is record or "model_type" not in given or _model_type(given):
            raise
        return _from_section(record, given)  # the wrapper is known, and its language model is not
    kind = type(_text_config(config))
    if is_flat and _describes_decoder(given):
        # The wrapper would put a default model in place of the one that the file describes.
        shared = {"dtype": config.dtype, "architectures": given.get("architectures")}
        return _text_through_class(kind, {**_completed({}, given), **shared})
    if _respelt(kind, given):
        return _text_through_class(kind, {"dtype": config.dtype, **given})
    return _from_object(config, {**_overruled(kind, given), **hidden}, given)


def _text_through_class(kind: Any, given: Record) -> Keys:
    # A list with an entry for each layer is more than the class's field can hold.
    respelt = {name: value for name, value in _respelt(kind, given).items() if type(value) is int}
    record = {**given, **respelt}
    check_pattern(Keys(record))
    hidden = _hide_unknown_layer_types(record)
    return _from_object(_build(kind, record), {**_overruled(kind, given), **hidden}, given)


def _build(kind: Any, record: Record) -> Any:
    try:
        return kind.from_dict(checked_copy(record))
    except Exception as error:
        raise ConfigError(
            f"transformers' {kind.model_type} class refuses it: {describe(error)}"
        ) from error


@functools.cache
def _declared(kind: type) -> frozenset[str]:
    """The names in the code of one of transformers' classes: its fields, and keys it converts."""
    if not kind.__module__.startswith("transformers.models."):
        return frozenset()
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", inspect.getsource(inspect.getmodule(kind) or kind))
    return frozenset(re.findall(r"\w+", code))


def _respelt(kind: Any, record: Record) -> Record:
    """The values that the file gives by a name which the class lacks, under the class's names."""
    added = {}
    for names in _SYNONYMS:
        used = [name for name in names if record.get(name) is not None]
        fields = [name for name in names if name in kind.__dataclass_fields__]
        if used and fields and _declared(kind).isdisjoint(used):
            added[fields[0]] = record[used[0]]
    return added


def _overruled(kind: type, record: Record) -> Record:
    """Values that hide the class's defaults, where the file has keys that the class lacks."""
    used = [name for name in PLACEMENTS if record.get(name)]
    hidden = PLACEMENTS if used and _declared(kind).isdisjoint(used) else ()
    return {**_respelt(kind, record), **{name: record.get(name) for name in hidden}}


def _hide_unknown_layer_types(text: Record) -> Record:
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


def _check_wrapper(config: Any, text: Any) -> None:
    """A loaded config does not show which values are defaults, so neither side can be trusted."""
    outer, inner = Keys(_attributes(config)), Keys(text).at(0)
    for names in (LAYERS, HEADS):
        if outer.find(*names) and outer.get(*names) != inner.get(*names):
            raise ConfigError(
                f"it has {outer.quote(*names)}, but its text_config has {inner.quote(*names)}; "
                "read the config's file instead"
            )


def _attributes(config: Any) -> Record:
    return config if isinstance(config, dict) else dict(vars(config))


def _text_config(config: Any) -> Any:
    try:
        return config.get_text_config(decoder=True)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _from_object(config: Any, values: Record, given: Record) -> Keys:
    text = _text_config(config)
    shared = {name: getattr(config, name, None) for name in ("dtype", "is_encoder_decoder")}
    values = {**values, **{name: value for name, value in shared.items() if value}}
    kind: type = type(text)
    return Keys(text, values, given, _declared(kind))
