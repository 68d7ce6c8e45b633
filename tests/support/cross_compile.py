"""Compiling the Triton kernels for a GPU that is not here."""

from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnreg import Device, RecordedDriver, Recurrence
from attnreg_backends.triton import launch
from tests.support import recurrent
from tests.support.toy import Engine


def targeting(device):
    """A scope in which a kernel's `warmup` compiles it for the named device."""
    capability = Device.named(device).capability
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    return mock.patch.object(type(triton.runtime.driver), "active", driver)


def compile_kernels(spec, device, steps=(), **options):
    """Every kernel that a runner's start-up builds on the named device. None is run.

    For a recurrence, `steps` are batches to launch after that, which ought to build no more.
    """
    kernels = {}

    def compile_only(kernel, grid, *args, OVERLAP, **meta):
        compiled = kernel.warmup(*args, grid=grid, OVERLAP=capability >= 90, **meta)
        kernels[compiled.hash] = compiled

    capability = Device.named(device).capability
    with targeting(device), mock.patch.object(launch, "interpret", compile_only):
        options = {"dtype": "bfloat16", "page_size": 16, "mode": "NONE", **options}
        runner = {"driver": RecordedDriver()}
        if isinstance(spec, Recurrence):
            engine = recurrent.Engine(spec, device=device, runner=runner, **options)
            for batch in steps:
                engine.runner.run(batch, x=engine.layer.draw(sum(batch.query_lens)))
        else:
            Engine([spec], device=device, backend="triton", runner=runner, **options)
    return list(kernels.values())
