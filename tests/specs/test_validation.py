import numpy as np
import pytest
import torch

import attnreg
from attnreg import AttentionSpec, Config, ConfigError, Device, StateSpec, StateTensor
from tests.support.toy import FULL, STATE, plan_for


def test_a_config_reads_names_and_can_be_hashed():
    config = Config(
        device="Ascend_910B", mode="full-decode-only", dtype=torch.half, backend={"SLIDING": "A-b"}
    )
    assert (config.device.platform, config.mode) == ("npu", "FULL_DECODE_ONLY")
    assert (config.dtype, config.kv_dtype) == ("float16", "float16")
    assert config.backend == (("sliding", "a_b"),)
    assert config in {config}
    assert Config(device=torch.device("cpu"), max_seqs=np.int64(3)).max_seqs == 3
    assert Device.named("RTX-4090").name == "rtx4090"
    assert Device.named("SM_86").capability == 86


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "h10"}, "did you mean h100"),
        ({"max_seqs": 0}, "max_seqs"),
        ({"max_seqs": True}, "max_seqs"),
        ({"max_seqs": 10**9}, "max_seqs .* to 65,536"),
        ({"max_seq_len": 1.5}, "max_seq_len"),
        ({"speculative_tokens": -1}, "speculative_tokens"),
        ({"speculative_tokens": 7, "max_tokens": 4}, "cannot hold one decode"),
        ({"dtype": "int8"}, "unknown dtype"),
        ({"kv_dtype": "float32"}, "kv_dtype must be"),
        ({"decode_sizes": [0]}, "decode_sizes"),
        ({"mixed_sizes": []}, "mixed_sizes"),
        ({"variants": "lora"}, "list of strings"),
        ({"strict": "no"}, "True or False"),
        ({"backend": 3}, "backend must be"),
        ({"backend": {"slidng": "x"}}, "did you mean sliding"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        Config(**{"device": "cpu", **options})


@pytest.mark.parametrize(
    "fields",
    [{"num_kv_heads": 3}, {"head_dim": 0}, {"window": -1}, {"soft_cap": float("nan")}],
    ids=str,
)
def test_a_bad_spec_is_named(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        AttentionSpec(**{"num_heads": 4, "num_kv_heads": 2, "head_dim": 8, **fields})


@pytest.mark.parametrize(
    "build",
    [
        lambda: Device(name="x", platform="cuda", capability=90),
        lambda: StateTensor(5),
        lambda: AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=8, latent=(512, 64)),
        lambda: attnreg.resolve([FULL], Config(device="cpu"), registry=[]),
        lambda: attnreg.resolve_mode("FULL", "ALWAYS", piecewise="no"),
        lambda: attnreg.Runtime("plan", attnreg.Cache()),
        lambda: attnreg.Runtime(plan_for([FULL]), None),
    ],
)
def test_a_value_of_the_wrong_type_is_an_attnreg_error(build):
    with pytest.raises(attnreg.AttnregError):
        build()


@pytest.mark.parametrize("layers", [[], ["full"], [(FULL, FULL)], FULL, [FULL] * 10_001])
def test_bad_layers_are_refused(layers):
    with pytest.raises(ConfigError, match="layer"):
        plan_for(layers)


def test_tp_divides_heads_and_repeats_kv_heads():
    spec = AttentionSpec(num_heads=24, num_kv_heads=4, head_dim=8)
    shares = [(spec.shard(tp).num_heads, spec.shard(tp).num_kv_heads) for tp in (2, 4, 8)]
    assert shares == [(12, 2), (6, 1), (3, 1)]
    assert STATE.shard(2) == StateSpec([StateTensor([8])])
    for bad in (5, 6):
        with pytest.raises(attnreg.ConfigError, match=f"tp={bad}"):
            spec.shard(bad)
