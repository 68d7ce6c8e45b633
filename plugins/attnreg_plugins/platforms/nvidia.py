"""NVIDIA's GPUs."""

import re
from typing import Any

from attnreg import Device, Platform

# At least as many multiprocessors as any real chip has.
_MOST_SMS = 192


def _gpu(name: str, capability: int, sm_count: int) -> Device:
    return Device(name=name, platform="cuda", capability=capability, sm_count=sm_count)


def _detect(where: Any) -> Device | None:
    import torch

    if torch.version.hip:
        return None
    gpu = torch.cuda.get_device_properties(where)
    return _gpu(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count)


def _parse(name: str) -> Device | None:
    match = re.fullmatch(r"sm(\d{2,3})a?", name)
    return _gpu(f"sm{match[1]}", int(match[1]), _MOST_SMS) if match else None


PLATFORM = Platform(
    name="cuda",
    detect=_detect,
    parse=_parse,
    devices=(
        _gpu("a100", 80, 108),
        _gpu("rtx4090", 89, 128),
        _gpu("h100", 90, 132),
        _gpu("h200", 90, 132),
        _gpu("b200", 100, 148),
        _gpu("rtx5090", 120, 170),
    ),
)
