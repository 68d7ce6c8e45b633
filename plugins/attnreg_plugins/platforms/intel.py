"""Intel's GPUs. Planning loads this module, so it imports torch only when it is called."""

from typing import Any

from attnreg import Device, Platform


def _detect(where: Any) -> Device:
    import torch

    return Device(name=torch.xpu.get_device_name(where), platform="xpu")


def _driver(where: Any) -> object:
    from attnreg_backends.xpu import XpuDriver

    return XpuDriver(where)


PLATFORM = Platform(
    name="xpu",
    detect=_detect,
    driver=_driver,
    devices=(Device(name="max-1550", platform="xpu"),),
)
