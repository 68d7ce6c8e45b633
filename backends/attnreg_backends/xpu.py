"""Graphs on an Intel GPU."""

from typing import Any

import torch

from attnreg import StreamDriver


class XpuDriver(StreamDriver):
    """`XPUGraph`s on one GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.xpu, torch.xpu.XPUGraph)

    def _begin_capture(self, graph: Any) -> None:
        graph.capture_begin(pool=self._pool)  # it has no error modes
