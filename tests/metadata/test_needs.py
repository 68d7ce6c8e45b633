"""A backend is given what it asks for, and the plan says what that takes."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnreg
from attnreg import AttentionBackend, AttentionSpec, Config, GraphSupport, Need, Support
from attnreg_backends.reference import ReferenceBackend
from tests.support.plugins import CPU_BACKENDS, make_plugin, registry_of
from tests.support.toy import FULL, SLIDING, STATE, Engine, dense_attention, plan_for, running_mean


class OnThePageList(AttentionBackend):
    """As a backend of contract 1 may be written: on host lengths and the flat page list."""

    def attend(self, metadata, step, call):
        host = step.host
        for request in range(step.num_requests):
            rows = slice(*host.query_starts[request : request + 2])
            pages = step.device.pages[slice(*host.page_starts[request : request + 2])]
            key, value = (
                each[pages].flatten(0, 1)[: host.seq_lens[request]]
                for each in (call.cache.keys, call.cache.values)
            )
            call.out[rows] = dense_attention(self.spec, call.query[rows], key, value)


@pytest.mark.parametrize(
    ("contract", "needs"), [(1, ()), (2, (Need.PAGE_LIST, Need.HOST_LENGTHS))], ids=["1", "2"]
)
def test_contract_1_has_all_that_contract_2_asks_for(contract, needs):
    plugin = make_plugin("flat", Support(needs=needs), build=OnThePageList, contract=contract)
    engine = Engine([FULL, SLIDING], registry=registry_of(plugin))
    for table in ("lists", "rows", "tensor"):
        engine.step({"a": 9, "b": 2}, table=table)


@pytest.mark.parametrize(
    ("read", "need"),
    [
        (lambda step: step.host.seq_lens, "HOST_LENGTHS"),
        (lambda s: s.device.page_table(1), "PAGE_LIST"),
    ],
)
def test_reading_what_was_not_asked_for_names_the_need(read, need):
    class Reads(ReferenceBackend):
        def fill(self, metadata, step):
            read(step)

    with pytest.raises(attnreg.PluginError, match=f"Need.{need}"):
        Engine([FULL], registry=registry_of(make_plugin("reads", build=Reads, contract=2)))


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.total += result.nbytes if function is torch.ops.aten.zeros.default else 0
        return result


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "old"])
def test_metadata_bytes_are_what_a_runtime_allocates(backend):
    registry = attnreg.Registry.discover()
    registry.register(make_plugin("old", Support(GraphSupport.ALWAYS, page_sizes=(2,))))
    plan = plan_for([FULL, SLIDING, STATE], registry, backend=backend, max_seq_len=999)
    cache = attnreg.Cache.allocate(plan, 8)
    with Allocations() as allocated:
        attnreg.Runtime(plan, cache, registry=registry, mixers={2: running_mean})
    assert allocated.total == plan.metadata_bytes + plan.workspace_bytes


@pytest.mark.parametrize("backend", ["triton", "flashinfer", "trtllm"])
def test_llama_8b_at_full_length_needs_under_32_mib(backend):
    spec = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
    config = Config(device="h100", backend=backend, max_seqs=256, max_seq_len=131_072)
    assert 8 * 2**20 < attnreg.resolve([spec] * 32, config).metadata_bytes < 32 * 2**20


def test_only_memory_limits_a_page_tables_size_and_the_refusal_gives_it():
    class NoRoom(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.zeros.default and math.prod(args[0]) > 2**24:
                raise torch.OutOfMemoryError("no room")
            return function(*args, **kwargs or {})

    plan = plan_for([FULL], max_seqs=4096, max_seq_len=2**20, page_size=16, mode="NONE")
    cache = attnreg.Cache.allocate(plan, 8)
    with NoRoom(), pytest.raises(attnreg.ConfigError, match=r"1\.0 GiB of metadata; lower"):
        attnreg.Runtime(plan, cache)


@pytest.mark.parametrize("need", [Need.PAGE_LIST, Need.HOST_LENGTHS])
def test_a_plan_whose_page_starts_could_overflow_is_refused(need):
    support = Support(GraphSupport.ALWAYS, needs=[need])
    registry = registry_of(make_plugin("lists", support, build=ReferenceBackend, contract=2))
    plan = plan_for([FULL], registry, max_seqs=127, max_seq_len=2**24, page_size=1, mode="NONE")
    with pytest.raises(attnreg.ConfigError, match="could list 2,147,483,648 pages for lists"):
        attnreg.Runtime(plan, attnreg.Cache.allocate(plan, 8), registry=registry)
