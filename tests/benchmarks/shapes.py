"""The `triton` backend's decodes at shapes that no goal names, as the rate of reading the cache."""

import numpy as np

from attnreg import AttentionSpec
from tests.benchmarks.batches import Shape, decodes
from tests.benchmarks.workload import Workload

_RANDOM = np.random.default_rng(0)
UNIFORM = _RANDOM.integers(50, 4000, 48).tolist()
LONG_TAILED = (_RANDOM.exponential(800, 200).astype(int) + 2).tolist()

# Query heads, KV heads, head size, page size, the batch in words, and its lengths.
SHAPES = (
    (32, 8, 128, 16, "48 of 50 to 4,000", UNIFORM),
    (32, 8, 128, 16, "200, exponential around 800", LONG_TAILED),
    (32, 8, 128, 16, "24 of 2,048", [2048] * 24),
    (32, 8, 128, 1, "16 of 2,048", [2048] * 16),
    (32, 8, 64, 16, "32 of 4,096", [4096] * 32),
    (16, 8, 256, 16, "16 of 2,048", [2048] * 16),
    (28, 4, 128, 64, "40 of 3,000", [3000] * 40),
    (32, 32, 128, 32, "12 of 1,500", [1500] * 12),
    (16, 1, 128, 128, "16 of 16,384", [16_384] * 16),
)


def measure(heads, kv_heads, head_dim, page_size, batch, lengths):
    spec = AttentionSpec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)
    load = Workload(Shape(decodes(lengths), spec, page_size))
    return {
        "heads": f"{heads} / {kv_heads} of {head_dim}",
        "page_size": page_size,
        "batch": batch,
        "bytes": sum(lengths) * spec.bytes_per_token("bfloat16"),
        "us": load.time_ours("triton"),
    }


def other_shapes():
    return [measure(*shape) for shape in SHAPES]
