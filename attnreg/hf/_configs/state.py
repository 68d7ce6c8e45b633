"""One layer's recurrent state: a convolution's last inputs, then a float32 summary."""

from attnreg._specs.layers import StateSpec
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2, Recurrence
from attnreg._specs.state_tensor import StateTensor
from attnreg.hf._configs import families
from attnreg.hf._configs.keys import HEADS, WIDTH, Keys

_SSM_SIZE = ("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size")
_SSM_KERNEL = ("conv_kernel", "mamba_d_conv")
_SSM_EXPAND = ("mamba_expand", "expand")
_SSM_HEADS = ("mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads")
_SSM_HEAD_DIM = ("mamba_head_dim", "mamba_d_head", "mamba_headdim", "head_dim")
_SSM_GROUPS = ("n_groups", "mamba_n_groups", "mamba_ngroups", "mamba_num_groups")
# Mamba-2's keys, each under the names that mean nothing else.
SSM_SYNONYMS = (_SSM_SIZE, _SSM_KERNEL, _SSM_HEADS[:-1], _SSM_HEAD_DIM[:-1], _SSM_GROUPS)


def state_spec(keys: Keys) -> StateSpec:
    """The state, which has no tensors where the config does not give their shapes."""
    if recurrence := _recurrence(keys):
        spec = StateSpec.of(recurrence)
        is_named = keys.family not in families.OWN_RECURRENCE and _has_usual_activation(keys)
        return spec if is_named else spec.unnamed()
    tensors = _tensors(keys)
    if not tensors:
        keys.note("its config does not give the shape of its state, so no memory is counted for it")
    return StateSpec(tensors)


def _has_usual_activation(keys: Keys) -> bool:
    """A convolution before a scan ends in SiLU. One that stands alone has no activation."""
    activation = keys.get("mamba_hidden_act", "hidden_act")
    is_silu = activation in (None, "silu", "swish") or keys.family in families.ALWAYS_SILU
    return is_silu or bool(keys.find("conv_L_cache"))


def _recurrence(keys: Keys) -> Recurrence | None:
    if keys.find("conv_L_cache"):
        return CausalConv(channels=keys.count(*WIDTH), conv_width=keys.count("conv_L_cache"))
    if keys.find("linear_num_value_heads", "linear_num_heads"):
        return _delta_net(keys)
    if keys.find(*_SSM_SIZE) and keys.find(*_SSM_KERNEL):
        has_heads = keys.find(*_SSM_GROUPS, *_SSM_HEAD_DIM[:-1])
        return _mamba2(keys) if has_heads else _mamba(keys)
    return None


def _tensors(keys: Keys) -> tuple[StateTensor, ...]:
    if width := keys.optional_count("lru_width"):
        return StateTensor((width, keys.count("conv1d_width"))), _summary(width)
    if keys.is_kin(families.LAYER_GROUPS):
        return _linear_attention(keys, keys.optional_count("short_conv_kernel_size"))
    if keys.find("linear_attn_alpha_factor", "attn_type_list"):
        return _linear_attention(keys)
    if keys.family == "xlstm":
        heads, key_dim, value_dim = map(keys.count, ("num_heads", "qk_head_dim", "v_head_dim"))
        return _summary(heads, key_dim, value_dim), _summary(heads, key_dim), _summary(heads, 1)
    if keys.family == "rwkv":
        return StateTensor((keys.count(*WIDTH), 2)), _summary(keys.count(*WIDTH), 3)
    return ()


def _linear_attention(keys: Keys, kernel: int | None = None) -> tuple[StateTensor, ...]:
    """It has the attention layers' heads, and may convolve its queries, keys and values."""
    heads = keys.count(*HEADS)
    head_dim = keys.optional_count("head_dim") or keys.count(*WIDTH) // heads
    summary = _summary(heads, head_dim, head_dim)
    return (StateTensor((3 * heads * head_dim, kernel)), summary) if kernel else (summary,)


def _delta_net(keys: Keys) -> GatedDelta:
    return GatedDelta(
        num_key_heads=keys.count("linear_num_key_heads", "linear_num_heads"),
        num_heads=keys.count("linear_num_value_heads", "linear_num_heads"),
        key_dim=keys.count("linear_key_head_dim", "linear_head_dim"),
        value_dim=keys.count("linear_value_head_dim", "linear_head_dim"),
        conv_width=keys.count("linear_conv_kernel_dim"),
        # Kimi Linear and its kin have one count of heads, and Qwen3-Next's have two.
        channel_decay=not keys.find("linear_num_value_heads"),
    )


def _mamba(keys: Keys) -> Mamba1:
    return Mamba1(
        channels=keys.count(*WIDTH) * keys.count(*_SSM_EXPAND),
        state_size=keys.count(*_SSM_SIZE),
        conv_width=keys.count(*_SSM_KERNEL),
    )


def _mamba2(keys: Keys) -> Mamba2:
    return Mamba2(
        num_heads=keys.count(*_SSM_HEADS),
        head_dim=keys.count(*_SSM_HEAD_DIM),
        state_size=keys.count(*_SSM_SIZE),
        groups=keys.count(*_SSM_GROUPS) if keys.find(*_SSM_GROUPS) else 1,
        conv_width=keys.count(*_SSM_KERNEL),
    )


def _summary(*shape: int) -> StateTensor:
    return StateTensor(shape, "float32")
