"""The recorded driver has a device's semantics."""

import weakref

import numpy as np
import pytest
import torch

from attnreg import HostReadError, RecordedDriver, opaque


def record(work):
    driver = RecordedDriver()
    driver.begin()
    try:
        result = work()
    finally:
        graph = driver.end()
    return graph, result


def test_contents_are_live_while_python_and_addresses_are_frozen():
    held = {"x": torch.ones(2, 3), "gain": 2}
    original = held["x"]
    graph, out = record(lambda: (held["x"].T * held["gain"])[1:].add_(torch.tensor([0, 10])))
    held.update(x=torch.zeros(2, 3), gain=7)
    original.fill_(3)
    for _ in range(2):
        graph.replay()
        assert out.tolist() == [[6, 16], [6, 16]]


def test_an_opaque_call_is_made_again_with_frozen_arguments():
    def kernel(x, numbers, array):
        return torch.from_numpy(x.numpy() + numbers[0] + array)

    x, numbers, array = torch.zeros(1), [10], np.array([100], np.float32)
    graph, out = record(lambda: opaque(kernel, x + 1, numbers, array=array) * 2)
    x[0] = numbers[0] = array[0] = 5
    graph.replay()
    assert out.item() == 232


SPARSE = torch.eye(2).flip(0).to_sparse()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: torch.complex(x, x).conj() * 2, [2 - 2j, 4 - 4j]),
        (lambda x: torch.complex(x, x).conj().imag * 2, [-2, -4]),
        (lambda x: torch.sparse.mm(SPARSE, x[:, None]), [[2], [1]]),
    ],
    ids=["a lazy conjugate", "a lazy negation", "a sparse weight"],
)
def test_a_tensor_may_be_more_than_its_memory(function, expected):
    x = torch.zeros(2)
    graph, out = record(lambda: function(x))
    x.copy_(torch.tensor([1, 2]))
    graph.replay()
    assert out.tolist() == expected


def test_temporaries_are_not_kept():
    x, temporaries = torch.ones(4), []

    def work():
        doubled = x * 2
        temporaries.append(weakref.ref(doubled.untyped_storage()))
        return doubled.view(torch.int32).view(torch.float32) + 1

    graph, out = record(work)
    x.fill_(2)
    graph.replay()
    assert (temporaries[0](), out.tolist()) == (None, [5] * 4)


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x[x > 0],
        lambda x: x.clone().__setitem__(x > 0, x),
        lambda x: x.repeat_interleave(x),
        lambda x: x.unique(),
        lambda x: torch.equal(x, x),
        lambda x: torch.nn.functional.one_hot(x),
    ],
)
def test_a_host_read_raises(read, scope):
    x = torch.tensor([1, 2])
    with scope(), pytest.raises(HostReadError):
        record(lambda: read(x))


def test_what_a_device_can_capture_is_allowed():
    x = torch.tensor([1, 2])

    def work():
        repeated = x.repeat_interleave(x, output_size=3)
        repeated[repeated > 1] = 0
        return torch.nn.functional.one_hot(repeated, num_classes=2)

    graph, out = record(work)
    x.copy_(torch.tensor([2, 1]))
    graph.replay()
    assert out.tolist() == [[1, 0], [1, 0], [0, 1]]


def test_a_parameter_s_data_can_be_taken_during_capture():
    weight = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    with torch.inference_mode():
        graph, out = record(lambda: weight.data * 2)
    weight.fill_(3)
    graph.replay()
    assert out.tolist() == [6, 6]


def test_an_opaque_call_may_use_a_function_mode_of_its_own():
    class Doubles(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args, **(kwargs or {}))

    def kernel(values):
        with Doubles():
            return torch.neg(values)

    driver, values = RecordedDriver(), torch.ones(1)
    driver.begin()
    result = opaque(kernel, values)
    with pytest.raises(HostReadError):
        values.tolist()  # the driver's own mode is back
    driver.end()
    assert result.tolist() == [-2]
