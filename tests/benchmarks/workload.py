"""One attention layer's batch, repeated over enough copies of the cache to defeat the L2."""

import warnings

import torch

import attnreg
from attnreg.bench._attention import AttentionWorkload
from tests.benchmarks.timing import check_close
from tests.support.toy import dense_attention

GQA = attnreg.AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
MAX_SEQ_LEN = 65_536
LEAST_LAYERS = 32  # as in Llama-3.1-8B: a step's metadata is shared by that many layers
BYTES_TO_CYCLE = 512 * 2**20


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Workload(AttentionWorkload):
    """`attnreg bench`'s workload, in full graphs and with every row of the output checked.

    `requests` are pairs of new tokens and total length.
    """

    def __init__(self, requests, spec=GQA, page_size=16, drafts=0):
        self.spec, self.page_size, self.drafts = spec, page_size, drafts
        pages = sum(-(-length // page_size) for _, length in requests)
        size = pages * page_size * spec.bytes_per_token("bfloat16")
        self.copies = min(128, max(LEAST_LAYERS, BYTES_TO_CYCLE // size))
        self._all_expected = None
        super().__init__(self.plan("triton"), tuple(requests))

    def plan(self, backend):
        config = attnreg.Config(
            backend=backend,
            mode="FULL",
            max_seqs=256,
            max_tokens=4096,
            max_seq_len=MAX_SEQ_LEN,
            page_size=self.page_size,
            speculative_tokens=self.drafts,
        )
        with warnings.catch_warnings(action="ignore", category=attnreg.AttnregWarning):
            return attnreg.resolve([self.spec] * self.copies, config)

    def time_ours(self, backend):
        """Microseconds a layer for a whole step: the metadata and the KV write are included."""
        plan = self.plan(backend)
        is_decode = (self.query_lens == plan.config.query_len).all()
        assert plan.mode.has_decode_graphs if is_decode else plan.mode == "FULL"
        return self.time(plan)

    def check(self, out, name="our output"):
        """Compare the last copy's output with float32 attention over that copy."""
        if self._all_expected is None:
            self._all_expected = torch.cat(list(self._attend_by_request()))
        check_close(name, out, self._all_expected, tolerance=1e-2)

    def _attend_by_request(self):
        start = 0
        for request, new in enumerate(self.query_lens):
            rows = slice(start, start := start + new)
            yield dense_attention(
                self.spec, self.query[rows].float(), *self._context(request, rows)
            )
