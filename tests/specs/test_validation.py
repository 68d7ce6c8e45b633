import numpy as np
import pytest
import torch

import attnreg
import attnreg.hf
from attnreg import (
    AttentionSpec,
    Cache,
    Config,
    ConfigError,
    Device,
    Latent,
    StateSpec,
    StateTensor,
)
from tests.support.models import greedy, tiny_model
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
        lambda: StateTensor(np.int64(5)),
        lambda: StateTensor(np.ones(2)),
        lambda: StateTensor((8, 4), groups=2),
        lambda: StateTensor((8, 4), groups=3, group_size=4),
        lambda: StateSpec(None),
        lambda: StateSpec((4, 4)),
        lambda: Latent(np.True_, 8),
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


@pytest.mark.parametrize(("tp", "groups"), [(1, 4), (2, 2), (4, 1), (8, 1)])
def test_tp_divides_or_repeats_a_states_groups(tp, groups):
    tensor = StateTensor((48 + 4 * 10, 3), groups=4, group_size=10)
    assert tensor.shard(tp) == StateTensor(
        (48 // tp + groups * 10, 3), groups=groups, group_size=10
    )


def test_tp_never_splits_a_states_group():
    with pytest.raises(ConfigError, match="tp=6 can neither divide nor repeat a state's 4 groups"):
        StateTensor((48 + 4 * 12, 3), groups=4, group_size=12).shard(6)


def test_a_saved_plan_keeps_a_states_groups():
    plan = plan_for([StateSpec([StateTensor((24, 3), groups=1, group_size=8)])], tp=2)
    assert attnreg.Plan.from_json(plan.to_json()).groups[0].spec == plan.groups[0].spec


def test_a_bare_tensor_as_a_state_specs_tensors():
    tensor = StateTensor((4, 4))
    assert StateSpec(tensor).tensors == (tensor,)


def saved(spec=FULL, **options):
    return plan_for([spec], **options).to_json()


def attention(**fields):
    return AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=16, **fields)


NUMBERED = {
    "num_pages": lambda n: len(Cache.allocate(plan_for([FULL]), n(255)).kv[0].keys),
    "num_slots": lambda n: len(Cache.allocate(plan_for([STATE]), 1, num_slots=n(255)).state[0][0]),
    "decode_sizes": lambda n: saved(decode_sizes=[n(1), n(2)]),
    "Latent": lambda n: repr(Latent(n(200), n(100))),
    "StateTensor": lambda n: saved(StateSpec([StateTensor((n(200), 4))])),
    "groups": lambda n: saved(StateSpec([StateTensor((9, 4), groups=n(2), group_size=n(3))])),
    "scale": lambda n: saved(attention(scale=n(2))),
    "Device": lambda n: repr(Device(name="x", platform="cuda", capability=n(90), sm_count=n(132))),
    "Support": lambda n: repr(attnreg.Support(level="ALWAYS", priority=n(1), page_sizes=[n(16)])),
}


@pytest.mark.parametrize("number", [np.int64, np.uint8])
@pytest.mark.parametrize("place", NUMBERED)
def test_a_numpy_integer_serves_wherever_an_int_does(place, number):
    assert NUMBERED[place](number) == NUMBERED[place](int)


def test_a_numpy_integer_serves_as_max_new_tokens():
    model, prompts = tiny_model("llama"), [[1, 2, 3]]
    result = attnreg.hf.generate(model, prompts, max_new_tokens=np.int64(3), mode="NONE")
    assert result.token_ids == greedy(model, prompts, 3)


def test_numpy_arrays_and_floats_serve_too():
    assert saved(decode_sizes=np.arange(1, 3)) == saved(decode_sizes=[1, 2])
    assert saved(attention(scale=np.float32(0.5))) == saved(attention(scale=0.5))
    assert StateTensor(np.array([4, 2])) == StateTensor((4, 2))
