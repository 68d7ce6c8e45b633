"""What an attention call may bring beyond an `AttentionCall`, which cannot grow."""

from dataclasses import dataclass

import torch

from attnreg._contract.cache import KVCache


@dataclass(frozen=True, kw_only=True, slots=True)
class UpProjection:
    """The weight that turns a latent into each head's key and value.

    Attributes:
        weight: `[num_heads, plain_dim + value width, rank]`.
        plain_dim: The width of the part of a key that is not rotary.
    """

    weight: torch.Tensor
    plain_dim: int

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """From `[tokens, num_heads, head_dim]` to a new query that meets the latent itself."""
        plain, rank = self.plain_dim, self.weight.shape[2]
        absorbed = query.new_empty((*query.shape[:2], rank + query.shape[2] - plain))
        _by_head(query[..., :plain], self.weight[:, :plain], absorbed[..., :rank])
        absorbed[..., rank:].copy_(query[..., plain:])
        return absorbed

    def project(self, absorbed: torch.Tensor, out: torch.Tensor) -> None:
        """Fill `out` with each head's values of `absorbed`, `[tokens, num_heads, rank]`."""
        _by_head(absorbed, self.weight[:, self.plain_dim :].mT, out)

    def expand(self, latent: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Fill each head's keys and values from `latent`, `[tokens, 1, rank + rope_dim]`."""
        plain, (heads, _, rank) = self.plain_dim, self.weight.shape
        latent = latent.expand(-1, heads, -1)
        _by_head(latent[..., :rank], self.weight[:, :plain].mT, keys[..., :plain])
        keys[..., plain:].copy_(latent[..., rank:])
        self.project(latent[..., :rank], values)


def _by_head(rows: torch.Tensor, matrices: torch.Tensor, out: torch.Tensor) -> None:
    """Heads are the batch of one strided product, which reads and writes its rows in place."""
    torch.bmm(rows.transpose(0, 1), matrices, out=out.transpose(0, 1))


@dataclass(frozen=True, kw_only=True, slots=True)
class AttentionExtras:
    """The rest of one layer's call. A field is set only for a backend that lists its feature.

    Attributes:
        lse: Under `lse`, contiguous float32 `[tokens, num_heads]`. It is to be filled with the
            natural logarithm of each softmax's denominator, any sink included.
        writes: Under `shared_kv`, false if another layer has stored these keys and values already.
        slopes: Under `alibi`, float32 `[num_heads]`. Last of all, a score gains its head's slope
            times the key's position less the query's.
        indices: Under `indexer`, contiguous int32 `[tokens, top_k]`: the only positions that each
            token sees, as an `IndexerCall` of this step chose them.
        up_projection: Under `expanded_latent`, in steps other than decodes. The call's `query`
            and `out` are then in the model's own heads, and its `key` is still the latent.
    """

    lse: torch.Tensor | None = None
    writes: bool = True
    slopes: torch.Tensor | None = None
    indices: torch.Tensor | None = None
    up_projection: UpProjection | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class IndexerCall:
    """One indexer's tensors. Each has a contiguous last dimension; only `out` is contiguous.

    A key's score is the sum, over the heads, of `weight * relu(query @ key)`.

    Attributes:
        query: `[tokens, num_heads, head_dim]`.
        key: `[tokens, head_dim]`, to be stored in `cache.index_keys`.
        weights: `[tokens, num_heads]` in float32.
        out: int32 `[tokens, top_k]`. It is to be filled with the positions of the best keys that
            each token sees, in order of position, and then with -1. A tie goes to the earlier key.
    """

    query: torch.Tensor
    key: torch.Tensor
    weights: torch.Tensor
    out: torch.Tensor
    cache: KVCache
