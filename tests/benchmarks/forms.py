"""The workloads whose layers make other calls than a plain `attnreg.attention`."""

from dataclasses import replace

import numpy as np
import torch

from attnreg.bench._latent import LatentWorkload, SparseWorkload
from tests.benchmarks.workload import Workload


def workload_for(shape, copies=None):
    if shape.spec.indexer:
        return Sparse(shape, copies)
    if shape.parents:
        return Trees(shape, copies)
    is_latent_prompt = shape.spec.latent and not shape.is_decode
    return (LatentPrompts if is_latent_prompt else Workload)(shape, copies)


class LatentPrompts(Workload, LatentWorkload):
    """Our time includes expanding the latents, which the peers' does not."""


class Sparse(Workload, SparseWorkload):
    """Our time includes the indexer."""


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
            outputs.append(self._exact([row], keys, values))
        return [*rows], torch.cat(outputs)
