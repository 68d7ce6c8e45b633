"""The ways in which graphs are captured and replayed."""

import torch

from attnreg._contract.driver import Driver
from attnreg._errors import PluginError
from attnreg._graphs.drivers.cuda import CudaDriver
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._registry.registry import Registry
from attnreg._specs.device import Device
from attnreg._specs.platforms import installed_platforms


def driver_for(device: Device, registry: Registry) -> Driver:
    """A new driver on the device; if that has no index, on its platform's current one."""
    name, index = device.platform, device.index
    if name == "cpu":
        return RecordedDriver()
    platform = installed_platforms().by_name.get(name)
    if platform and platform.driver:
        index = torch.accelerator.current_device_index() if index is None else index
        made = platform.driver(torch.device(platform.torch_type, index))
        if not isinstance(made, Driver):
            raise PluginError(f"{name}'s driver returned {made!r}, not a Driver")
        return made
    if device.torch_type == "cuda":
        index = torch.cuda.current_device() if index is None else index
        return CudaDriver(torch.device("cuda", index))
    with torch.accelerator.device_index(index):
        for plugin in registry:
            if name in plugin.info.platforms and isinstance(found := plugin.driver(name), Driver):
                return found
    raise PluginError(f"no plugin has a graph driver for {name} devices")
