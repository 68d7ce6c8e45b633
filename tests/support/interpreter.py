"""Triton's interpreter spends half its time working out the same few types. Here it keeps them."""

import contextlib

import pytest
import triton.language as tl
from triton.runtime import interpreter

from attnreg_backends.triton import launch

_interpreting = launch._interpreting
_init_tensor, _init_block = tl.tensor.__init__, tl.block_type.__init__
_tensors, _blocks = {}, {}


def _tensor(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    vars(self).update(_tensors[type.name], handle=handle, type=type)


def _block(self, element_ty, shape):
    key = element_ty.name, *[getattr(side, "value", side) for side in shape]
    if key not in _blocks:
        _init_block(self, element_ty, shape)
        _blocks[key] = vars(self).copy()
    vars(self).update(_blocks[key])


def _by_names(function):
    """For a function of types alone. A type's name says all of it, and is quicker to compare."""
    results = {}

    def remembered(*types):
        key = tuple([each.name for each in types])
        if key not in results:
            results[key] = function(*types)
        return results[key]

    return remembered


_REPLACEMENTS = (
    (tl.tensor, "__init__", _tensor),
    (tl.block_type, "__init__", _block),
    (tl.block_type, "with_element_ty", _by_names(tl.block_type.with_element_ty)),
    (interpreter, "_get_np_dtype", _by_names(interpreter._get_np_dtype)),
)


@contextlib.contextmanager
def interpreting_with_kept_types():
    """`launch._interpreting`. The compiler never sees the replacements."""
    with _interpreting(), pytest.MonkeyPatch.context() as patch:
        for replacement in _REPLACEMENTS:
            patch.setattr(*replacement)
        yield
