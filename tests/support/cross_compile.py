"""Compiling the Triton kernels for a GPU that is not here."""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnreg import Device, RecordedDriver, Recurrence
from attnreg_backends.triton import launch, run
from tests.support import features, recurrent, toy


def targeting(device):
    """A scope in which a kernel's `warmup` compiles it for the named device."""
    device = Device.named(device)
    target = GPUTarget("cuda", device.capability, 32)
    if device.platform == "rocm":
        target = GPUTarget("hip", f"gfx{device.capability}", 64)
    driver = SimpleNamespace(
        get_current_device=lambda: f"{device.platform}{device.capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    return mock.patch.object(type(triton.runtime.driver), "active", driver)


def is_hopper_or_later(device):
    """What the backend concludes from what torch says of that GPU."""
    is_amd = device.platform == "rocm"
    version = divmod(device.capability // 10 if is_amd else device.capability, 10)
    with (
        mock.patch.object(torch.version, "hip", "7.0" if is_amd else None),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=version),
    ):
        return launch.is_hopper_or_later.__wrapped__(0)


def compile_kernels(spec, device, steps=(), only=None, **options):
    """Every kernel that a runner's start-up builds on the named device. None is run.

    For a recurrence, `steps` are batches to launch after that, which ought to build no more.
    `only` names the kernels to build, where another test builds the rest.
    """
    kernels = {}

    def compile_only(kernel, grid, *args, OVERLAP, **meta):
        if only is None or kernel.fn.__name__ in only:
            compiled = kernel.warmup(*args, grid=grid, **overlap, **meta)
            kernels[compiled.hash] = compiled

    is_recent = mock.Mock(return_value=is_hopper_or_later(Device.named(device)))
    with mock.patch.object(launch, "is_hopper_or_later", is_recent):
        overlap = launch._overlap_options.__wrapped__(0)
    with (
        targeting(device),
        mock.patch.object(launch, "interpret", compile_only),
        mock.patch("attnreg_backends.triton.layer.is_hopper_or_later", is_recent),
        mock.patch.object(run, "_can_copy", lambda operands, layer: layer.is_aligned),
    ):
        options = {"dtype": "bfloat16", "page_size": 16, "mode": "NONE", **options}
        runner = {"driver": RecordedDriver()}
        if isinstance(spec, Recurrence):
            engine = recurrent.Engine(spec, device=device, runner=runner, **options)
            for batch in steps:
                engine.runner.run(batch, x=engine.layer.draw(sum(batch.query_lens)))
        else:
            engine = features.Engine if spec.indexer else toy.Engine
            engine([spec], device=device, backend="triton", runner=runner, **options)
    return list(kernels.values())
