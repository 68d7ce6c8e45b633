"""What is replaced after capture is refused, and `recapture` takes it up."""

import copy
import dataclasses
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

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
        self.adapter = nn.Identity()

    def forward(self, x):
        x = self.adapter(x + self.layers(x) + linear(x, self.uncalled.weight, self.uncalled.bias))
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


def delete_and_assign(head):
    del head.uncalled.weight
    head.uncalled.weight = nn.Parameter(torch.eye(WIDTH))


def clear_and_assign(head):
    head.layers[-1].bias = None
    head.layers[-1].bias = nn.Parameter(noise(head.shift))


def pop_and_append(head):
    head.layers.pop(-1)
    head.layers.append(nn.Linear(WIDTH, WIDTH))


def through_meta(head):
    values = head.state_dict()
    head.to("meta").to_empty(device="cpu")
    head.load_state_dict({name: -value for name, value in values.items()})


SEEN_BY_A_STEP = {
    "data": lambda head: setattr(head.layers[-1].bias, "data", noise(head.shift)),
    "a buffer's data": lambda head: setattr(head.shift, "data", noise(head.shift)),
    "strides": transpose,
    "parameter": new_parameter,
    "buffer": lambda head: setattr(head, "shift", noise(head.shift)),
    "plain tensor": lambda head: setattr(head, "plain", noise(head.plain)),
    "module": lambda head: head.layers.__setitem__(-1, nn.Linear(WIDTH, WIDTH)),
    "a first bias": lambda head: setattr(head.uncalled, "bias", nn.Parameter(noise(head.shift))),
    "an adapter": lambda head: setattr(head, "adapter", nn.Linear(WIDTH, WIDTH)),
    "state dict": lambda head: head.load_state_dict(Head().state_dict(), assign=True),
    "there and back": lambda head: head.half().float(),
    "swap": swap,
    "deleted first": delete_and_assign,
    "cleared first": clear_and_assign,
    "popped first": pop_and_append,
    "parametrization": parametrize,
    "pruning": lambda head: prune.l1_unstructured(head.layers[-1], "bias", 0.5),
    "through meta": through_meta,
}
SEEN_BY_VERIFY = {
    "_parameters": lambda head: head.uncalled._parameters.update(weight=torch.eye(WIDTH)),
    "set_": lambda head: head.uncalled.weight.requires_grad_(False).set_(torch.eye(WIDTH)),
    "number": lambda head: setattr(head, "gain", 2.0),
    "hook": lambda head: head.layers.register_forward_hook(lambda *call: call[2] + 1),
    "a layer less": lambda head: head.layers.pop(3),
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


@pytest.mark.parametrize("name", ["set_", "_parameters", "no bias"])
def test_steps_come_upon_what_nothing_announced(name):
    engine = start(head := Head())
    SEEN_BY_VERIFY[name](head)
    with pytest.raises(StepError, match="has been replaced"):
        [run(engine) for _ in range(400)]


def test_a_module_is_watched_though_only_its_method_is_called():
    head = Head()
    engine, kept = start(head.forward), head.shift
    del head.shift
    head.register_buffer("shift", -kept)
    with pytest.raises(StepError, match=r"Head\.shift has been replaced"):
        run(engine)


def test_a_part_that_no_graph_reads_can_be_freed():
    engine = start(head := Head())
    unused = weakref.ref(head.unused.weight)
    del head.unused
    assert unused() is None
    expect(engine, head)


def test_a_tensor_that_gives_only_its_dtype_is_no_weight():
    held = {"like": nn.UninitializedParameter()}

    def head(x):
        return x.to(held["like"].device, held["like"].dtype)

    engine = start(head)
    held["like"].materialize(3)
    expect(engine, head)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_weight_may_be_a_nested_tensor():
    nested = torch.nested.nested_tensor([torch.ones(WIDTH), torch.ones(3)])

    def head(x):
        return x + nested.unbind()[0]

    expect(start(head), head)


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


@pytest.mark.parametrize("old", [1.0, torch.ones(())], ids=["number", "tensor"])
def test_another_scale_tensor_is_refused_even_while_its_value_is_the_same(old):
    options = {"kv_dtype": "float8_e4m3fn", "mode": "NONE"}
    cache = Cache.allocate(plan_for([FULL], **options), 4)
    cache.kv[0] = dataclasses.replace(cache.kv[0], key_scale=old)
    engine = Engine([FULL], runner={"cache": cache}, **options)
    cache.kv[0] = dataclasses.replace(cache.kv[0], key_scale=torch.ones(()))
    with pytest.raises(StepError, match=r"cache\.kv\[0\]"):
        run(engine)


def test_a_layers_state_may_be_one_stacked_tensor():
    stacked = torch.stack(Cache.allocate(plan_for([STATE]), 1).state[0])
    engine = Engine([STATE], mode="NONE", runner={"cache": Cache(state={0: stacked})})
    engine.step({"a": 2})
    engine.cache.state[0] = stacked.clone()
    with pytest.raises(StepError, match=r"cache\.state\[0\]"):
        engine.step({"a": 1})
