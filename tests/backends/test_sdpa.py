"""The `sdpa` backend on the double of torch's operators, with its sizes scaled down."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import attnreg
from attnreg import Config, RecordedDriver
from attnreg_backends.sdpa import sizes
from attnreg_backends.sdpa.schedule import schedule
from tests.backends.triton_cases import heads
from tests.doubles import sdpa
from tests.support import features
from tests.support.toy import Engine, plan_for

SPECS = {
    "gqa": heads(4, 2, 16),
    "one-head": heads(1, 1, 8),
    "sinks": heads(6, 2, 24, sinks=True),
    "window": heads(4, 2, 16, window=21, sinks=True),
    "chunked": heads(4, 1, 16, window=40, chunked=True),
}


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sizes, "GATHER_BYTES", 1)
    monkeypatch.setattr(sizes, "MOST_QUERIES", 24)
    monkeypatch.setattr(sizes, "LEAST_CUDNN_QUERIES", 8)
    monkeypatch.setattr(sizes, "CUDNN_KEY_BLOCKS", (32, 16))


@pytest.fixture
def operators(small):
    with sdpa.installed() as operators:
        yield operators


def engine_for(spec=SPECS["gqa"], **options):
    limits = {"max_seqs": 6, "max_tokens": 64, "max_seq_len": 256, "mixed_sizes": [16]}
    options = {"device": "h100", "dtype": "float16", "backend": "sdpa", **limits, **options}
    return Engine([spec, spec], runner={"driver": RecordedDriver()}, **options)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_random_steps_are_right_and_plan_nothing(operators, spec, page_size):
    engine, chance = engine_for(spec, page_size=page_size), random.Random(page_size)
    planned = set(operators.plans)
    for _ in range(7):
        names = chance.sample("abcdef", chance.randint(1, 4))
        counts = [chance.choice([1, 1, 2, 7, 8, 11]) for _ in names[1:]]
        counts.insert(chance.randrange(len(names)), chance.choice([1, 16, 19, 30]))
        engine.step(dict(zip(names, counts, strict=True)), table=chance.choice(["lists", "rows"]))
    assert operators.plans == planned


def test_shared_caches_and_the_log_sum_exp(operators):
    layers = [SPECS["sinks"], replace(SPECS["sinks"], kv_source=0), SPECS["gqa"]]
    options = {"device": "h100", "dtype": "float16", "backend": "sdpa", "max_tokens": 32}
    engine = features.Engine(layers, runner={"driver": RecordedDriver()}, lse=True, **options)
    engine.serve({"a": 3, "b": 1, "c": 2, "d": 16}, {"a": 1, "d": 19, "b": 1}, {"d": 24})


def test_each_kind_of_request_goes_to_its_kernel(operators):
    engine = engine_for()

    def launches(**work):
        operators.launches.clear()
        engine.step(work)
        return operators.launches[: len(operators.launches) // 2]

    assert launches(long=16) == ["causal cuDNN"]
    assert launches(long=17) == ["cuDNN", "causal cuDNN"]
    assert launches(long=24) == ["cuDNN", "flash"]  # one earlier key is left over
    assert launches(a=3, b=1, c=5, d=1) == ["packed flash"] * 2
    assert launches(long=1) == ["flash"] * 2  # 58 keys, with room for 48


@pytest.mark.parametrize(("device", "has_cudnn"), [("a100", True), ("h100", False)])
def test_flash_attention_serves_alone_where_cudnn_does_not(small, device, has_cudnn):
    with sdpa.installed(has_cudnn) as operators:
        engine = engine_for(device=device)
        engine.step({"a": 50, "b": 9})
        engine.step({"b": 1, "a": 40})
    assert not operators.plans


def test_another_thread_plans_everything_at_its_first_step(operators):
    engine = engine_for()
    count = len(operators.plans)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(engine.step, {"a": 2}).result()
    assert len(operators.plans) == 2 * count > 0


def test_padded_keys_hold_nothing_from_an_earlier_call(operators):
    engine = engine_for()
    batch, x, _ = engine.schedule({"spoilt": 24})
    assert engine.runner.run(batch, x=x * float("nan")).isnan().all()
    engine.step({"sound": 9})


def test_it_takes_the_prefills_of_another_backend(operators):
    pytest.importorskip("triton", minversion="3.7")
    device = replace(attnreg.Device.named("h100"), sm_count=4)  # each program is interpreted
    backends = {"backend": "triton", "prefill_backend": "sdpa"}
    engine = engine_for(device=device, decode_sizes=[2], max_seqs=2, **backends)
    assert engine.plan.mode == "FULL_AND_PIECEWISE"
    engine.step({"a": 20, "b": 3})
    operators.launches.clear()
    assert engine.step({"a": 1, "b": 1}).key.decode
    assert not operators.launches


@pytest.mark.parametrize("case", ["report", "decode", "sinks", "tensor_scales", "groups"])
def test_it_passes_the_kit(small, case):
    report = sdpa.check("h100", only=[case])
    assert report.passed, report


@pytest.mark.parametrize("seed", range(20))
def test_calls_fit_the_workspace_and_have_planned_shapes_at_real_sizes(seed):
    chance = random.Random(seed)
    window, page_size = chance.choice([None, None, 900, 5000, 200_000]), chance.choice([1, 16, 48])
    spec = heads(64, 64, 128, window=window, chunked=bool(window) and seed % 2 == 0)
    config = Config(device="h100", max_tokens=2**15, max_seq_len=2**18, page_size=page_size)
    limits = sizes.sizes(config, spec)
    counts = [chance.choice([1, 700, 1024, 3000, 9000]) for _ in range(3)]
    lengths = [count + chance.choice([0, 2048, chance.randrange(250_000)]) for count in counts]
    starts = [sum(counts[:index]) for index in range(4)]
    tasks = schedule(starts, lengths, spec, limits, page_size)
    rows = [row for task in tasks for part in task.parts for row in part.rows]
    assert sorted(rows) == [*range(starts[-1])]
    for task in tasks:
        seen = sum(keys.length for call in task.calls for keys in call.keys)
        assert seen == sum(part.keys.length for part in task.parts)
        for call in task.calls:
            assert sum(keys.pages(page_size) for keys in call.keys) * page_size <= limits.rows
            if call.cudnn:
                assert task.padded in limits.queries
                assert call.causal or call.keys[0].length in limits.key_blocks


def test_the_default_limits_need_few_plans():
    limits = sizes.sizes(Config(device="h100"), heads(32, 8, 128))
    assert (limits.queries, limits.key_blocks) == ((1024, 1280, 1536, 1792, 2048), (4096, 2048))


@pytest.mark.parametrize("device", ["a100", "rtx4090", "h100", "b200"])
@pytest.mark.parametrize("mode", ["NONE", "FULL_AND_PIECEWISE"])
def test_it_is_not_the_default(device, mode):
    plan = plan_for([heads(8, 2, 96)], device=device, dtype="bfloat16", mode=mode, page_size=None)
    assert "sdpa" not in plan.workspaces


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        (heads(2, 2, 20), {}, "head size 20"),
        (heads(2, 2, 64), {"dtype": "float32"}, "not float32"),
        (heads(2, 2, 64), {"device": "sm75"}, "needs SM80"),
        (heads(2, 2, 64, soft_cap=30.0), {}, "soft_cap"),
    ],
)
def test_what_its_kernels_lack_is_refused(spec, options, reason):
    with pytest.raises(attnreg.PlanError, match=reason):
        plan_for([spec], **{"device": "h100", "dtype": "float16", "backend": "sdpa", **options})
