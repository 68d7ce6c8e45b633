"""The ways in which graphs are captured and replayed."""

import torch

from attnreg._errors import PluginError
from attnreg._registry.registry import Registry
from attnreg._runtime.drivers.base import Driver
from attnreg._runtime.drivers.cuda import CudaDriver
from attnreg._runtime.drivers.recorded import RecordedDriver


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
