"""The workloads whose layers make other calls than a plain `attnreg.attention`."""

from dataclasses import replace

import numpy as np
import torch

import attnreg
from attnreg.kit._oracle import exact_attention
from tests.benchmarks.workload import Workload


def workload_for(shape, copies=None):
    if shape.spec.indexer:
        return Sparse(shape, copies)
    if shape.parents:
        return Trees(shape, copies)
    is_latent_prompt = shape.spec.latent and not shape.is_decode
    return (LatentPrompts if is_latent_prompt else Workload)(shape, copies)


class LatentPrompts(Workload):
    """The model's own heads and up-projection, so our time includes expanding the latents."""

    def __init__(self, shape, copies):
        super().__init__(shape, copies)
        spec, rank = self.spec, self.spec.latent.rank
        plain = spec.head_dim - spec.latent.rope_dim
        self._heads = self._random(len(self.query), spec.num_heads, spec.head_dim)
        self._up = self._random(spec.num_heads * 2 * plain, rank) / rank**0.5
        to_key, self._to_value = self._up.view(spec.num_heads, 2, plain, rank).double().unbind(1)
        # The oracle takes the absorbed form.
        absorbed = torch.einsum("thd,hdr->thr", self._heads[..., :plain].double(), to_key)
        self.query = torch.cat([absorbed, self._heads[..., plain:]], -1)

    def _run_layer(self, layer, tokens):
        heads, latents = self._heads[:tokens], self.key[:tokens, 0]
        return attnreg.latent_attention(heads, latents, self._up, layer=layer)

    def _expect(self):
        rows, latents = super()._expect()
        return rows, torch.einsum("thr,hdr->thd", latents, self._to_value)


class Trees(Workload):
    """Every request brings the same tree of drafts."""

    def __init__(self, shape, copies):
        super().__init__(shape, copies)
        self.batch = replace(self.batch, parents=np.tile(shape.parents, len(shape.requests)))

    def plan(self, backend=None, **options):
        return super().plan(backend, tree_drafts=True, **options)

    def _expect(self):
        """The last request's nodes, each as a decode after the context and its ancestors."""
        rows = range(self.tokens - len(self.shape.parents), self.tokens)
        context = self._context(len(self.requests) - 1, slice(rows.start, rows.stop))
        outputs = []
        for row, seen in zip(rows, self.shape.mask(len(context[0])), strict=True):
            keys, values = (each[torch.from_numpy(seen)] for each in context)
            outputs.append(exact_attention(self.spec, self.query[row, None], keys, values, None))
        return [*rows], torch.cat(outputs)


class Sparse(Workload):
    """A decode of the indexer, and then of attention over the tokens that it chose."""

    def __init__(self, shape, copies):
        super().__init__(shape, copies)
        indexer, rows = self.spec.indexer, len(self.query)
        for kv in self.cache.kv.values():
            kv.index_keys.normal_(generator=self._generator)
        self._inputs = (
            self._random(rows, indexer.num_heads, indexer.head_dim),
            self._random(rows, indexer.head_dim),
            self._random(rows, indexer.num_heads).float(),
        )
        self._chosen = self.on_device(np.zeros((self.tokens, indexer.top_k)))

    def _run_layer(self, layer, tokens):
        inputs = (each[:tokens] for each in self._inputs)
        indices = attnreg.select_tokens(*inputs, layer=layer, top_k=self.spec.indexer.top_k)
        if layer == self.copies - 1 and tokens >= self.tokens:
            self._chosen.copy_(indices[: self.tokens])
        query, key, value = (each[:tokens] for each in (self.query, self.key, self.value))
        return attnreg.attention(query, key, value, layer=layer, indices=indices)

    def check(self, out):
        self._expected = None  # rounding may settle near ties in another way each time
        super().check(out)

    def _expect(self):
        """Attention over the last request's choice, once that is known to be a best one."""
        row, top_k = self.tokens - 1, self.spec.indexer.top_k
        query, key, weights = (each[row].double() for each in self._inputs)
        pages = self.table[row, : self.page_counts[row]].tolist()
        earlier = self.last_cache.index_keys[pages].flatten(0, 1)[: self.seq_lens[row] - 1]
        scores = (torch.cat([earlier, key[None]]) @ query.T).relu() @ weights
        chosen, least = self._chosen[row].unique(), scores.topk(top_k).values[-1]
        assert len(chosen) == top_k, "the indexer chose a token twice"
        assert scores[chosen].min() >= least - 0.01 * scores.std(), "the indexer chose a poor token"
        keys, values = (each[chosen] for each in self._context(row, slice(row, row + 1)))
        return [row], exact_attention(self.spec, self.query[row, None], keys, values, None)
