"""fp8 scales as tensors, which may change between replays."""

import pytest
import torch

import attnreg
from attnreg import Batch, Cache, ConfigError, KVCache, TokenInput
from tests.support.plugins import CPU_BACKENDS, make_plugin, registry_of
from tests.support.toy import FULL, dense_attention, plan_for

FP8 = {"kv_dtype": "float8_e4m3fn", "mode": "FULL", "decode_sizes": [4], "mixed_sizes": [4]}


def start(key_scale, value_scale, registry=None, **options):
    plan = plan_for([FULL], registry, **{**FP8, **options})
    kv = Cache.allocate(plan, 4).kv[0]
    return attnreg.Runner(
        plan,
        lambda positions, qkv: attnreg.attention(*qkv.split([4, 2, 2], 1), layer=0),
        Cache({0: KVCache(kv.keys, kv.values, key_scale, value_scale)}),
        inputs={"qkv": TokenInput(torch.float32, (8, 16))},
        registry=registry,
    )


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("key", "value"), [((), (2,)), ((2,), (1,)), ((), None)], ids=str)
def test_replays_follow_scales_that_are_updated_in_place(backend, key, value):
    scales = [0.5 if shape is None else torch.ones(shape) for shape in (key, value)]
    runner = start(*scales, backend=backend)
    for tensor in filter(torch.is_tensor, scales):
        tensor.copy_(torch.tensor([2**-6, 0.25])[: tensor.numel()].view(tensor.shape))
    qkv = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
    qkv = (qkv * 4).round().clamp(-8, 8) / 4  # the cache holds these exactly, once scaled
    runner.run(Batch([3], [0], [[1]]), qkv=qkv[:3])
    out = runner.run(Batch([1], [3], [[1]]), qkv=qkv[3:])

    query, *new = qkv.split([4, 2, 2], 1)
    torch.testing.assert_close(out, dense_attention(FULL, query[3:], *new))
    kv = runner.cache.kv[0]
    for stored, scale, real in zip((kv.keys, kv.values), scales, new, strict=True):
        assert torch.equal(stored[1].float() * torch.as_tensor(scale).view(-1, 1), real)
    assert runner.stats.steps["FULL"] == 2


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        (torch.ones(3), {}, "with one value or 2"),
        (torch.ones(2).double(), {}, "must be float32"),
        (torch.zeros(2), {}, "positive and finite"),
        (torch.ones(2), {"kv_dtype": "auto"}, "only an fp8 cache"),
        (
            torch.ones(2),
            {"registry": registry_of(make_plugin("old", features=["fp8_kv"]))},
            "old does not support tensor_scales",
        ),
    ],
)
def test_scales_that_cannot_be_honoured_are_refused(scale, options, message):
    with pytest.raises(ConfigError, match=message):
        start(scale, 1.0, **options)
