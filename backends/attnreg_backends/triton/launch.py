"""Launching a kernel on the GPU, or in Triton's interpreter for tensors on the CPU."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import interpreter

from attnreg import opaque, warn_if_untested

_FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_own_conversion = interpreter._convert_float


def launch(kernel: Any, programs: int, first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run a kernel whose last parameter is `OVERLAP`, on the device of its first argument."""
    # The softmax scales and shifts in one instruction. From Triton 3.10 that has to be asked for.
    options["enable_fp_fusion"] = True
    if first.is_cpu:
        opaque(interpret, kernel, (programs,), first, *args, OVERLAP=False, **options)
    else:
        kernel[(programs,)](first, *args, **_overlap_options(first.get_device()), **options)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the last kernel, which may still be running, and then let the next one start.

    Every program must call it before it stores. Where the last kernel is known to let this one
    start only so, all that is older is complete, and may be read first to hide the latency.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    """Let the next kernel start now, while even the one before this may still be running.

    One program at least must still `await_inputs`, or this kernel could end before that one does.
    """
    if OVERLAP:
        gdc_launch_dependents()


@functools.cache
def is_hopper_or_later(device: int) -> bool:
    """`device` is what a tensor's `get_device` gives, which on the CPU is -1."""
    is_nvidia = device >= 0 and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def _overlap_options(device: int) -> dict[str, bool]:
    # Triton's AMD target refuses `launch_pdl` even when it is false.
    if not is_hopper_or_later(device):
        return {"OVERLAP": False}
    return {"OVERLAP": True, "launch_pdl": True}


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    warn_if_untested("triton", triton.__version__, "the triton backend on the CPU")
    # The interpreter computes masked lanes too, and numpy would warn about them.
    with _interpreting(), np.errstate(all="ignore"):
        interpreter.InterpretedFunction(kernel.fn)[grid](*args, **options)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """What `TRITON_INTERPRET=1` does, for one launch.

    That variable counts only if set before Triton's first import, which torch may have done, and
    it would then hold for the GPU too.
    """

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    # A launch imports Gluon, which would then keep the interpreter's functions for good.
    importlib.import_module("triton.experimental.gluon.language")
    compiled_call = triton.JITFunction.__call__
    standard_library = interpreter._patch_lang(tl.cdiv.fn)
    triton.JITFunction.__call__, interpreter._convert_float = call, _convert_float
    # Checking for overflow takes a third of the time, and outside debugging the result is dropped.
    builder, options = interpreter.interpreter_builder, interpreter.interpreter_builder.options
    builder.options = type(options)(**vars(options) | {"sanitize_overflow": options.debug})
    try:
        yield
    finally:
        builder.options = options
        triton.JITFunction.__call__, interpreter._convert_float = compiled_call, _own_conversion
        standard_library.restore()


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _convert_float(values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """The interpreter's own rounding to fp8 drops the carry, so that 7.99 becomes 4."""
    if source != tl.float32 or target not in _FP8:
        return _own_conversion(values, source, target, rounding)
    return torch.from_numpy(values.copy()).to(_FP8[target]).view(torch.uint8).numpy()
