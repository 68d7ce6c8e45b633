"""Layer specs from a model's published config. No code of the model's own is run."""

import contextlib
import os
from dataclasses import dataclass

from attnreg._errors import ConfigError, ModelError
from attnreg._specs.config import LIMITS
from attnreg._specs.dtypes import COMPUTE_DTYPES, dtype_name
from attnreg._specs.layers import Layer
from attnreg.hf._configs.classes import keys_of
from attnreg.hf._configs.keys import Keys
from attnreg.hf._configs.kv_cache import SIDE_FILE, CacheSetting, cache_setting
from attnreg.hf._configs.layers import read_layers
from attnreg.hf._configs.sources import find_beside, find_file, load_file

_MAX_SEQ_LEN = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "model_max_length",
)


@dataclass(frozen=True)
class ModelConfig:
    """What a config says of a model.

    Attributes:
        layers: One entry for each layer, as `attnreg.resolve` takes them.
        dtype: The dtype that the weights are stored in, if given and one that attention runs in.
        max_seq_len: The longest request, if given.
        notes: What the layers cannot express, though it does not stop them from being served.
        kv_cache: The quantised cache that the checkpoint asks for, if any.
        unread: Each `key=value` that may change the layers, and that attnreg cannot interpret.
            The layers' `needs` name them too.
    """

    layers: tuple[Layer, ...]
    dtype: str | None
    max_seq_len: int | None
    notes: tuple[str, ...] = ()
    kv_cache: CacheSetting | None = None
    unread: tuple[str, ...] = ()


def read_config(source: object, *, probed: bool = False, spans: bool = False) -> ModelConfig:
    """Read the layers of a model's text decoder.

    What no backend can serve goes into a spec's `needs`, with its config key.

    Args:
        source: A hub id, a folder, a JSON file, a dict, or a transformers config.
        probed: Whether the caller holds the layers against what the loaded model does, so that
            keys which attnreg cannot interpret need not stop it.
        spans: As in `layer_specs`.

    Raises:
        ModelError: The config cannot be found, is past a limit, or is not valid.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    path = None if name is None else find_file(name)
    try:
        config = load_file(path) if path else source
        keys = keys_of(config, probed=probed)
        dtype, max_seq_len = _dtype(keys.at(0)), _max_seq_len(keys.at(0))
        layers, unread = read_layers(keys, probed=probed, spans=spans)
        kv_cache = _kv_cache(config, name, keys)
        return ModelConfig(layers, dtype, max_seq_len, tuple(keys.notes), kv_cache, unread)
    except ConfigError as error:
        raise ModelError(f"{path or 'the config'}: {error}") from error


def _kv_cache(config: object, name: str | None, keys: Keys) -> CacheSetting | None:
    if setting := cache_setting(config if isinstance(config, dict) else vars(config)):
        return setting
    folder = getattr(config, "name_or_path", "")  # where a loaded model came from
    name = name or (folder if os.path.isdir(folder) else None)
    if not (path := name and find_beside(name, SIDE_FILE)):
        return None
    try:
        return cache_setting(load_file(path), f"{SIDE_FILE}: ")
    except ConfigError as error:
        keys.note(f"{path} may ask for a quantised KV cache, but was not read: {error}")
        return None


def _dtype(keys: Keys) -> str | None:
    stored = keys.get("dtype") if keys.has_class else keys.get("dtype", "torch_dtype")
    with contextlib.suppress(ConfigError):
        return dtype_name("dtype", stored, COMPUTE_DTYPES)
    return None


def _max_seq_len(keys: Keys) -> int | None:
    # "No limit" is written as -1, or as a huge number.
    longest = keys.get(*_MAX_SEQ_LEN)
    if isinstance(longest, int | float) and longest >= 1:
        return int(min(longest, LIMITS["max_seq_len"]))
    return None
