"""Families of devices, and finding those that are installed."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attnreg._errors import AttnregError, ConfigError, PluginError, describe
from attnreg._specs.device import Device, platform_name, squeeze
from attnreg._specs.entry_points import LoadFailure, is_built_in, load_each

GROUP = "attnreg.platforms"


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A family of devices. A package adds one through the entry-point group `attnreg.platforms`.

    Planning loads it, so its module must import no torch. `detect` and `driver` may.

    Attributes:
        name: What `Device.platform` and `BackendInfo.platforms` call it.
        detect: Takes a `torch.device` of its `torch_type` that this machine has. Returns its
            `Device`, or `None` if it belongs to another platform.
        torch_type: What torch calls its devices. By default, `name`.
        devices: Those that can be planned for by name. The support matrix has a row for each.
        parse: Takes any other name, in lower case and with no `-`, `_` or space. Returns the
            `Device` that it stands for, or `None`.
        driver: Takes a `torch.device` with its index, and returns a new graph `Driver`. Without
            it, the `torch_type` `cuda` has torch's CUDA graphs, and any other needs a backend's
            `attnreg_driver` hook.
    """

    name: str
    detect: Callable[[Any], Device | None]
    torch_type: str = ""
    devices: Sequence[Device] = ()
    parse: Callable[[str], Device | None] | None = None
    driver: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", platform_name(self.name))
        object.__setattr__(self, "torch_type", platform_name(self.torch_type or self.name))
        object.__setattr__(self, "devices", tuple(self.devices))
        for device in self.devices:
            if not isinstance(device, Device) or device.platform != self.name or device.detected:
                raise ConfigError(f"{device!r} is not an undetected Device of platform {self.name}")


CPU = Platform(
    name="cpu",
    detect=lambda where: Device(name="cpu", platform="cpu"),
    devices=(Device(name="cpu", platform="cpu"),),
)


@dataclass
class Platforms:
    """Platforms by name, and their devices by squeezed name."""

    by_name: dict[str, Platform] = field(default_factory=dict)
    devices: dict[str, Device] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    failures: list[LoadFailure] = field(default_factory=list)

    def add(self, platform: object, origin: str) -> None:
        if not isinstance(platform, Platform):
            raise PluginError(f"it is {platform!r}, not a Platform")
        if holder := self.origins.get(platform.name):
            raise PluginError(f"duplicate name: {platform.name!r} is taken by {holder}")
        if platform.torch_type == "cpu" and platform is not CPU:
            raise PluginError("the torch_type cpu is the built-in platform's")
        devices = {squeeze(device.name): device for device in platform.devices}
        for name, device in devices.items():
            if self.find(name) or name in self.by_name:
                raise PluginError(f"duplicate name: the device {device.name!r} is taken")
        self.by_name[platform.name], self.origins[platform.name] = platform, origin
        self.devices |= devices

    def named_devices(self, *, built_in: bool = False) -> list[Device]:
        devices = self.devices.values()
        return [d for d in devices if not built_in or is_built_in(self.origins[d.platform])]

    def find(self, name: str) -> Device | None:
        """The device that a squeezed name stands for."""
        parsed = (_ask(each, "parse", name) for each in self.by_name.values() if each.parse)
        return self.devices.get(name) or next(filter(None, parsed), None)

    def detect(self, where: Any) -> Device | None:
        """Outside platforms come first: they may know a device that passes for a built-in one."""
        able = (each for each in reversed(self.by_name.values()) if each.torch_type == where.type)
        return next(filter(None, (_ask(each, "detect", where) for each in able)), None)

    @property
    def trouble(self) -> str:
        """For the end of a message about a device that was not found."""
        return "".join(f"; platform {f.name} failed to load: {f.cause}" for f in self.failures)


def _ask(platform: Platform, question: str, argument: object) -> Device | None:
    try:
        device = getattr(platform, question)(argument)
    except AttnregError:
        raise
    except Exception as error:
        raise PluginError(f"{platform.name}'s {question} raised {describe(error)}") from error
    if device is None or (isinstance(device, Device) and device.platform == platform.name):
        return device
    raise PluginError(f"{platform.name}'s {question} returned {device!r}, not one of its devices")


def installed_platforms() -> Platforms:
    return _installed(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _installed(search_path: tuple[str, ...]) -> Platforms:
    platforms = Platforms()
    platforms.add(CPU, "the core (attnreg)")
    platforms.failures = load_each(GROUP, platforms.add)
    return platforms
