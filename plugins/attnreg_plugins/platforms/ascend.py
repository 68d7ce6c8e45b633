"""Huawei's Ascend NPUs. Their graph driver comes from the `ascend_fia` plugin."""

from typing import Any

from attnreg import Device, Platform


def _npu(name: str) -> Device:
    # Older NPU stacks have 2,048 streams and spend at least one on each graph.
    return Device(name=name, platform="npu", max_graphs=1800)


def _detect(where: Any) -> Device:
    import torch

    return _npu(torch.get_device_module(where).get_device_name(where))


PLATFORM = Platform(name="npu", detect=_detect, devices=(_npu("ascend-910b"),))
