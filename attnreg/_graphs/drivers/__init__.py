"""The ways in which graphs are captured and replayed."""

import torch

from attnreg._contract.driver import Driver
from attnreg._errors import PluginError
from attnreg._graphs.drivers.cuda import CudaDriver
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._registry.registry import Registry


def driver_for(platform: str, registry: Registry) -> Driver:
    """A new driver on the platform's current device."""
    if platform == "cpu":
        return RecordedDriver()
    if platform == "cuda":
        return CudaDriver(torch.device("cuda", torch.cuda.current_device()))
    for plugin in registry:
        if platform in plugin.info.platforms and isinstance(
            found := plugin.driver(platform), Driver
        ):
            return found
    raise PluginError(f"no plugin has a graph driver for {platform} devices")
