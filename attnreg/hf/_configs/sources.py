"""Finding a config's file, and reading it within limits."""

import contextlib
import difflib
import json
import os
import re
from numbers import Integral
from pathlib import Path
from typing import Any

from attnreg._errors import ConfigError, ModelError, describe
from attnreg._specs.layers import MAX_LAYERS

FILE_NAME = "config.json"
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
INSTALL_HINT = 'reading or running a model needs transformers: pip install "transformers>=5.17,<6"'

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)
# transformers makes lists as long as these keys say.
_LENGTHS = re.compile(r"(^|_)(layers?|num_blocks|cycles|loops|attention_types)$")
# Large, and nothing to do with attention.
_IGNORED = ("quantization_config", "id2label", "label2id", "num_labels")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def find_file(name: str) -> Path:
    """The config of a folder, a file or a model on the hub."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path / FILE_NAME
    if name and os.path.exists(path):
        return path
    if _HUB_ID.fullmatch(name):
        return _download(name)
    raise ModelError(f"there is no file or folder {name!r}{_nearest(path)}")


def find_beside(name: str, file_name: str) -> Path | None:
    """Another of the model's files, if it has one. `X_config.json` goes with `X_{file_name}`."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        path /= FILE_NAME
    elif not os.path.exists(path):
        with contextlib.suppress(Exception):  # most models have none
            return _fetch(name, file_name)
    if not path.name.endswith(FILE_NAME):
        return None
    path = path.with_name(path.name.removesuffix(FILE_NAME) + file_name)
    return path if os.path.isfile(path) else None


def _fetch(name: str, file_name: str) -> Path:
    import huggingface_hub as hub

    if not isinstance(hub.try_to_load_from_cache(name, file_name), str):
        # With no network this fails at once, where a download retries for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file_name))
    return Path(hub.hf_hub_download(name, file_name))


def _download(name: str) -> Path:
    try:
        return _fetch(name, FILE_NAME)
    except ImportError:
        raise ModelError(INSTALL_HINT) from None
    except Exception as error:
        raise ModelError(
            f"there is no file or folder {name!r}{_nearest(Path(name))}\n"
            f"Nor does the hub give a {FILE_NAME} for it: {describe(error)}"
        ) from error


def _nearest(path: Path) -> str:
    siblings = os.listdir(path.parent) if os.access(f"{path.parent}/", os.R_OK) else []
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    return f"; did you mean {path.parent / nearest[0]}?" if nearest else ""


def load_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"it is larger than {MAX_BYTES // 2**20} MiB, the limit for a config")
    try:
        record = json.loads(data)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{where}: not valid JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: not valid {error.encoding}: {error.reason}") from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise ConfigError(f"it must hold a JSON object, not a {type(record).__name__}")
    return record


def checked_copy(value: Any, key: str = "", depth: int = 0) -> Any:
    """A copy that transformers may change, and whose numbers cannot make it run out of memory."""
    if depth > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    if isinstance(value, dict):
        if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
            return float(value["__float__"])  # as transformers saves them
        kept = (name for name in value if name not in _IGNORED)
        return {str(name): checked_copy(value[name], str(name), depth + 1) for name in kept}
    if isinstance(value, list):
        return [checked_copy(item, key, depth + 1) for item in value]
    if isinstance(value, Integral) and not isinstance(value, int):
        value = int(value)  # transformers refuses NumPy's
    if isinstance(value, int) and value > MAX_LAYERS and _LENGTHS.search(key):
        raise ConfigError(f"{key} is {value:,}; the limit is {MAX_LAYERS:,}")
    return value
