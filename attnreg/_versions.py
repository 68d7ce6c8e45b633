"""The releases of other libraries that attnreg is tested with."""

import warnings
from collections.abc import Mapping
from types import MappingProxyType

from packaging.version import Version

from attnreg._errors import AttnregWarning, ConfigError

TESTED_VERSIONS: Mapping[str, tuple[str, str]] = MappingProxyType(
    {
        "torch": ("2.11", "2.13"),
        "triton": ("3.6", "3.9"),
        "transformers": ("5.17", "5.27"),
        "flashinfer-python": ("0.7.8", "0.7.8"),
        "torch-npu": ("2.11", "2.14"),
        "vllm": ("0.35", "0.35"),
    }
)
"""The oldest and the newest tested release of each distribution. `2.13` covers every `2.13.x`."""

_warned: set[str] = set()


def warn_if_untested(distribution: str, version: str, user: str) -> None:
    """Warn, once for each library, that private calls are about to meet an untested release.

    Args:
        distribution: One of `TESTED_VERSIONS`.
        version: That of the module which was imported.
        user: What is about to make the calls.
    """
    if distribution not in TESTED_VERSIONS:
        raise ConfigError(f"{distribution!r} is not one of {', '.join(TESTED_VERSIONS)}")
    ends = TESTED_VERSIONS[distribution]
    found, oldest, newest = (Version(each).release for each in (version, *ends))
    if distribution in _warned or oldest <= found[: len(newest)] <= newest:
        return
    _warned.add(distribution)
    warnings.warn(
        f"{distribution} {version} is untested: {user} relies on its private interfaces, and is "
        f"tested with {' to '.join(dict.fromkeys(ends))}",
        AttnregWarning,
        stacklevel=2,
    )
