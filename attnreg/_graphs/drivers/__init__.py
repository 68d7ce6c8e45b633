"""The ways in which graphs are captured and replayed."""

import torch

from attnreg._contract.driver import Driver
from attnreg._errors import PluginError
from attnreg._graphs.drivers.cuda import CudaDriver
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._registry.registry import Registry
from attnreg._specs.device import Device


def driver_for(device: Device, registry: Registry) -> Driver:
    """A new driver on the device; if that has no index, on its platform's current one."""
    platform, index = device.platform, device.index
    if platform == "cpu":
        return RecordedDriver()
    if platform == "cuda":
        index = torch.cuda.current_device() if index is None else index
        return CudaDriver(torch.device("cuda", index))
    with torch.accelerator.device_index(index):
        for plugin in registry:
            if platform in plugin.info.platforms and isinstance(
                found := plugin.driver(platform), Driver
            ):
                return found
    raise PluginError(f"no plugin has a graph driver for {platform} devices")
