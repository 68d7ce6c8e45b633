"""The batches that one attention layer is timed on: those with names, and random ones."""

import math
from dataclasses import dataclass, replace

import numpy as np

from attnreg import AttentionSpec, Indexer, Latent
from attnreg.bench._cases import Prefix, Requests, cached_tokens

FP8 = "float8_e4m3fn"
GQA = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
MLA = AttentionSpec(num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64))


@dataclass(frozen=True)
class Shape:
    """A layer and a batch. `requests` are pairs of new tokens and total length.

    With `parents`, each request's new tokens are that tree.
    """

    requests: Requests
    spec: AttentionSpec = GQA
    page_size: int = 16
    kv_dtype: str = "bfloat16"
    drafts: int = 0
    prefixes: tuple[Prefix, ...] = ()
    parents: tuple[int, ...] = ()

    @property
    def is_decode(self):
        """A decode's requests may bring fewer drafts than they could."""
        return all(new <= 1 + self.drafts and new < length for new, length in self.requests)

    @property
    def for_peers(self):
        """The peers' decodes are uniform, so every request brings all its drafts."""
        if not self.is_decode:
            return self
        full = 1 + self.drafts
        return replace(self, requests=tuple((full, end - new + full) for new, end in self.requests))

    @property
    def has_past(self):
        return any(new < length for new, length in self.requests)

    @property
    def cache_bytes(self):
        """Of one layer, with shared tokens counted once."""
        tokens = cached_tokens(self.requests, self.prefixes)
        return tokens * self.spec.bytes_per_token(self.kv_dtype)

    @property
    def operations(self):
        """Multiplications and additions in one layer, with no window."""
        scores = sum(new * (length - new / 2) for new, length in self.requests)
        return 2 * scores * self.spec.num_heads * (self.spec.key_dim + self.spec.value_dim)

    def mask(self, length):
        """In a uniform decode, which of a request's tokens each of its new ones sees."""
        sees = np.eye(1 + self.drafts, dtype=bool)
        for node, parent in enumerate(self.parents or range(-1, self.drafts)):
            sees[node] |= sees[parent] if parent >= 0 else False
        return np.pad(sees, ((0, 0), (length - len(sees), 0)), constant_values=True)

    def __str__(self):
        spec, parts = self.spec, []
        if lengths := [length for new, length in self.requests if new == 1]:
            parts.append(f"{len(lengths)} decodes of {min(lengths)} to {max(lengths)}")
        if longer := [(new, length - new) for new, length in self.requests if new > 1]:
            new, past = map(sum, zip(*longer, strict=True))
            parts.append(f"{len(longer)} requests with {new} new tokens and {past} cached")
        layer = f"{spec.num_heads}/{spec.num_kv_heads} heads, pages of {self.page_size}"
        return f"{layer}, {self.kv_dtype}: {' and '.join(parts)}"


def decodes(lengths):
    return tuple((1, int(length)) for length in lengths)


def prompts(*lengths):
    return tuple((length, length) for length in lengths)


def _sharing(tokens, owners):
    """Decodes with 256 tokens of their own. Those with the same owner share the rest."""
    groups = [tuple(np.flatnonzero(np.equal(owners, owner)).tolist()) for owner in set(owners)]
    prefixes = tuple(Prefix(tokens, members) for members in groups if len(members) > 1)
    return Shape(decodes([tokens + 256] * len(owners)), prefixes=prefixes)


def _heads(heads, kv_heads, head_dim=128):
    return AttentionSpec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)


_SKEWED = decodes([32_768] + [512] * 63)
# An engine's batch is in no order, so the four groups and the eight that share nothing are mixed.
_OWNERS = np.random.default_rng(0).permutation([0, 1, 2, 3] * 16 + [*range(4, 12)]).tolist()
_DRAFTED = np.random.default_rng(0).permutation([1, 2, 3, 4] * 8).tolist()
_INDEXER = Indexer(num_heads=64, head_dim=128, top_k=2048)
_TREE = (-1, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 5, 5, 6, 8, 11)

KERNEL = {
    "decode-1x1k": Shape(decodes([1024])),
    "decode-1x32k": Shape(decodes([32_768])),
    "decode-16x2k": Shape(decodes([2048] * 16)),
    "decode-64x2k": Shape(decodes([2048] * 64)),
    "decode-256x1k": Shape(decodes([1024] * 256)),
    "decode-256x200": Shape(decodes([200] * 256)),
    "decode-skewed": Shape(_SKEWED),
    "verify-16x2k": Shape(((4, 2048),) * 16, drafts=3),
    "mixed-512": Shape(((512, 2048), *decodes([2048] * 32))),
    "decode-fp8-64x2k": Shape(decodes([2048] * 64), kv_dtype=FP8),
    "decode-fp8-4x32k": Shape(decodes([32_768] * 4), kv_dtype=FP8),
    "decode-shared-64x8k": _sharing(8192, [0] * 64),
    "decode-shared-16x32k": _sharing(32_768, [0] * 16),
    "decode-shared-groups": _sharing(8192, _OWNERS),
    "decode-d512-16x4k": Shape(decodes([4096] * 16), _heads(16, 2, 512)),
    "prefill-512": Shape(prompts(512)),
    "prefill-1500": Shape(prompts(1500)),
    "prefill-4k": Shape(prompts(4096)),
    "prefill-ragged": Shape(prompts(1100, 200, 1800, 650, 1350, 430, 1570, 900)),
    "prefill-2k-at-32k": Shape(((2048, 32_768),)),
    "prefill-d256-4k": Shape(prompts(4096), _heads(16, 8, 256)),
    "mla-64x4k": Shape(decodes([4096] * 64), MLA),
    "mla-decode-16h-skewed": Shape(_SKEWED, MLA),
    "mla-prefill-16h-4k": Shape(prompts(4096), MLA),
}
SPECULATION = {
    "verify-ragged": Shape(tuple((new, 2044 + new) for new in _DRAFTED), drafts=3),
    "verify-tree": Shape(((16, 2048),) * 16, drafts=15, parents=_TREE),
}
SPARSE = {
    "sparse-16x32k": Shape(decodes([32_768] * 16), replace(MLA, indexer=_INDEXER)),
}
# Most of these need a build of FlashInfer's kernels of their own.
VARIANT = {
    "decode-d64-32x4k": Shape(decodes([4096] * 32), _heads(32, 8, 64)),
    "decode-d256-16x2k": Shape(decodes([2048] * 16), _heads(16, 8, 256)),
    "decode-window-64x8k": Shape(decodes([8192] * 64), replace(GQA, window=1024)),
    "prefill-d64-4k": Shape(prompts(4096), _heads(32, 8, 64)),
    "prefill-window-4k": Shape(prompts(4096), replace(GQA, window=1024)),
    "prefill-fp8-2k-at-8k": Shape(((2048, 8192),), kv_dtype=FP8),
    "prefill-16k": Shape(prompts(16_384)),
}

HEADS = ((32, 8), (64, 8), (28, 4), (40, 8), (16, 8), (8, 1))
MOST_DECODE_TOKENS = 2**20


def drawn(seed):
    """Twelve decodes, six prefills and six mixed steps, by name."""
    random = np.random.default_rng(seed)

    def shape(requests, fp8=False):
        spec, page_size = _heads(*random.choice(HEADS).tolist()), int(random.choice([16, 32, 64]))
        return Shape(requests, spec, page_size, FP8 if fp8 else "bfloat16")

    shapes = {f"decode-{n}": shape(_some_decodes(random), fp8=n % 4 == 3) for n in range(12)}
    shapes |= {f"prefill-{n}": shape(_some_prompts(random, n % 2)) for n in range(6)}
    return shapes | {
        f"mixed-{n}": shape(_some_decodes(random) + _some_prompts(random, n % 2)) for n in range(6)
    }


def _log_uniform(random, least, most):
    return round(math.exp(random.uniform(math.log(least), math.log(most))))


def _some_decodes(random):
    while True:
        count, mean = _log_uniform(random, 1, 256), _log_uniform(random, 128, 32_768)
        sigma = random.choice([0, 0.5, 1])
        lengths = (mean * random.lognormal(-(sigma**2) / 2, sigma, count)).round().clip(min=2)
        if lengths.sum() <= MOST_DECODE_TOKENS:
            return decodes(lengths)


def _some_prompts(random, has_past):
    tokens, count = _log_uniform(random, 256, 8192), random.integers(1, 9)
    cuts = np.sort(random.choice(np.arange(1, tokens), count - 1, replace=False))
    new = np.diff([0, *cuts, tokens])
    past = random.integers(1, 16_385, count) * has_past
    return tuple(zip(new.tolist(), (new + past).tolist(), strict=True))
