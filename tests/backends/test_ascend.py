"""`ascend_fia` and the NPU driver, on the double. None of this has run on an NPU."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Batch, Config, Device, Latent, Registry
from attnreg_plugins import ascend_fia
from tests.doubles import torch_npu
from tests.support.plugins import make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine, plan_for

NPU = {"device": "ascend-910b", "dtype": "float16", "page_size": 128, "max_seq_len": 384}
LLAMA = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)


@pytest.fixture(autouse=True)
def device():
    with torch_npu.installed():
        yield torch_npu.npu.state


@pytest.fixture
def fia(device):
    from attnreg_backends.ascend import fia

    return fia


def engine_on_npu(layers=(FULL, SLIDING, FULL), **options):
    options = {**NPU, "max_tokens": 128, "mixed_sizes": [8, 128], **options}
    return Engine(layers, runner={"driver": ascend_fia.attnreg_driver()}, **options)


def report(spec, **options):
    return Registry([ascend_fia])["ascend_fia"].report(Config(**{**NPU, **options}), spec)


@pytest.mark.parametrize(
    ("mode", "prefill", "decode"),
    [
        ("NONE", "NONE", "NONE"),
        ("PIECEWISE", "PIECEWISE", "PIECEWISE"),
        ("FULL_DECODE_ONLY", "NONE", "FULL"),
        ("FULL_AND_PIECEWISE", "PIECEWISE", "FULL"),
        ("FULL", "PIECEWISE", "FULL"),
    ],
)
def test_every_mode_is_right_across_a_page_edge(mode, prefill, decode):
    engine = engine_on_npu((FULL, STATE, SLIDING, FULL), mode=mode)
    assert engine.plan.workspaces.keys() == {"ascend_fia", "state"}
    assert engine.step({"a": 126, "b": 1}).mode == prefill
    assert engine.step({"a": 1, "c": 6}).mode == prefill
    for names in ("abc", "abc", "ca", "a", "abc", "abc", "abc", "abc"):
        assert engine.step(dict.fromkeys(names, 1)).mode == decode
    engine.runner.verify()
    engine.runner.close()


def test_speculative_decodes_replay_full_graphs():
    engine = engine_on_npu(speculative_tokens=3)
    engine.step({"a": 122, "b": 3, "c": 1})
    assert [engine.step(dict.fromkeys("abc", 4)).mode for _ in range(4)] == ["FULL"] * 4


def test_switching_the_update_off_gives_wrong_output(fia, monkeypatch):
    def only_release(self, tasks, lengths):
        for task in tasks:
            task.updated.record()

    engine = engine_on_npu()
    engine.step({"a": 127})
    engine.step({"a": 1})
    monkeypatch.setattr(fia.Updater, "update", only_release)
    batch, x, histories = engine.schedule({"a": 1})
    stale = engine.runner.run(batch, x=x).clone()
    assert stale.isfinite().all()
    with pytest.raises(AssertionError, match="not close"):
        engine.expect(stale, histories)
    monkeypatch.undo()
    engine.expect(engine.runner.run(batch, x=x), histories)


def test_a_step_updates_each_task_of_its_own_graph_once_and_reads_nothing_back(device):
    from attnreg._graphs.drivers.reads import forbid_host_reads

    engine = engine_on_npu(variants=["other"])
    engine.step({"a": 5, "b": 9})
    assert device.counts["updates"] == 0
    for steps, (names, variant) in enumerate([("ab", None), ("a", None), ("a", "other")], 1):
        batch, x, histories = engine.schedule(dict.fromkeys(names, 1), variant=variant)
        with forbid_host_reads(torch.device("cpu")):
            out = engine.runner.run(batch, x=x)
        engine.expect(out, histories)
        assert device.counts["updates"] == 3 * steps


def test_graphs_are_captured_with_a_valid_length_for_each_request(fia, monkeypatch):
    seen, capture = [], fia.Task.capture
    monkeypatch.setattr(fia.Task, "capture", lambda *args: seen.append(args[1]) or capture(*args))
    engine_on_npu([FULL], decode_sizes=[4])
    assert seen == [{"actual_seq_lengths": [1, 2, 3, 4], "actual_seq_lengths_kv": [1, 1, 1, 1]}]


def test_padding_writes_nothing():
    engine = engine_on_npu(decode_sizes=[4])
    engine.step({"a": 3})
    engine.step({"a": 1})
    assert [int(kv.keys.any(-1).any(-1).sum()) for kv in engine.cache.kv.values()] == [4, 4, 4]


def test_other_backends_pay_for_no_update(device):
    registry = registry_of(make_plugin("other"))
    engine = engine_on_npu(registry=registry)
    engine.step({"a": 3})
    assert engine.step({"a": 1}).mode == "FULL"
    assert device.counts["updates"] == 0
    assert not any(graph.waits for graph in device.graphs)


@pytest.mark.parametrize(
    "lengths",
    [
        np.ones(4, np.int64),
        np.ones((4, 1), np.int32),
        np.ones(3, np.int32),
        torch.ones(4, dtype=torch.int32),
        [1, 1, 1, 1],
    ],
)
def test_other_lengths_are_refused_before_any_update(fia, device, monkeypatch, lengths):
    replay = fia.FiaBackend.replay

    def with_lengths(self, metadata, step):
        replay(self, metadata, replace(step, host=step.host._replace(seq_lens=lengths)))

    engine = engine_on_npu(decode_sizes=[4])
    engine.step({"a": 3})
    batch, x, histories = engine.schedule({"a": 1})
    monkeypatch.setattr(fia.FiaBackend, "replay", with_lengths)
    with pytest.raises(attnreg.StepError, match="one-dimensional int32 array of 4 entries"):
        engine.runner.run(batch, x=x)
    assert device.counts["updates"] == 0
    monkeypatch.undo()
    engine.expect(engine.runner.run(batch, x=x), histories)


def test_an_engine_may_capture_its_own_graphs_but_not_an_eager_step():
    engine, driver = engine_on_npu(mode="FULL_DECODE_ONLY"), ascend_fia.attnreg_driver()
    runtime = attnreg.Runtime(engine.plan, engine.cache, driver=driver)
    key, x = runtime.keys[-1], torch.zeros(1, WIDTH, dtype=torch.float16)

    def capture(step):
        runtime.load(step)
        with driver.capturing():
            driver.begin()
            try:
                with runtime.forward(step):
                    out = engine.model(runtime.positions(step), x)
            finally:
                graph = driver.end()
        return graph, out

    with pytest.raises(attnreg.CaptureError, match="freeze the lengths"):
        capture(runtime.prepare(Batch([1], [0], [[0]])))
    capture(runtime.prepare_capture(key))
    graph, out = capture(runtime.prepare_capture(key))  # replaces the first
    engine.step({"a": 9})
    batch, row, histories = engine.schedule({"a": 1})
    runtime.load(runtime.prepare(batch))
    x.copy_(row)
    graph.replay()
    engine.expect(out, histories)


def test_a_thinned_plan_fits_the_budget_and_overspending_is_explained(device):
    device.max_graphs = 12
    small = replace(Device.named("ascend-910b"), max_graphs=12)
    engine = engine_on_npu(device=small, mixed_sizes=None)
    assert engine.runner.stats.graphs <= 12
    assert engine.step({"a": 128}).mode == "PIECEWISE"
    with pytest.raises(attnreg.CaptureError, match=r"no streams left.*max_graphs"):
        engine_on_npu(mixed_sizes=None)


@pytest.mark.parametrize(
    ("name", "value"), [("ASCEND_LAUNCH_BLOCKING", "1"), ("TASK_QUEUE_ENABLE", "2")]
)
def test_settings_that_bar_capture_are_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(attnreg.CaptureError, match=f"{name}={value}"):
        engine_on_npu()
    assert engine_on_npu(mode="NONE").step({"a": 2}).mode == "NONE"


def test_an_undocumented_head_size_is_tried_on_this_cann(device):
    narrow, documented = (replace(FULL, head_dim=size) for size in (64, 128))
    assert "head size 64 is undocumented" in report(narrow).reason
    assert "undocumented" not in report(documented).reason
    engine_on_npu([narrow]).step({"a": 3})
    device.head_sizes = (128, 192)
    engine_on_npu([documented]).step({"a": 3})
    with pytest.raises(attnreg.PluginError, match=r"CANN 9\.1\.0 refuses heads of size 64"):
        engine_on_npu([narrow])


def engine_with_few_pages(layers, pages, **options):
    plan = plan_for(layers, **{**NPU, "max_tokens": 128, **options})
    cache = attnreg.Cache.allocate(plan, pages, device="cpu")
    runner = {"driver": ascend_fia.attnreg_driver(), "cache": cache}
    engine = Engine(layers, runner=runner, **{**NPU, "max_tokens": 128, **options})
    engine.free_pages = list(range(pages))
    return engine


def test_padding_requests_may_outnumber_the_caches_pages():
    engine = engine_with_few_pages([FULL], 2, max_seqs=32, decode_sizes=[32], mixed_sizes=[8])
    engine.step({"a": 3, "b": 2})
    assert engine.step({"a": 1, "b": 1}).mode == "FULL"


def test_shared_prefixes_that_list_more_pages_than_there_are_run_outside_full_graphs():
    names = "abcdefghijkl"
    options = {"max_seqs": 12, "decode_sizes": [12], "mixed_sizes": [128]}
    engine = engine_with_few_pages([SLIDING, FULL], 14, **options)
    for _ in range(2):
        engine.step({"a": 128})
    for name in names[1:]:
        engine.history[name], engine.pages[name] = engine.history["a"], list(engine.pages["a"])
        engine.slots[name] = engine.free_slots.pop()
    engine.step(dict(zip(names, range(7, 19), strict=True)) | {"k": 1, "l": 1})

    batch, x, histories = engine.schedule(dict.fromkeys(names, 1))
    with pytest.raises(attnreg.StepError, match=r"list 36 blocks.*no_full_graph"):
        engine.runner.run(batch, x=x)
    engine.expect(engine.runner.run(replace(batch, no_full_graph="shared"), x=x), histories)
    assert engine.step({"a": 1, "b": 1}).mode == "FULL"


def test_a_cache_past_the_kernels_limit_is_refused_at_start(fia, monkeypatch):
    monkeypatch.setattr(fia, "MAX_CACHE_ELEMENTS", 10 * 128 * 32)
    with pytest.raises(attnreg.ConfigError, match="at most 10 pages"):
        engine_on_npu()


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        ({}, {"dtype": "float32"}, "float16 or bfloat16"),
        ({}, {"kv_dtype": "fp8"}, "fp8_kv"),
        ({}, {"max_seqs": 4097}, "max_seqs must be at most 4096"),
        ({}, {"max_tokens": 65537}, "max_tokens must be at most 65536"),
        ({}, {"max_seq_len": 262145}, "max_seq_len must be at most 262144"),
        ({}, {"device": "h100"}, "runs on npu"),
        ({"head_dim": 72}, {}, "multiple of 16"),
        ({"head_dim": 512}, {}, "head size must be at most 256"),
        ({"num_heads": 512}, {}, "number of heads"),
        ({"num_heads": 71, "num_kv_heads": 1}, {}, "ratio"),
        ({"num_heads": 256, "num_kv_heads": 256, "head_dim": 256}, {}, "KV heads x head size"),
        ({"sinks": True}, {}, "sinks"),
        ({"soft_cap": 50.0}, {}, "soft_cap"),
        ({"window": 64, "chunked": True}, {}, "chunked"),
        ({"latent": Latent(512, 64)}, {}, "mla"),
    ],
)
def test_the_report_refuses_what_fia_cannot_do(spec, options, reason):
    (only,) = report(replace(LLAMA, **spec), **options).reasons
    assert reason in only


def test_a_missing_old_or_broken_library_gives_the_install_command(monkeypatch, tmp_path):
    assert ascend_fia.attnreg_unavailable() is None
    monkeypatch.setattr(torch_npu, "__version__", "2.9.0.post1")
    assert "older than 2.11; run pip install" in ascend_fia.attnreg_unavailable()
    sys.modules["torch_npu"] = None
    minor = ".".join(torch.__version__.split(".")[:2])
    assert f'installed; run pip install "torch-npu=={minor}.*"' in ascend_fia.attnreg_unavailable()
    del sys.modules["torch_npu"]
    (tmp_path / "torch_npu.py").write_text("raise OSError('libhccl.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "(libhccl.so is missing)" in ascend_fia.attnreg_unavailable()
