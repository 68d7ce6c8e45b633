"""AMD's GPUs. A ROCm build of torch calls them `cuda`, and has the same graphs for them."""

import re
from typing import Any

from attnreg import Device, Platform


def _gpu(name: str, architecture: str, compute_units: int) -> Device | None:
    """Its capability is 942 for gfx942. The last two digits are hexadecimal: gfx90a has 910."""
    match = re.fullmatch(r"gfx(\d{1,2})([\da-f])([\da-f])", architecture)
    if not match:
        return None
    capability = 100 * int(match[1]) + 10 * int(match[2], 16) + int(match[3], 16)
    return Device(name=name, platform="rocm", capability=capability, sm_count=compute_units)


def _detect(where: Any) -> Device | None:
    import torch

    if not torch.version.hip:
        return None
    gpu = torch.cuda.get_device_properties(where)
    architecture = gpu.gcnArchName.partition(":")[0]  # as in gfx942:sramecc+:xnack-
    return _gpu(gpu.name or architecture, architecture, gpu.multi_processor_count)


MI300X = Device(name="mi300x", platform="rocm", capability=942, sm_count=304)
PLATFORM = Platform(
    name="rocm",
    torch_type="cuda",
    detect=_detect,
    parse=lambda name: _gpu(name, name, MI300X.sm_count),
    devices=(MI300X,),
)
