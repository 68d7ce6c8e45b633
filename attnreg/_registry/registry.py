"""A set of backends by name."""

from collections.abc import Iterable, Iterator
from typing import Self

import pluggy

from attnreg._errors import PluginError, describe
from attnreg._registry.hooks import PROJECT
from attnreg._registry.plugin import Plugin
from attnreg._specs.entry_points import LoadFailure, load_each
from attnreg._specs.platforms import installed_platforms
from attnreg._specs.validate import normalize, suggest


class Registry:
    """Backends by name. Iterating gives each `Plugin`.

    Args:
        plugins: Modules or objects with hooks. For the installed ones, use `discover`.

    Attributes:
        failures: The entry points that did not load.
    """

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self._plugins: dict[str, Plugin] = {}
        self.failures: list[LoadFailure] = []
        for plugin in plugins:
            self.register(plugin)

    @classmethod
    def discover(cls) -> Self:
        """A new registry of the `attnreg` entry points. One that fails stops no other."""
        registry = cls()
        failures = load_each(PROJECT, lambda each, origin: registry.register(each, origin=origin))
        registry.failures = [*failures, *installed_platforms().failures]
        return registry

    def register(self, plugin: object, *, origin: str = "registered in code") -> Plugin:
        """Add a module or object with hooks.

        Raises:
            PluginError: Its hooks break the contract, or its name is taken.
        """
        try:
            loaded = Plugin(plugin, origin)
        except pluggy.PluginValidationError as error:
            raise PluginError(describe(error)) from error
        if holder := self._plugins.get(loaded.name):
            raise PluginError(f"duplicate name: {loaded.name!r} is taken by {holder.origin}")
        self._plugins[loaded.name] = loaded
        return loaded

    def __getitem__(self, name: str) -> Plugin:
        """The plugin of this name. If it failed to load, the error gives the cause."""
        if plugin := self._plugins.get(normalize(name)):
            return plugin
        for failure in self.failures:
            if failure.name == normalize(name):
                raise PluginError(f"backend {name!r} failed to load: {failure.cause}")
        raise PluginError(f"unknown backend {name!r}; {suggest(name, self._plugins)}")

    def __iter__(self) -> Iterator[Plugin]:
        return iter(self._plugins.values())


def registry_or_installed(registry: Registry | None) -> Registry:
    if not isinstance(registry, Registry | None):
        raise PluginError(f"registry must be an attnreg.Registry, not {registry!r}")
    return Registry.discover() if registry is None else registry
