"""What is replaced after capture is refused, and `recapture` takes it up."""

import copy
import dataclasses
import sys

import pytest
import torch
from torch import nn

import attnreg
from attnreg import Batch, Cache, StepError, VerificationError
from tests.support.toy import FULL, STATE, WIDTH, Engine, plan_for

X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))


class Head(nn.Module):
    """Has so many tensors that a step's look at one of them cannot be what finds a change."""

    def __init__(self, depth=12):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        self.uncalled = nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.plain, self.gain, self.unused = torch.randn(WIDTH), 1.0, nn.Linear(2, 2)

    def forward(self, x):
        x = x + self.layers(x) + x @ self.uncalled.weight
        return (x + self.shift + self.plain) * self.gain


def start(head, **options):
    options = {"decode_sizes": [1], "mixed_sizes": [4], **options}
    return Engine([FULL], wrap=lambda toy: lambda **inputs: head(toy(**inputs)), **options)


def run(engine):
    return engine.runner.run(Batch([3], [0], [[0]]), x=X)


def expect(engine, head):
    expected = head(engine.model.oracle(X).float())
    torch.testing.assert_close(run(engine), expected, atol=1e-4, rtol=1e-4)


def noise(tensor):
    return torch.randn_like(tensor)


def swap(head):
    torch.utils.swap_tensors(head.uncalled.weight, nn.Parameter(noise(head.uncalled.weight)))


def transpose(head):
    head.uncalled.weight.data = head.uncalled.weight.data.T


def new_parameter(head):
    head.uncalled.weight = nn.Parameter(noise(head.uncalled.weight))


def parametrize(head):
    nn.utils.parametrize.register_parametrization(head.layers[-1], "bias", nn.Softplus())


SEEN_BY_A_STEP = {
    "data": lambda head: setattr(head.layers[-1].bias, "data", noise(head.shift)),
    "a buffer's data": lambda head: setattr(head.shift, "data", noise(head.shift)),
    "strides": transpose,
    "parameter": new_parameter,
    "buffer": lambda head: setattr(head, "shift", noise(head.shift)),
    "plain tensor": lambda head: setattr(head, "plain", noise(head.plain)),
    "module": lambda head: head.layers.__setitem__(-1, nn.Linear(WIDTH, WIDTH)),
    "state dict": lambda head: head.load_state_dict(Head().state_dict(), assign=True),
    "there and back": lambda head: head.half().float(),
    "swap": swap,
}
SEEN_BY_VERIFY = {
    "parametrization": parametrize,
    "set_": lambda head: head.uncalled.weight.requires_grad_(False).set_(torch.eye(WIDTH)),
    "number": lambda head: setattr(head, "gain", 2.0),
    "hook": lambda head: head.layers.register_forward_hook(lambda *call: call[2] + 1),
    "no bias": lambda head: setattr(head.layers[-1], "bias", None),
}


@pytest.mark.parametrize("name", SEEN_BY_A_STEP)
def test_a_step_refuses_a_replaced_weight(name):
    head = Head()
    engine, kept = start(head), (head.state_dict(), list(head.modules()))
    SEEN_BY_A_STEP[name](head)
    for _ in range(2):
        with pytest.raises(StepError, match=r"replaced.*recapture\(\)"):
            run(engine)
    assert kept
    assert not engine.cache.kv[0].keys[0].any()
    engine.runner.recapture()
    expect(engine, head)


@pytest.mark.parametrize("name", SEEN_BY_VERIFY)
def test_verify_finds_what_a_step_cannot(name):
    engine = start(head := Head())
    SEEN_BY_VERIFY[name](head)
    with pytest.raises(VerificationError):
        engine.runner.verify()
    engine.runner.recapture()
    engine.runner.verify()


def test_steps_come_upon_new_memory_that_nothing_announced():
    engine = start(head := Head())
    SEEN_BY_VERIFY["set_"](head)
    with pytest.raises(StepError, match="other memory"):
        [run(engine) for _ in range(400)]


def test_harmless_changes_pass():
    engine = start(head := Head())
    head.load_state_dict(Head().state_dict())
    head.to("cpu").requires_grad_(False)
    head.unused = nn.Linear(3, 3)
    copy.deepcopy(head).double().shift = None
    weight = head.uncalled.weight
    new_parameter(head)
    head.uncalled.weight = weight
    expect(engine, head)


def test_without_graphs_a_replaced_weight_is_used():
    engine = start(head := Head(), mode="NONE", decode_sizes=None, mixed_sizes=None)
    new_parameter(head)
    expect(engine, head)


def test_code_between_graphs_may_replace_its_own_tensors():
    held = {"shift": torch.zeros(WIDTH)}

    def head(x):
        return attnreg.eagerly(lambda rows: rows + held["shift"], x)

    engine = start(head, uncapturable=["shift"], mode="PIECEWISE", decode_sizes=None)
    held["shift"] = torch.ones(WIDTH)
    expect(engine, head)


def test_the_weights_of_a_mixer_in_a_full_graph_are_watched():
    linear, plan = nn.Linear(WIDTH, WIDTH), plan_for([STATE])
    runner = attnreg.Runner(
        plan,
        lambda positions, x: attnreg.recurrent(x, layer=0),
        Cache.allocate(plan, 1),
        inputs={"x": attnreg.TokenInput(torch.float32, (WIDTH,))},
        mixers={0: lambda rows, state: linear(rows)},
    )
    linear.bias.data = noise(linear.bias)
    with pytest.raises(StepError, match="other memory"):
        runner.run(Batch([1], [1], state_slots=[0]), x=X[:1])


def test_a_compiled_runner_watches_its_weights():
    engine = start(head := Head(2), compile=True, runner={"compiler": lambda graph, _: graph})
    expect(engine, head)
    new_parameter(head)
    with pytest.raises(StepError, match=r"Linear\.weight has been replaced"):
        run(engine)


def test_the_check_makes_as_many_calls_for_a_large_model_as_for_a_small_one():
    def calls(depth):
        engine, events = start(Head(depth)), []
        step = engine.runner.prepare(Batch([1], [1], [[0]]))
        guards = engine.runner._model.runtime._guards
        sys.setprofile(lambda *event: events.append(event[1]))
        for guard in guards * 8:
            guard(step._batch)
        sys.setprofile(None)
        return len(events)

    assert calls(1) == calls(100)


@pytest.mark.parametrize("mode", ["NONE", "FULL_AND_PIECEWISE"])
@pytest.mark.parametrize("what", ["pages", "scale", "state", "no entry", "cache"])
def test_a_replaced_part_of_the_cache_is_refused(mode, what):
    engine = Engine([FULL, STATE], mode=mode, kv_dtype="float8_e4m3fn")
    runner, cache, old = engine.runner, engine.cache, engine.cache.kv[0]
    cache.kv[0], cache.state[1] = dataclasses.replace(old), list(cache.state[1])
    batch = Batch([3], [0], [[0]], [0])
    runner.run(batch, x=X)
    if what == "pages":
        cache.kv[0] = dataclasses.replace(old, values=old.values.clone())
    elif what == "scale":
        cache.kv[0] = dataclasses.replace(old, key_scale=0.5)
    elif what == "state":
        cache.state[1][0] = cache.state[1][0].clone()
    elif what == "no entry":
        del cache.kv[0]
    else:
        runner.cache = Cache.allocate(engine.plan, 4)
    with pytest.raises(StepError, match=r"cache.*recapture\(\)"):
        runner.run(batch, x=X)
    cache.kv.setdefault(0, old)
    runner.recapture()
    runner.run(batch, x=X)


def test_a_runtime_refuses_a_replaced_entry_too():
    plan = plan_for([FULL])
    runtime = attnreg.Runtime(plan, cache := Cache.allocate(plan, 4))
    cache.kv[0] = Cache.allocate(plan, 4).kv[0]
    with pytest.raises(StepError, match=r"cache\.kv\[0\]"):
        runtime.load(runtime.prepare(Batch([1], [0], [[0]])))


def test_a_scale_tensor_with_new_memory_is_refused():
    plan, scale = plan_for([FULL], kv_dtype="float8_e4m3fn"), torch.ones(())
    cache = Cache.allocate(plan, 4)
    cache.kv[0] = dataclasses.replace(cache.kv[0], key_scale=scale)
    engine = Engine([FULL], kv_dtype="float8_e4m3fn", runner={"cache": cache})
    scale.data = torch.full((), 2.0)
    with pytest.raises(StepError, match=r"cache\.kv\[0\]"):
        run(engine)
