"""One layer's recurrent state: a convolution's last inputs, then a float32 summary."""

from attnreg._specs.layers import StateSpec, StateTensor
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
    tensors = _tensors(keys)
    if not tensors:
        keys.note("its config does not give the shape of its state, so no memory is counted for it")
    return StateSpec(tensors)


def _tensors(keys: Keys) -> tuple[StateTensor, ...]:
    if keys.find("conv_L_cache"):
        return (StateTensor((keys.count(*WIDTH), keys.count("conv_L_cache"))),)
    if keys.find("linear_num_value_heads", "linear_num_heads"):
        return _delta_net(keys)
    if keys.find(*_SSM_SIZE) and keys.find(*_SSM_KERNEL):
        has_heads = keys.find(*_SSM_GROUPS, *_SSM_HEAD_DIM[:-1])
        return _mamba2(keys) if has_heads else _mamba(keys)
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


def _delta_net(keys: Keys) -> tuple[StateTensor, ...]:
    key_heads = keys.count("linear_num_key_heads", "linear_num_heads")
    heads = keys.count("linear_num_value_heads", "linear_num_heads")
    key_dim = keys.count("linear_key_head_dim", "linear_head_dim")
    value_dim = keys.count("linear_value_head_dim", "linear_head_dim")
    inputs = _inputs(heads * value_dim, keys.count("linear_conv_kernel_dim"), key_heads, key_dim)
    return inputs, _summary(heads, key_dim, value_dim)


def _mamba(keys: Keys) -> tuple[StateTensor, ...]:
    channels = keys.count(*WIDTH) * keys.count(*_SSM_EXPAND)
    inputs = StateTensor((channels, keys.count(*_SSM_KERNEL)))
    return inputs, _summary(channels, keys.count(*_SSM_SIZE))


def _mamba2(keys: Keys) -> tuple[StateTensor, ...]:
    heads, head_dim = keys.count(*_SSM_HEADS), keys.count(*_SSM_HEAD_DIM)
    size = keys.count(*_SSM_SIZE)
    groups = keys.count(*_SSM_GROUPS) if keys.find(*_SSM_GROUPS) else 1
    inputs = _inputs(heads * head_dim, keys.count(*_SSM_KERNEL), groups, size)
    return inputs, _summary(heads, head_dim, size)


def _inputs(values: int, kernel: int, groups: int, key_dim: int) -> StateTensor:
    """A convolution over the heads' values, and a query and a key (C and B) for each group."""
    shape = (values + groups * 2 * key_dim, kernel)
    return StateTensor(shape, groups=groups, group_size=2 * key_dim)


def _summary(*shape: int) -> StateTensor:
    return StateTensor(shape, "float32")
