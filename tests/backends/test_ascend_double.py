"""The double enforces the vendor's rules, and its signatures are the real library's."""

import ast
import dataclasses
import inspect
import operator
import re

import pytest
import torch

from tests.doubles import torch_npu
from tests.doubles.torch_npu import Violation, npu, ops
from tests.support.wheels import Wheel, both_ends

fia = torch_npu.npu_fused_infer_attention_score
MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


@pytest.fixture(autouse=True)
def device():
    with torch_npu.installed():
        yield


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def arguments(**changes):
    """One query, whose output is the mean of 0, 1, ... up to its KV length."""
    positions = torch.arange(256, dtype=torch.float16).view(2, 128, 1).repeat(1, 1, 16)
    return {
        "query": torch.zeros(1, 1, 16, dtype=torch.float16),
        "key": positions,
        "value": positions,
        "input_layout": "TND",
        "block_size": 128,
        "block_table": torch.tensor([[0, 1]], dtype=torch.int32),
        "sparse_mode": 3,
        "atten_mask": MASK,
        "actual_seq_lengths": [1],
        "actual_seq_lengths_kv": [1],
        **changes,
    }


class Captured:
    def __init__(self, workspace_bytes=2**16):
        self.output = torch.empty(1, 1, 16, dtype=torch.float16)
        self.arguments = arguments(
            workspace=torch.empty(workspace_bytes, dtype=torch.uint8),
            out=[self.output, self.output.new_empty(1)],
        )
        self.graph, self.event, stream = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
        with npu.stream(stream):
            self.graph.capture_begin()
            try:
                self.event.wait()
                self.event.reset()
                npu.graph_task_group_begin(stream)
                fia.out(**self.arguments)
                self.handle = npu.graph_task_group_end(stream)
            finally:
                npu.state.section = None
                self.graph.capture_end()

    def update(self, length, inside=lambda: None, **changes):
        with npu.stream(stream := npu.Stream()):
            npu.graph_task_update_begin(stream, self.handle)
            fia.out(**{**self.arguments, "actual_seq_lengths_kv": [length], **changes})
            inside()
            npu.graph_task_update_end(stream)
            self.event.record()

    def mean(self):
        npu.synchronize()
        return round(self.output[0, 0, 0].item(), 1)


def test_lengths_freeze_until_an_update_in_either_order():
    task = Captured()
    assert task.output.isnan().all()
    task.arguments["actual_seq_lengths_kv"][0] = 201
    task.event.record()
    task.graph.replay()
    assert task.mean() == 0
    task.update(201)
    task.graph.replay()
    assert task.mean() == 100
    task.graph.replay()
    task.update(11)
    assert task.mean() == 5


def replay_twice_without_waiting(task):
    task.update(2)
    task.graph.replay()
    task.update(3)


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda task: (task.graph.replay(), task.mean()), "would hang"),
        (replay_twice_without_waiting, "not ordered after"),
        (lambda task: (task.update(2), task.update(3), task.graph.replay()), "overtake"),
        (lambda task: task.update(2, inside=task.event.record), "before its update had ended"),
        (lambda task: task.update(2, inside=lambda: fia.out(**task.arguments)), "exactly one"),
        (lambda task: task.update(2, query=task.output.clone()), "must keep the query"),
        (lambda task: task.update(257), "exceeds the table"),
        (lambda task: npu.graph_task_group_begin(npu.current_stream()), "not capturing"),
        (lambda task: npu.graph_task_update_begin(npu.Stream(), task.handle), "the current one"),
        (lambda task: npu.NPUGraph().capture_begin(), "non-default stream"),
        (lambda task: Captured(workspace_bytes=8), "workspace"),
    ],
)
def test_graph_rules(mistake, rule):
    task = Captured()
    with pytest.raises(Violation, match=rule):
        mistake(task)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"actual_seq_lengths_kv": torch.ones(1, dtype=torch.int32)}, "on the host"),
        ({"actual_seq_lengths": [0]}, "last offset"),
        ({"actual_seq_lengths": [0, 1]}, "561002"),
        ({"atten_mask": 1 - MASK}, "above the diagonal"),
        ({"atten_mask": None}, "need atten_mask"),
        ({"key": torch.zeros(2, 128, 1, 16, dtype=torch.float16)}, "Hkv"),
        ({"query": torch.zeros(1, 1, 16)}, "16-bit"),
        ({"block_size": 16}, "block_size"),
        ({"actual_seq_lengths_kv": [257], "block_table": zeros(1, 3)}, "more blocks than"),
        ({"actual_seq_lengths_kv": [262145], "block_table": zeros(1, 2049)}, "past 262144"),
    ],
)
def test_call_rules(changes, rule):
    with pytest.raises(Violation, match=rule):
        fia(**arguments(**changes))


@pytest.mark.parametrize(
    ("slots", "options", "rule"),
    [
        ([0, 1], {}, "PA_NZ"),
        ([1, 1], {"cache_mode": "Norm"}, "repeat"),
        ([-1, 128], {"cache_mode": "Norm"}, "out of range"),
    ],
)
def test_write_rules(slots, options, rule):
    rows, cache = torch.ones(2, 1, 16), torch.zeros(1, 128, 1, 16)
    with pytest.raises(Violation, match=rule):
        torch_npu.npu_scatter_pa_kv_cache(rows, rows, cache, cache, torch.tensor(slots), **options)


class TestAgainstTheWheel:
    @pytest.fixture(params=both_ends("torch-npu"))
    def wheel(self, request):
        return Wheel("torch_npu", request.param)

    def test_operators(self, wheel):
        library = wheel.read("lib/libtorch_npu.so")

        def schema(name):
            pattern = re.escape(name).encode() + rb"\((Tensor [^\0]*?)\) ->"
            texts = [text.decode() for text in re.findall(pattern, library)]
            parts = (each.split()[-1].partition("=") for each in min(texts, key=len).split(", "))
            return {key: ast.literal_eval(value) if value else ... for key, _, value in parts}

        ours = {
            field.name: ... if field.default is dataclasses.MISSING else field.default
            for field in dataclasses.fields(ops.Call)
        }
        name = "npu_fused_infer_attention_score"
        assert ours.items() <= schema(name).items()
        assert ours.items() <= schema(f"_{name}_get_max_workspace").items()
        assert {**ours, "workspace": None, "out": ...}.items() <= schema(f"{name}.out").items()
        write = schema("npu_scatter_pa_kv_cache")
        parameters = inspect.signature(ops.npu_scatter_pa_kv_cache).parameters
        assert [*parameters] == [*list(write)[:5], "cache_mode"]
        assert parameters["cache_mode"].default == write["cache_mode"]
        assert b"_weak_ref_tensor" in library

    def test_streams_and_graphs(self, wheel):
        real = {}
        for module in ("graphs", "streams", "utils", "memory"):
            real |= wheel.definitions(f"npu/{module}.py")
        names = """graph_task_group_begin graph_task_group_end graph_task_update_begin
            graph_task_update_end graph_pool_handle is_current_stream_capturing current_stream
            stream synchronize empty_cache NPUGraph.capture_begin NPUGraph.capture_end
            NPUGraph.replay ExternalEvent.wait ExternalEvent.reset ExternalEvent.record
            Event.record Event.synchronize Stream.wait_stream Stream.synchronize"""
        for name in names.split():
            ours = inspect.signature(operator.attrgetter(name)(npu)).parameters
            assert [*ours] == [each.arg for each in real[name].args.args], name
        assert "get_cann_version" in wheel.definitions("npu/utils.py")
