"""Shapes that the Triton kernels are tested at, in the interpreter and on the GPU."""

from attnreg import AttentionSpec, Latent


def heads(num_heads, num_kv_heads, head_dim, **features):
    return AttentionSpec(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, **features
    )


SPECS = {
    "mha": heads(2, 2, 16),
    "ratio-7-size-96": heads(7, 1, 96),
    "ratio-71": heads(71, 1, 8),
    "size-256": heads(2, 1, 256),
    "window-sinks": heads(4, 2, 64, window=70, sinks=True),
    "chunked": heads(5, 1, 32, window=48, chunked=True),
    "cap-temperature": heads(4, 1, 32, soft_cap=2.0, temperature_len=8),
    "mla": heads(4, 4, 24, latent=Latent(32, 8)),
}
