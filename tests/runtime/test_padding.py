"""Padding never writes to a real slot and never yields NaN."""

import pytest
import torch

import attnreg
from attnreg import Batch, GraphMode, GraphSupport, Padding, Support, TokenInput
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import CPU_BACKENDS, make_plugin, registry_of
from tests.support.spy import spy_plugin
from tests.support.toy import FULL, SLIDING, STATE, Engine, dense_attention, plan_for


class Careless(ReferenceBackend):
    """Leaves NaN in the padding rows, as vendors' kernels may."""

    clears_padding = False

    def attend(self, metadata, step, call):
        super().attend(metadata, step, call)
        is_padding = torch.arange(len(call.out)) >= step.device.counts[1:]
        call.out.masked_fill_(is_padding[:, None, None], torch.nan)


def bare_runner(forward=None, registry=None, **options):
    """One attention layer on a random cache of 8 pages, with NaN in its padding inputs."""
    plan = plan_for([FULL], registry, **options)
    cache = attnreg.Cache.allocate(plan, 8)
    before = [tensor.normal_().clone() for tensor in (cache.kv[0].keys, cache.kv[0].values)]

    def attend(positions, qkv):
        out = attnreg.attention(*qkv.split([4, 2, 2], 1), layer=0)
        return forward(out) if forward else out

    inputs = {"qkv": TokenInput(torch.float32, (8, 16), padding=torch.nan)}
    return attnreg.Runner(plan, attend, cache, inputs=inputs, registry=registry), before


def changed_slots(runner, before):
    kv = runner.cache.kv[0]
    changed = (kv.keys != before[0]) | (kv.values != before[1])
    return changed.flatten(2).any(2).flatten().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_capture_with_nan_changes_no_page_and_a_decode_is_right(backend):
    runner, before = bare_runner(decode_sizes=[4], mixed_sizes=[4], backend=backend)
    assert set(changed_slots(runner, before)) <= {8 * 4}  # the scratch page's first slot
    qkv = torch.randn(1, 8, 16)
    out = runner.run(Batch([1], [2], [[5]]), qkv=qkv)
    query, *new = qkv.split([4, 2, 2], 1)
    key, value = (torch.cat([old[5, :2], row]) for old, row in zip(before, new, strict=True))
    torch.testing.assert_close(out, dense_attention(FULL, query, key, value))


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_three_slots_padded_to_four_leave_the_last_slot_alone(mode):
    runner, before = bare_runner(mode=mode, mixed_sizes=[4])
    runner.run(Batch([3], [5], [[0, 1]]), qkv=torch.randn(3, 8, 16))
    assert changed_slots(runner, before) == [5, 6, 7, 8 * 4]


@pytest.fixture
def nan_in_new_memory():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("nan_in_new_memory")
def test_padding_rows_are_finite_in_a_padded_eager_step():
    runner, _ = bare_runner()
    runtime = attnreg.Runtime(runner.plan, runner.cache)
    key = attnreg.GraphKey(GraphMode.NONE, 8, False, None)
    runtime.load(step := runtime.prepare_capture(key, Batch([3], [0], [[0]]), eager=True))
    with runtime.forward(step):
        out = attnreg.attention(*torch.ones(8, 8, 16).split([4, 2, 2], 1), layer=0)
    assert out.isfinite().all()


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_padding_rows_are_finite_whatever_the_backend_leaves(mode):
    support = Support(GraphSupport.ALWAYS, padding=Padding.QUERY)
    registry = registry_of(make_plugin("careless", support, build=Careless))
    runner, _ = bare_runner(lambda out: out / out.abs().max(), registry, mode=mode, max_seqs=8)
    batch = Batch([1] * 5, [1] * 5, [[page] for page in range(5)])
    assert runner.prepare(batch).padded_tokens == 8
    assert runner.run(batch, qkv=torch.randn(5, 8, 16)).abs().max() == 1


@pytest.mark.parametrize("mode", GraphMode)
def test_absent_requests_keep_their_cache_and_state_in_every_group(mode):
    engine = Engine([FULL, SLIDING, STATE], mode=mode, decode_sizes=[4], mixed_sizes=[8])
    engine.step(dict.fromkeys("abcd", 2))
    engine.step(dict.fromkeys("abcd", 1))
    before = engine.holdings("d")
    engine.step(dict.fromkeys("abc", 1))
    torch.testing.assert_close(engine.holdings("d"), before, rtol=0, atol=0)
    before = engine.snapshot()
    engine.step({})
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mode", "work", "offsets"),
    [
        ("FULL", {"a": 7}, [0, 7, 8, 8]),
        ("FULL", {"a": 6, "b": 1}, [0, 6, 7, 8]),
        ("PIECEWISE", {"a": 7}, [0, 7]),
    ],
)
def test_seven_tokens_padded_to_eight_stay_seven(mode, work, offsets):
    log = []
    engine = Engine([FULL], registry=registry_of(spy_plugin(log)), mode=mode, max_seqs=2)
    assert engine.step(work).padded_tokens == 8
    assert log[-1][2].host.query_starts.tolist() == offsets


@pytest.mark.parametrize(
    ("padding", "seq_lens", "pages"), [("EMPTY", [6, 0], []), ("QUERY", [6, 3], [32])]
)
def test_padding_requests_have_the_length_that_the_backend_needs(padding, seq_lens, pages):
    log = []
    registry = registry_of(spy_plugin(log, padding=padding))
    engine = Engine([FULL], registry=registry, speculative_tokens=2, max_seqs=2, decode_sizes=[6])
    engine.step({"a": 3})
    engine.step({"a": 3})
    device = log[-1][2].device
    assert device.seq_lens.tolist() == seq_lens
    assert device.pages[device.page_starts[1] : device.page_starts[2]].tolist() == pages
    assert device.page_table(3)[0].tolist() == [*engine.pages["a"], engine.pages["a"][-1]]
