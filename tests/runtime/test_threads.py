"""Several threads in one runner."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import attnreg
from attnreg import Batch, StepError
from tests.support.toy import FULL, WIDTH, Engine, plan_for


def check_threads_take_turns(engine, steps=20):
    xs = torch.randn(3, 3, WIDTH).to(engine.device)

    def serve(page):
        batch = Batch([3], [0], [[page]])
        return [engine.runner.run(batch, x=xs[page])[1:].clone() for _ in range(steps)]

    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(xs, pool.map(serve, range(3)), strict=True):
            for out in results:
                engine.expect(out, [(x, 2)])


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL"])
def test_each_thread_gets_its_own_result(mode):
    check_threads_take_turns(Engine([FULL], mode=mode, backend="reference"))


def test_a_result_outlasts_another_threads_step():
    engine = Engine([FULL])
    batch, x, histories = engine.schedule({"a": 3})
    out = engine.runner.run(batch, x=x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.step, {"b": 4}).result()
    engine.expect(out, histories)


def test_so_does_a_workers_view_of_its_first_result():
    engine = Engine([FULL], decode_sizes=[4], mixed_sizes=[4])
    batch, x, histories = engine.schedule({"a": 3})
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(engine.runner.run, batch, x=x).result()[:]
    engine.runner.run(batch, x=-x)
    engine.expect(out, histories)


def test_so_does_one_that_was_taken_out_of_its_dict():
    def wrap(model):
        return lambda **inputs: {"out": model(**inputs)}

    engine = Engine([FULL], wrap=wrap, decode_sizes=[4], mixed_sizes=[4])
    batch, x, histories = engine.schedule({"a": 3})
    out = engine.runner.run(batch, x=x).pop("out")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.runner.run, batch, x=-x).result()
    engine.expect(out, histories)


def test_prepare_waits_for_another_threads_recapture():
    runners, prepared = [], []

    def wrap(model):
        def forward(**inputs):
            if runners:
                prepared.append(pool.submit(runners.pop().prepare, Batch([3], [0], [[0]])))
                wait(prepared, timeout=0.05)
            return model(**inputs)

        return forward

    runner = Engine([FULL], wrap=wrap, mode="NONE").runner
    runners.append(runner)
    with ThreadPoolExecutor(1) as pool:
        runner.recapture()
    assert len(runner.run(prepared[0].result(), x=torch.ones(3, WIDTH))) == 3


def test_a_runner_that_was_verified_on_another_thread_makes_no_copies():
    engine = Engine([FULL], decode_sizes=[1], mixed_sizes=[4])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.runner.verify).result()
    first, second = (
        engine.runner.run(Batch([3], [0], [[0]]), x=torch.ones(3, WIDTH)) for _ in range(2)
    )
    assert first.data_ptr() == second.data_ptr()


def test_a_step_waits_for_the_one_in_progress():
    others = []

    def wrap(model):
        def forward(**inputs):
            if others and others[0].ident is None:
                others[0].start()
                others[0].join(0.3)
                assert others[0].is_alive()
            return model(**inputs)

        return forward

    engine = Engine([FULL], wrap=wrap, mode="NONE")
    others.append(threading.Thread(target=engine.step, args=({"b": 3},)))
    engine.step({"a": 3})
    others[0].join()
    assert engine.runner.stats.steps["NONE"] == 2


def test_a_runtime_refuses_a_load_during_a_forward_pass():
    plan = plan_for([FULL])
    runtime = attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 4))
    first, second = (runtime.prepare(Batch([1], [0], [[page]])) for page in range(2))
    runtime.load(first)
    with pytest.raises(StepError, match="another step is in progress"), runtime.forward(first):
        runtime.load(second)
    runtime.load(second)
