"""What Triton's interpreter lacks for vLLM's own kernels."""

import triton.language as tl
from triton.runtime import Autotuner, interpreter

import attnreg


def adapt():
    kernel, builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
    run, load, store = kernel.run, builder.create_masked_load, builder.create_masked_store

    def as_bool(mask):
        return interpreter.TensorHandle(mask.data.astype(bool), tl.int1)

    def launch(self, *args, grid, **kwargs):
        """A grid's function may set arguments, and a graph records the launch whole."""
        arguments = dict(zip(self.arg_names, args, strict=False)) | kwargs
        grid = grid(arguments) if callable(grid) else grid
        return attnreg.opaque(run, self, grid=grid, **arguments)

    kernel.run = launch
    # Masks that were made from a kernel's boolean arguments arrive as integers.
    builder.create_masked_load = lambda self, at, mask, *rest: load(self, at, as_bool(mask), *rest)
    builder.create_masked_store = lambda self, at, value, mask, *rest: store(
        self, at, value, as_bool(mask), *rest
    )
    # It would patch the whole language again for each call inside a kernel.
    interpreter._patch_lang(tl.cdiv.fn)
    kernel.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    # There is no device to time on, so the first configuration wins.
    Autotuner._bench = lambda self, *args, **kwargs: [0, 0, 0]
