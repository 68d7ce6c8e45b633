"""One layer's recurrent state: a convolution's last inputs, then a float32 summary."""

from attnreg._specs.layers import StateSpec, StateTensor
from attnreg.hf._configs.keys import HEADS, WIDTH, Keys

_SSM_SIZE = ("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size")
_SSM_KERNEL = ("conv_kernel", "mamba_d_conv")
_SSM_EXPAND = ("mamba_expand", "expand")
_SSM_HEADS = ("mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads")
_SSM_HEAD_DIM = ("mamba_head_dim", "mamba_d_head", "mamba_headdim", "head_dim")
_SSM_GROUPS = ("n_groups", "mamba_n_groups", "mamba_ngroups", "mamba_num_groups")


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
        return _mamba2(keys) if keys.find(*_SSM_GROUPS) else _mamba(keys)
    if width := keys.optional_count("lru_width"):
        return StateTensor((width, keys.count("conv1d_width"))), _summary(width)
    if keys.find("linear_attn_alpha_factor", "attn_type_list"):  # lightning attention
        heads = keys.count(*HEADS)
        head_dim = keys.optional_count("head_dim") or keys.count(*WIDTH) // heads
        return (_summary(heads, head_dim, head_dim),)
    if keys.family == "xlstm":
        heads, key_dim, value_dim = map(keys.count, ("num_heads", "qk_head_dim", "v_head_dim"))
        return _summary(heads, key_dim, value_dim), _summary(heads, key_dim), _summary(heads, 1)
    if keys.family == "rwkv":
        return StateTensor((keys.count(*WIDTH), 2)), _summary(keys.count(*WIDTH), 3)
    return ()


def _delta_net(keys: Keys) -> tuple[StateTensor, ...]:
    key_heads = keys.count("linear_num_key_heads", "linear_num_heads")
    heads = keys.count("linear_num_value_heads", "linear_num_heads")
    key_dim = keys.count("linear_key_head_dim", "linear_head_dim")
    value_dim = keys.count("linear_value_head_dim", "linear_head_dim")
    channels = 2 * key_heads * key_dim + heads * value_dim
    inputs = StateTensor((channels, keys.count("linear_conv_kernel_dim")))
    return inputs, _summary(heads, key_dim, value_dim)


def _mamba(keys: Keys) -> tuple[StateTensor, ...]:
    channels = keys.count(*WIDTH) * keys.count(*_SSM_EXPAND)
    inputs = StateTensor((channels, keys.count(*_SSM_KERNEL)))
    return inputs, _summary(channels, keys.count(*_SSM_SIZE))


def _mamba2(keys: Keys) -> tuple[StateTensor, ...]:
    heads, head_dim = keys.count(*_SSM_HEADS), keys.count(*_SSM_HEAD_DIM)
    size = keys.count(*_SSM_SIZE)
    channels = heads * head_dim + 2 * keys.count(*_SSM_GROUPS) * size
    return StateTensor((channels, keys.count(*_SSM_KERNEL))), _summary(heads, head_dim, size)


def _summary(*shape: int) -> StateTensor:
    return StateTensor(shape, "float32")
