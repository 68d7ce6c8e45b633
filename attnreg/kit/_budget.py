"""How large a case's steps may be, by what runs them."""

import math
from dataclasses import dataclass, replace

from attnreg._specs.layers import Spec, StateSpec
from attnreg.kit._batches import BatchSpec, Limits, Request
from attnreg.kit._workloads import Geometry, Workload


@dataclass(frozen=True)
class Budget:
    """Bounds on one step.

    Attributes:
        limits: Just past the sizes at which kernels tend to overflow.
        own_limits: The most to which a caller's config can raise those.
        elements: Of the keys, or the states, that its requests list.
        products: Multiplications of a query by a key, or of a token by a state.
        scan_tokens: For a recurrence, whose oracle takes them one at a time.
    """

    limits: Limits
    own_limits: Limits
    elements: float
    products: float
    scan_tokens: int
    on_cpu: bool = True
    is_interpreted: bool = False

    @property
    def note(self) -> str:
        return " (cut down for the interpreter)" * self.is_interpreted

    def holds_a_few_pages(self, spec: Spec, page_size: int, share: float) -> bool:
        elements, _ = _cost(BatchSpec((Request(1, 0),) * 8), spec, page_size)
        return elements <= share * self.elements

    def fit(self, workload: Workload, spec: Spec, geometry: Geometry, share: float) -> Workload:
        """The workload, with each step scaled down to a `share` of the elements and products."""
        own = replace(self, elements=share * self.elements, products=share * self.products)
        fitted = workload.map(lambda batch: own._fit(batch, spec, geometry))
        if not self.is_interpreted:
            return fitted
        is_sweep = len(fitted.rounds) > 200
        rounds = fitted.rounds[:: 7 if is_sweep else 1]
        return replace(fitted, rounds=rounds, repeats=False)

    def _fit(self, batch: BatchSpec, spec: Spec, g: Geometry) -> BatchSpec:
        limits, query_len = g.limits, g.query_len
        if g.is_scan:
            limits = limits._replace(max_tokens=min(limits.max_tokens, self.scan_tokens))
        while True:
            batch = batch.within(limits, query_len)
            elements, products = _cost(batch, spec, g.page_size)
            requests, tokens = len(batch.requests), sum(batch.query_lens)
            if elements <= self.elements and products <= self.products:
                return batch
            if elements <= self.elements and tokens > 2 * requests * query_len:
                limits = limits._replace(max_tokens=tokens * 3 // 4)
            elif batch.longest > 2 * max(g.edge, 32) and not isinstance(spec, StateSpec):
                limits = limits._replace(max_seq_len=batch.longest * 3 // 4)
            elif requests > 2:
                limits = limits._replace(max_seqs=requests * 3 // 4)
            else:
                return batch


def _cost(batch: BatchSpec, spec: Spec, page_size: int) -> tuple[int, int]:
    if isinstance(spec, StateSpec):
        state = sum(math.prod(tensor.shape) for tensor in spec.tensors)
        # A step of the oracle makes several passes over the state, and none is a matrix product.
        return state * len(batch.requests), 64 * state * sum(batch.query_lens)
    slots = sum(-(-each.total // page_size) * page_size for each in batch.requests)
    seen = (
        min(each.computed + each.query // 2, spec.window or math.inf) for each in batch.requests
    )
    pairs = sum(query * int(keys) for query, keys in zip(batch.query_lens, seen, strict=True))
    return slots * spec.cache_heads * spec.key_dim, pairs * spec.num_heads * spec.key_dim


_LONGEST = 2**17 + 70
ACCELERATOR = Budget(
    limits=Limits(1100, 8300, _LONGEST),
    own_limits=Limits(4096, 32768, 2**20 + 70),
    elements=2e8,
    products=2e11,
    scan_tokens=2100,
    on_cpu=False,
)
CPU = Budget(
    limits=Limits(1100, 4200, _LONGEST),
    own_limits=Limits(2100, 8300, _LONGEST),
    elements=1.8e7,
    products=2.4e9,
    scan_tokens=2100,
)
INTERPRETER = replace(
    CPU,
    limits=Limits(10, 200, 400),
    own_limits=Limits(10, 200, 400),
    is_interpreted=True,
)
