"""The guards against silent faults, where CUDA graphs and streams make a difference."""

import functools

import pytest
import torch

from attnreg import Batch, StepError
from tests.gpu.test_runtime import on_gpu
from tests.runtime import test_autocast, test_replaced, test_shared_memory, test_threads
from tests.support.inputs import check_every_kind_of_input
from tests.support.toy import FULL, SLIDING, STATE, WIDTH


def test_every_kind_of_input():
    check_every_kind_of_input(on_gpu)


def test_host_inputs_and_tables_of_growing_size_with_the_host_far_ahead():
    engine, results = on_gpu([FULL], max_tokens=20_000, max_seq_len=20_000, mode="NONE"), []
    xs = [torch.randn(tokens, WIDTH) for tokens in (*range(1, 40), 20_000, 5, 19_000, 19_999, 7)]
    torch.cuda._sleep(200_000_000)
    for x in xs:
        batch = Batch([len(x)], [0], [engine.free_pages])
        results.append(engine.runner.run(batch, x=x.numpy())[:50])
    for x, out in zip(xs, results, strict=True):
        engine.expect(out, [(x[:50], 50)])


@pytest.mark.parametrize("name", ["data", "module", "plain tensor", "deleted first", "set_"])
def test_a_replaced_weight_is_refused(name):
    with torch.device("cuda"):
        head = test_replaced.Head()
    runner = on_gpu([FULL], wrap=lambda toy: lambda **inputs: head(toy(**inputs))).runner
    step = functools.partial(runner.run, Batch([3], [0], [[0]]), x=test_replaced.X.cuda())
    step()
    with torch.device("cuda"):
        (test_replaced.SEEN_BY_A_STEP | test_replaced.SEEN_BY_VERIFY)[name](head)
    with pytest.raises(StepError, match="recapture"):
        step()
    runner.recapture()
    runner.verify()


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL"])
def test_threads_take_turns(mode):
    test_threads.check_threads_take_turns(on_gpu([FULL], mode=mode), steps=100)


def test_steps_keep_the_autocast_of_the_start():
    test_autocast.check_a_late_autocast(on_gpu([FULL], **test_autocast.SIZES))
    test_autocast.check_an_autocast_at_the_start(on_gpu, "cuda")


@pytest.mark.parametrize("second", [SLIDING, STATE], ids=["window", "state"])
def test_groups_that_share_a_pool(second):
    for form in (list, functools.partial(torch.tensor, device="cuda")):
        test_shared_memory.check_a_pool(test_shared_memory.pooled(second, on_gpu, "cuda"), form)


def test_verify_passes_a_model_that_draws_random_numbers():
    def wrap(model):
        return lambda positions, x: model(positions, x) + torch.randn_like(x)

    on_gpu([FULL], wrap=wrap).runner.verify()
