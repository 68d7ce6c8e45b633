"""The quantised KV cache that a checkpoint was calibrated for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from attnreg.hf._configs.sources import MAX_DEPTH

# ModelOpt keeps its settings in this file, and older checkpoints have them nowhere else.
SIDE_FILE = "hf_quant_config.json"

_SECTION = re.compile(r"quantiz|compression|(text|llm|language|thinker)_config")
_SETTING = re.compile(
    r"kv_?cache_(scheme|quant\w*|group|d?type|bits)|kv_(quant\w*|dtype|bits)$"
    r"|(fp8|int8|quantized?)_kv(_cache)?$"
)
_UNQUANTISED = re.compile(r"none|null|auto|false|(torch\.)?(b?float|bf|fp)(16|32)|16|32")
_FLAGS = {"float8_e4m3fn": "fp8", "float8_e5m2": "e5m2"}


@dataclass(frozen=True)
class CacheSetting:
    """A checkpoint's request for a quantised KV cache.

    Attributes:
        key: Where it says so.
        dtype: The cache's, or `None` for a format that attnreg has no cache in.
    """

    key: str
    dtype: str | None

    def notice(self, kv_dtype: str) -> str:
        """What a user should know when the cache is in `kv_dtype`."""
        if self.dtype is None:
            return (
                f"the checkpoint asks for a quantised KV cache in a format that attnreg lacks "
                f"({self.key}), so the cache is in {kv_dtype}"
            )
        asked = f"the checkpoint asks for an fp8 KV cache ({self.key})"
        if self.dtype == kv_dtype:
            return f"{asked}; attnreg does not load the scales that it was calibrated with"
        flag = _FLAGS[self.dtype]
        return (
            f"{asked}, and the cache is in {kv_dtype}; "
            f"--kv-dtype {flag}, or kv_dtype={flag!r}, changes that"
        )


def cache_setting(record: Mapping[str, Any], prefix: str = "") -> CacheSetting | None:
    """The setting in a config or a quantiser's file. One in a known format is preferred."""
    found = list(_settings(record, prefix, record, 0))
    return next((each for each in found if each.dtype), found[0] if found else None)


def _settings(
    section: Mapping[str, Any], prefix: str, quantiser: Mapping[str, Any], depth: int
) -> Iterator[CacheSetting]:
    quantiser = section if "quant_method" in section or "export" in section else quantiser
    for name, value in section.items():
        key = str(name)
        if _SETTING.search(key):
            if value and not _UNQUANTISED.fullmatch(str(value).lower()):
                yield CacheSetting(prefix + key, _dtype(key, value, quantiser))
        elif depth < MAX_DEPTH and (depth or _SECTION.search(key)):
            inner = value.to_dict() if hasattr(value, "to_dict") else value
            if isinstance(inner, Mapping):
                yield from _settings(inner, f"{prefix}{key}.", quantiser, depth + 1)


def _dtype(key: str, value: Any, quantiser: Mapping[str, Any]) -> str | None:
    if key == "kv_cache_group":  # Quark names the layers here, and their format elsewhere
        value = quantiser.get("layer_quant_config")
    if isinstance(value, Mapping):
        if "num_bits" in value:  # compressed-tensors and ModelOpt
            is_fp8 = value["num_bits"] == 8 and str(value.get("type")).lower().endswith("float")
            value = "fp8" if is_fp8 else None
        else:  # Quark caches what its projections put out, whatever their weights are in
            layers = (each for each in value.values() if isinstance(each, Mapping))
            value = [each.get("output_tensors") for each in layers] or value
    elif value is True or value in ("static", "dynamic"):  # AutoFP8, and plain switches
        value = (key, quantiser.get("quant_method"))
    text = str(value).lower()
    if "e5m2" in text:
        return "float8_e5m2"
    return "float8_e4m3fn" if re.search("(?<!mx)fp8|float8|e4m3", text) else None
