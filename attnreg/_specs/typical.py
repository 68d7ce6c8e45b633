"""One layer of each kind, shaped like those of widely served models."""

from attnreg._specs.layers import AttentionSpec, Latent, Spec, StateSpec, StateTensor

TYPICAL_SPECS: dict[str, Spec] = {
    "full": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128),
    "sliding": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, window=4096),
    "chunked": AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, window=8192, chunked=True),
    "mla": AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64)),
    "state": StateSpec((StateTensor((6144, 4)), StateTensor((64, 64, 128), "float32"))),
}
