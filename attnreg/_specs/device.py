"""The device that a plan is made for: detected, or named on a machine that lacks it."""

import re
from dataclasses import dataclass
from typing import Any, Self

from attnreg._errors import ConfigError, PluginError, describe
from attnreg._specs.validate import check_count, choose, use_plain_ints

PLATFORMS = ("cpu", "cuda", "npu")
# Older NPU stacks have 2,048 streams and spend at least one on each graph.
_NPU_MAX_GRAPHS = 1800
# At least as many multiprocessors as any real chip has.
_MOST_SMS = 192


@dataclass(frozen=True, kw_only=True)
class Device:
    """What backends need to know of the hardware.

    Attributes:
        name: A label for people.
        platform: The torch device type: `cpu`, `cuda` or `npu`.
        capability: The CUDA compute capability as one number, such as 90; 0 elsewhere.
        sm_count: CUDA multiprocessors; 0 elsewhere.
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
        choose("platform", self.platform, PLATFORMS)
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
        """A known device such as `h100`, or a compute capability such as `sm90`.

        `cuda`, `cuda:1`, `npu` and so on stand for this machine's, which loads torch.
        """
        squeezed = re.sub(r"[-_ ]", "", str(name).lower())
        if match := re.fullmatch(r"sm(\d{2,3})a?", squeezed):
            return _cuda(f"sm{match[1]}", int(match[1]), _MOST_SMS)
        if re.fullmatch(r"(cuda|npu)(:\d+)?", squeezed):
            return cls.detect(str(name).lower().replace(" ", ""))
        known = {each.replace("-", ""): each for each in NAMED_DEVICES}
        try:
            return NAMED_DEVICES[known.get(squeezed) or choose("device", name, NAMED_DEVICES)]
        except ConfigError as error:
            raise ConfigError(f"{error}, or a compute capability such as sm90") from None

    @classmethod
    def detect(cls, device: object = None) -> Self:
        """A torch device of this machine; by default its accelerator, or else the CPU.

        This loads torch.
        """
        torch = _load_torch()
        default = torch.accelerator.current_accelerator(check_available=True)
        if device is None:
            device = default if default and default.type in ("cuda", "npu") else "cpu"
        try:
            where = torch.device(str(device))
        except RuntimeError:  # torch does not know `npu` until torch_npu is loaded
            raise ConfigError(f"torch finds no {device} device on this machine") from None
        if where.type == "cpu":
            return cls(name="cpu", platform="cpu", detected=True)
        if default is None or default.type != where.type:
            raise ConfigError(f"torch finds no {where.type} device on this machine")
        # Read from the text, since torch wraps a large index around.
        index = None if where.index is None else int(str(device).partition(":")[2])
        if index is not None and index >= (count := torch.accelerator.device_count()):
            raise ConfigError(f"torch finds no {device} on this machine, which has {count}")
        if where.type == "cuda" and torch.version.hip:
            raise ConfigError(
                "this torch is built for AMD GPUs (ROCm), which attnreg does not support; "
                "name another device, such as cpu"
            )
        if where.type == "cuda":
            gpu = torch.cuda.get_device_properties(where)
            return cls(
                name=gpu.name,
                platform="cuda",
                capability=10 * gpu.major + gpu.minor,
                sm_count=gpu.multi_processor_count,
                detected=True,
                index=index,
            )
        if where.type == "npu":
            name = torch.get_device_module(where).get_device_name(where)
            return cls(
                name=name, platform="npu", max_graphs=_NPU_MAX_GRAPHS, detected=True, index=index
            )
        raise ConfigError(f"attnreg runs on cpu, cuda and npu devices, not on {where.type}")

    @property
    def torch_device(self) -> str:
        """Its name in torch, such as `cuda` or `cuda:1`."""
        return self.platform if self.index is None else f"{self.platform}:{self.index}"

    @property
    def max_sm_count(self) -> int:
        """A bound to size buffers by: a plan also runs on larger chips of its capability."""
        return max(self.sm_count, _MOST_SMS)

    def matches(self, other: "Device") -> bool:
        """Whether a plan made for this device holds on `other`."""
        return (self.platform, self.capability) == (other.platform, other.capability)


def _load_torch() -> Any:
    """`import torch` also imports every installed device extension, such as torch_npu."""
    try:
        import torch
    except RuntimeError as error:
        cause = f" It raised {describe(error.__cause__)}" if error.__cause__ else ""
        raise PluginError(f"torch fails to import: {error}{cause}") from error
    return torch


def _cuda(name: str, capability: int, sm_count: int) -> Device:
    return Device(name=name, platform="cuda", capability=capability, sm_count=sm_count)


NAMED_DEVICES = {
    device.name: device
    for device in (
        Device(name="cpu", platform="cpu"),
        _cuda("a100", 80, 108),
        _cuda("rtx4090", 89, 128),
        _cuda("h100", 90, 132),
        _cuda("h200", 90, 132),
        _cuda("b200", 100, 148),
        _cuda("rtx5090", 120, 170),
        Device(name="ascend-910b", platform="npu", max_graphs=_NPU_MAX_GRAPHS),
    )
}
