"""Loading a group of entry points, so that one that fails stops no other."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

from attnreg._errors import PluginError, describe
from attnreg._specs.validate import normalize


@dataclass(frozen=True)
class LoadFailure:
    """An entry point that gave no backend or platform, and why."""

    name: str
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"plugin {self.name} failed to load: {self.cause}"


def load_each(group: str, accept: Callable[[object, str], object]) -> list[LoadFailure]:
    """Pass each entry point's object and origin to `accept`."""
    failures = []
    for entry in sorted(entry_points(group=group), key=_load_order):
        origin = f"{entry.value} ({entry.dist.name})" if entry.dist else entry.value
        try:
            # Standard output may be carrying JSON.
            with contextlib.redirect_stdout(sys.stderr):
                accept(entry.load(), origin)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            cause = str(error) if isinstance(error, PluginError) else describe(error)
            failures.append(LoadFailure(normalize(entry.name), origin, cause))
    return failures


def is_built_in(origin: str) -> bool:
    return origin.endswith("(attnreg)")


def _load_order(entry: EntryPoint) -> tuple[bool, str, str]:
    """Our own first, so that installing a plugin never changes what a known name means."""
    return (entry.dist is None or entry.dist.name != "attnreg", entry.name, entry.value)
