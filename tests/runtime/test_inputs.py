"""Declaring the model's inputs, and getting their values to the device."""

import numpy as np
import pytest
import torch

import attnreg
from attnreg import Batch, ConfigError, RequestInput, StepError, TokenInput
from tests.support.inputs import check_every_kind_of_input
from tests.support.toy import FULL, WIDTH, Engine


def echo(declared):
    inputs = {"x": TokenInput(torch.float32, (WIDTH,)), "extra": declared}

    def wrap(model):
        return lambda positions, x, extra: (model(positions, x), extra)

    runner = Engine([FULL], wrap=wrap, runner={"inputs": inputs}, mode="NONE").runner
    x = torch.zeros(3, WIDTH)
    return lambda values: runner.run(Batch([3], [0], [[0]]), x=x, extra=values)[1].tolist()


def test_every_kind_of_input():
    check_every_kind_of_input(Engine)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64, ">i4", np.float32])
def test_ids_may_be_of_any_type_that_holds_them(dtype):
    assert echo(TokenInput(torch.int64))(np.array([3, 49, 7], dtype)) == [3, 49, 7]


@pytest.mark.parametrize(
    "values",
    [np.array([1, 2, 2**31], np.uint32), [1, 2, 2.5], [1, 2, np.nan], [1, 2, 2**70], ["a"] * 3],
)
def test_values_that_would_change_are_refused(values):
    with pytest.raises(StepError, match="extra"):
        echo(TokenInput(torch.int32))(values)


@pytest.mark.parametrize("kind", [TokenInput, RequestInput])
@pytest.mark.parametrize(
    "fields",
    [{"shape": (-1,)}, {"shape": (2.5,)}, {"shape": None}]
    + [{"padding": padding} for padding in ("none", None, 0.5, 2**40, float("nan"))],
    ids=str,
)
def test_a_bad_declaration_is_refused(kind, fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        kind(torch.int32, **fields)


@pytest.mark.parametrize("inputs", [TokenInput(torch.int32), ["x"], {0: TokenInput(torch.int32)}])
def test_declarations_need_names(inputs):
    with pytest.raises(ConfigError, match="name"):
        Engine([FULL], runner={"inputs": inputs})


def test_a_shape_may_be_a_bare_size_or_numpys():
    assert TokenInput(torch.float32, 8).shape == TokenInput(torch.float32, np.array([8])).shape
    assert attnreg.TokenInput(torch.bfloat16, [2, 3], float("-inf")).shape == (2, 3)
