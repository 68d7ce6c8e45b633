"""attnreg's backends as attention backends of vLLM. All knowledge of vLLM is in this package.

Each of vLLM's processes imports this module and calls `register`, whichever backend it uses. So
nothing more is loaded, not even a plugin, until vLLM looks one of the names up.
"""

import functools
import logging
import re
import warnings
from importlib.metadata import entry_points, version
from typing import Any

from attnreg import TESTED_VERSIONS, AttnregWarning, PluginError, warn_if_untested

PREFIX = "ATTNREG"


def register() -> None:
    """The entry point: offer `ATTNREG`, and `ATTNREG_<NAME>` for each installed backend."""
    try:
        for name in _entry_names():
            _enum_member(name)
    except Exception as error:  # vLLM must still start for those who do not use us
        warnings.warn(_mismatch(error), AttnregWarning, stacklevel=2)


def __getattr__(name: str) -> type:
    """The class that vLLM finds behind one of the names."""
    if not name.startswith(PREFIX) or name not in _entry_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    warn_if_untested("vllm", version("vllm"), f"the attention backend {name}")
    try:
        from attnreg._vllm.backend import backend_class
    except ImportError as error:
        raise PluginError(_mismatch(error)) from error
    return backend_class(name, _entry_names()[name])


@functools.cache
def _entry_names() -> dict[str, str | None]:
    """The plugin's entry point behind each name. `None` leaves the choice to the resolver."""
    names = sorted(entry_points(group="attnreg").names)
    return {PREFIX: None} | {re.sub(r"\W", "_", f"{PREFIX}_{each}").upper(): each for each in names}


def _enum_member(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, logger

    if name not in AttentionBackendEnum.__members__:
        logger.addFilter(_is_not_ours)  # or each name would be a line in everyone's log
        member = AttentionBackendEnum.register(name, f"{__name__}.{name}")
        # A spawned process unpickles its config, and so this member, before it loads plugins.
        member.__reduce_ex__ = lambda protocol: (_enum_member, (name,))
    return AttentionBackendEnum[name]


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or __name__ not in record.getMessage()


def _mismatch(error: Exception) -> str:
    tested = " to ".join(dict.fromkeys(TESTED_VERSIONS["vllm"]))
    return (
        f"attnreg's backends cannot be used in vLLM {version('vllm')} "
        f"({type(error).__name__}: {error}); they are tested with vLLM {tested}"
    )
