"""Graphs on an Ascend NPU."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch_npu

from attnreg import CaptureError, StreamDriver, warn_if_untested

_BARS_CAPTURE = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}
_OUT_OF_STREAMS = "207008"


class NpuDriver(StreamDriver):
    """`NPUGraph`s on the current NPU."""

    def __init__(self) -> None:
        npu = torch_npu.npu
        super().__init__(npu.current_stream().device, npu, npu.NPUGraph)
        self._kept: list[torch.Tensor] = []

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        try:
            with super().capturing():
                yield
        except Exception as error:
            if _OUT_OF_STREAMS not in str(error):
                raise
            raise CaptureError(
                "the NPU has no streams left for more graphs; give fewer decode_sizes and "
                f"mixed_sizes, or a Device with a lower max_graphs ({error})"
            ) from error

    def begin(self) -> None:
        for name, value in _BARS_CAPTURE.items():
            if os.environ.get(name) == value:
                raise CaptureError(f"NPU graphs cannot be captured with {name}={value}; unset it")
        warn_if_untested("torch-npu", torch_npu.__version__, "the NPU graph driver")
        super().begin()

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        # Real views would pin each layer's activations at each size for the life of the graphs.
        if tensor.device != self.device or not tensor.numel():
            return tensor
        view: torch.Tensor = torch_npu._C._weak_ref_tensor(tensor)
        return view

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        # The copy lies outside the pool, where a borrowed view would not keep it.
        self._kept.append(tensor.clone())
        return self._kept[-1]

    def close(self) -> None:
        self._kept.clear()
        super().close()
