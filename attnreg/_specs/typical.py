"""One layer of each kind and of each recurrence, shaped like those of widely served models."""

from dataclasses import replace

from attnreg._specs.layers import AttentionSpec, Latent, Spec, StateSpec
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2
from attnreg._specs.state_tensor import StateTensor

_DELTA = GatedDelta(num_heads=32, num_key_heads=16, key_dim=128, value_dim=128)

TYPICAL_SPECS: dict[str, Spec] = {
    "full": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128),
    "sliding": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, window=4096),
    "chunked": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, window=8192, chunked=True),
    "mla": AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64)),
    "state": StateSpec((StateTensor((6144, 4)), StateTensor((64, 64, 128), "float32"))),
    "causal_conv": StateSpec.of(CausalConv(channels=2048, conv_width=3)),
    "mamba1": StateSpec.of(Mamba1(channels=8192, state_size=16)),
    "mamba2": StateSpec.of(Mamba2(num_heads=64, head_dim=64, state_size=128, groups=8)),
    "gated_delta": StateSpec.of(_DELTA),
    "channel_decay": StateSpec.of(replace(_DELTA, num_key_heads=32, channel_decay=True)),
}
