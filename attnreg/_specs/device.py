"""The device that a plan is made for: detected, or named on a machine that lacks it."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from attnreg._errors import AttnregWarning, ConfigError, PluginError, describe
from attnreg._specs.validate import check_count, suggest, use_plain_ints

if TYPE_CHECKING:
    from attnreg._specs.platforms import Platforms

# Buffers are sized for at least this many multiprocessors.
_MOST_SMS = 192


@dataclass(frozen=True, kw_only=True)
class Device:
    """What backends need to know of the hardware.

    Attributes:
        name: A label for people.
        platform: The name of its `Platform`, such as `cpu`, `cuda` or `rocm`. For torch, use
            `torch_device`.
        capability: Its architecture as one number, in the platform's terms: 90 for SM90 on
            `cuda`, 942 for gfx942 on `rocm`. 0 where the platform has none.
        sm_count: Multiprocessors or compute units; 0 where the platform gives none.
        max_graphs: How many graphs the device can hold, where that is limited.
        detected: Whether this is the machine at hand. Only then are backends asked whether
            they are installed.
        index: Which of the machine's GPUs or NPUs; `None` for the one that is current at the time.
    """

    name: str
    platform: str
    capability: int = 0
    sm_count: int = 0
    max_graphs: int | None = None
    detected: bool = False
    index: int | None = None

    def __post_init__(self) -> None:
        # It need not be installed: a saved plan opens anywhere.
        object.__setattr__(self, "platform", platform_name(self.platform))
        use_plain_ints(self)
        is_cuda = self.platform == "cuda"
        check_count("capability", self.capability, least=int(is_cuda))
        check_count("sm_count", self.sm_count, least=int(is_cuda))
        if self.max_graphs is not None:
            check_count("max_graphs", self.max_graphs)
        if self.index is not None:
            check_count("index", self.index, least=0, most=0 if self.platform == "cpu" else 127)

    @classmethod
    def named(cls, name: str) -> "Device":
        """A known device such as `h100`, or an architecture such as `sm90`.

        A platform's name, as in `cuda`, `cuda:1` or `npu`, stands for this machine's device, which
        loads torch. As in torch, `cuda` is also a GPU of any platform that torch calls so.
        """
        platforms, squeezed = _platforms(), squeeze(str(name))
        if device := platforms.find(squeezed):
            return device
        text = str(name).lower().replace(" ", "")
        kind = text.partition(":")[0]
        if any(kind in (each.name, each.torch_type) for each in platforms.by_name.values()):
            return cls.detect(text)
        known = suggest(str(name), [device.name for device in platforms.named_devices()])
        raise ConfigError(
            f"unknown device {name!r}; {known}, or a compute capability such as sm90"
            + platforms.trouble
        )

    @classmethod
    def detect(cls, device: object = None) -> Self:
        """A torch device of this machine; by default its accelerator, or else the CPU.

        This loads torch.
        """
        torch, platforms = _load_torch(), _platforms()
        default = torch.accelerator.current_accelerator(check_available=True)
        torch_types = {each.torch_type for each in platforms.by_name.values()}
        if device is None:
            device = default if default and default.type in torch_types else "cpu"
            if default and device == "cpu" and platforms.failures:
                message = f"using the CPU, as no platform has {default.type} devices"
                warnings.warn(message + platforms.trouble, AttnregWarning, stacklevel=2)
        kind, colon, number = str(device).partition(":")
        torch_type = platforms.by_name[kind].torch_type if kind in platforms.by_name else kind
        try:
            where = torch.device(torch_type + colon + number)
        except RuntimeError:  # torch does not know `npu` until torch_npu is loaded
            hint = "" if kind in platforms.by_name else ", and no plugin adds that platform"
            raise ConfigError(
                f"torch finds no {device} device on this machine{hint}{platforms.trouble}"
            ) from None
        index = None
        if where.type != "cpu":
            if default is None or default.type != where.type:
                raise ConfigError(f"torch finds no {kind} device on this machine")
            index = int(number) if number else None  # torch wraps a large index around
            if index is not None and index >= (count := torch.accelerator.device_count()):
                raise ConfigError(f"torch finds no {device} on this machine, which has {count}")
        found = platforms.detect(where)
        if found is None:
            raise ConfigError(
                f"no installed platform knows this machine's {where.type} device; attnreg has "
                f"{', '.join(platforms.by_name)}, and a plugin can add another{platforms.trouble}"
            )
        if kind not in (where.type, found.platform):
            raise ConfigError(f"this machine has {found.name}, which is no {kind} device")
        return cls(**vars(replace(found, detected=True, index=index)))

    @property
    def torch_type(self) -> str:
        """Its type in torch, such as `cuda`. That is its platform's to say, if it is installed."""
        platform = _platforms().by_name.get(self.platform)
        return platform.torch_type if platform else self.platform

    @property
    def torch_device(self) -> str:
        """Its name in torch, such as `cuda` or `cuda:1`."""
        return self.torch_type if self.index is None else f"{self.torch_type}:{self.index}"

    @property
    def max_sm_count(self) -> int:
        """A bound to size buffers by: a plan also runs on larger chips of its capability."""
        return max(self.sm_count, _MOST_SMS)

    def matches(self, other: "Device") -> bool:
        """Whether a plan made for this device holds on `other`."""
        return (self.platform, self.capability) == (other.platform, other.capability)


def find_here(wanted: Device, claim: str, where: object = None) -> Device:
    """This machine's device in the place of `wanted`, or at `where`. It must match `wanted`.

    Args:
        claim: How the error introduces `wanted`, as in "the plan was made for".
    """
    here = Device.detect(where or wanted.torch_device)
    if not wanted.matches(here):
        raise ConfigError(f"{claim} {wanted.name}, and this machine has {here.name}")
    return here


def _load_torch() -> Any:
    """`import torch` also imports every installed device extension, such as torch_npu."""
    try:
        import torch
    except RuntimeError as error:
        cause = f" It raised {describe(error.__cause__)}" if error.__cause__ else ""
        raise PluginError(f"torch fails to import: {error}{cause}") from error
    return torch


def _platforms() -> "Platforms":
    from attnreg._specs.platforms import installed_platforms  # which is made of devices

    return installed_platforms()


def platform_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise ConfigError(f"a platform's name is letters, digits and '_', not {name!r}")
    return name.lower()


def squeeze(name: str) -> str:
    """A device's name is read in any letter case, and with any separators."""
    return re.sub(r"[-_ ]", "", name.lower())
