"""The workloads of layers that make other calls than a plain `attention`."""

from collections.abc import Sequence

import torch

from attnreg._errors import VerificationError
from attnreg._resolver.plan import Plan
from attnreg._runner import latent_attention, select_tokens
from attnreg.bench._attention import AttentionWorkload
from attnreg.bench._cases import Prefix, Requests

# A chosen key's score may be under the last of the best by this share of the scores' deviation.
_NEAR_TIE = 0.02


class LatentWorkload(AttentionWorkload):
    """The model's own heads and up-projection, which a backend may absorb or expand."""

    def __init__(self, plan: Plan, requests: Requests, prefixes: Sequence[Prefix] = ()) -> None:
        super().__init__(plan, requests, prefixes)
        spec = self.spec
        assert spec.latent
        rank, plain = spec.latent.rank, spec.head_dim - spec.latent.rope_dim
        self._heads = self._random(self._rows, spec.num_heads, spec.head_dim)
        up = self._random(spec.num_heads, plain + spec.head_value_dim, rank) / rank**0.5
        self._up, self._to_value = up.flatten(0, 1), up[:, plain:]
        # The oracle takes the absorbed form.
        heads = self._heads[: self.tokens].float()
        absorbed = torch.einsum("thd,hdr->thr", heads[..., :plain], up[:, :plain].float())
        self.query = torch.cat([absorbed, heads[..., plain:]], -1)

    def _run_layer(self, layer: int, tokens: int, **options: torch.Tensor) -> torch.Tensor:
        heads, latents = self._heads[:tokens], self.key[:tokens, 0]
        return latent_attention(heads, latents, self._up, layer=layer, sinks=self._options["sinks"])

    def _expect(self) -> tuple[list[int], torch.Tensor]:
        rows, latents = super()._expect()
        return rows, torch.einsum("thr,hdr->thd", latents, self._to_value.double())


class SparseWorkload(AttentionWorkload):
    """The indexer, and then attention over the tokens that it chose."""

    def __init__(self, plan: Plan, requests: Requests, prefixes: Sequence[Prefix] = ()) -> None:
        super().__init__(plan, requests, prefixes)
        indexer = self.spec.indexer
        assert indexer
        for kv in self.cache.kv.values():
            assert kv.index_keys is not None
            kv.index_keys.normal_(generator=self._generator)
        self._inputs = (
            self._random(self._rows, indexer.num_heads, indexer.head_dim),
            self._random(self._rows, indexer.head_dim),
            self._random(self._rows, indexer.num_heads).float(),
        )
        self._last_choice = torch.zeros(indexer.top_k, dtype=torch.int32, device=self.device)

    def check(self, out: torch.Tensor) -> None:
        self._expected = None  # each backend may settle near ties in its own way
        super().check(out)

    def _run_layer(self, layer: int, tokens: int, **options: torch.Tensor) -> torch.Tensor:
        query, key, weights = (each[:tokens] for each in self._inputs)
        indices = select_tokens(query, key, weights, layer=layer, top_k=len(self._last_choice))
        if layer == self.copies - 1 and tokens >= self.tokens:
            self._last_choice.copy_(indices[self.tokens - 1])
        return super()._run_layer(layer, tokens, indices=indices)

    def _expect(self) -> tuple[list[int], torch.Tensor]:
        """The last token's attention over its choice, once that is known to be a best one."""
        request, (new, length) = len(self.requests) - 1, self.requests[-1]
        rows, stored = slice(self.tokens - new, self.tokens), self.cache.kv[self.copies - 1]
        assert stored.index_keys is not None
        pages = self.table[request, : self.page_counts[request]].tolist()
        query, own, weights = (each[rows].double() for each in self._inputs)
        keys = torch.cat([stored.index_keys[pages].flatten(0, 1)[: length - new].double(), own])
        scores = (keys @ query[-1].T).relu() @ weights[-1]
        best = scores.topk(min(len(self._last_choice), length)).values
        chosen = self._last_choice[(self._last_choice >= 0) & (self._last_choice < length)].unique()
        least = best[-1] - _NEAR_TIE * scores.std(correction=0)
        if len(chosen) != len(best) or scores[chosen].min() < least:
            raise VerificationError("its indexer did not choose the best tokens")
        keys, values = (each[chosen] for each in self._context(request, rows))
        return [rows.stop - 1], self._exact([rows.stop - 1], keys, values)
