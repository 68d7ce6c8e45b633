"""Paged attention on torch's FlexAttention, which reads the cache in place.

The cache is one long sequence, and its pages are FlexAttention's blocks. Each token is an entry of
the batch, with a list of the pages that it sees, so a prefill and a decode are the same call.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from attnreg import (
    AttentionBackend,
    AttentionCall,
    AttentionSpec,
    BackendContext,
    ConfigError,
    Step,
    opaque,
)
from attnreg_backends.flex_sizes import PAGE, sizes

_KERNEL = {"FORCE_USE_FLEX_ATTENTION": True, "BLOCK_M": 16, "BLOCK_N": PAGE, "num_stages": 2}


class Reach(NamedTuple):
    """What each token sees."""

    pages: torch.Tensor  # [tokens, width], oldest first
    counts: torch.Tensor  # [tokens]: how many of those
    oldest: torch.Tensor  # [tokens]: the slot of its first key
    newest: torch.Tensor  # [tokens]: the slot of its own


class FlexBackend(AttentionBackend[None]):
    """Takes a step in rounds of one fixed size, so that warm-up compiles all there is."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        spec, device = self.spec, context.driver.device
        self._round, tokens, width = sizes(context.config, spec)
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=device)
        self._reach = Reach(zeros(tokens, width), zeros(tokens), zeros(tokens), zeros(tokens))
        # The query heads that share a KV head stand where FlexAttention expects tokens.
        shape = (self._round, spec.num_kv_heads, spec.num_heads // spec.num_kv_heads, spec.head_dim)
        self._query = zeros(shape, dtype=getattr(torch, context.config.dtype))

    def derive(self, metadata: None, step: Step) -> None:
        # This is inside the graph, so every graph can use the same buffers.
        newest, reach = step.device.positions, self._reach
        tokens, window = len(newest), self.spec.window or step.shape.max_seq_len
        oldest = newest - newest % window if self.spec.chunked else (newest - window + 1).relu()
        first, last = oldest // PAGE, newest // PAGE
        count = functools.partial(torch.arange, dtype=torch.int32, device=newest.device)
        request = torch.bucketize(count(tokens), step.device.query_starts[1:], right=True)
        width = min(reach.pages.shape[1], -(-step.shape.max_seq_len // PAGE))
        columns = (first[:, None] + count(width)).minimum(last[:, None])
        pages = step.page_table[request[:, None], columns]
        reach.pages[:tokens, :width] = pages
        reach.counts.zero_()[:tokens] = last - first + 1
        reach.oldest[:tokens] = pages[:, 0] * PAGE + oldest % PAGE
        reach.newest[:tokens] = pages[:, -1] * PAGE + newest % PAGE

    def attend(self, metadata: None, step: Step, call: AttentionCall) -> None:
        cache, size = (call.cache.keys, call.cache.values), self._round
        if not call.query.is_cpu and cache[0].numel() >= 2**31:
            raise ConfigError("flex indexes a layer's keys in 32 bits; allocate fewer pages")
        for start in range(0, len(call.query), size):
            query, out = call.query[start : start + size], call.out[start : start + size]
            self._query.flatten(1, 2)[: len(query)] = query
            reach = Reach(*(each[start : start + size] for each in self._reach))
            # A recorded graph cannot see into compiled code, so it keeps this as one call.
            opaque(_attend, self._query, *cache, reach, self.spec, out)


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    reach: Reach,
    spec: AttentionSpec,
    out: torch.Tensor,
) -> None:
    (pages, counts, oldest, newest), cap = reach, spec.soft_cap or 0.0

    def capped(score: Any, token: Any, head: Any, row: Any, slot: Any) -> Any:
        return cap * torch.tanh(score / cap)

    def sees(token: Any, head: Any, row: Any, slot: Any) -> Any:
        """Of the pages that a token lists, only the first and the last are partly hidden."""
        first, last = oldest[token], newest[token]
        too_old = (slot // PAGE == first // PAGE) & (slot < first)
        too_new = (slot // PAGE == last // PAGE) & (slot > last)
        return ~(too_old | too_new)

    def sees_gathered(token: Any, head: Any, row: Any, key: Any) -> Any:
        return (key // PAGE < counts[token]) & sees(token, head, row, slots[token, key])

    if query.is_cpu:
        # Unfused, FlexAttention ignores the lists and reads every key, so it gets only the listed.
        width = 1 << int(counts.max() - 1).bit_length()  # few sizes, as each is traced anew
        own = pages.gather(1, torch.arange(width).minimum(counts[:, None] - 1).relu())
        slots = (own[..., None].long() * PAGE + torch.arange(PAGE)).flatten(1)
        keys, values = (each.flatten(0, 1)[slots].transpose(1, 2) for each in (keys, values))
    else:
        keys, values = (each.flatten(0, 1).transpose(0, 1)[None] for each in (keys, values))
    mask = BlockMask.from_kv_blocks(
        counts[:, None, None],
        pages[:, None, None],
        BLOCK_SIZE=(-(-query.shape[2] // 16) * 16, PAGE),
        mask_mod=sees_gathered if query.is_cpu else sees,
        seq_lengths=(query.shape[2], keys.shape[2]),
        compute_q_blocks=False,
    )
    # Dynamo would compile again under other modes, and by default allows a process eight shapes.
    with (
        torch.inference_mode(),
        torch.autocast(query.device.type, enabled=False),
        torch._dynamo.config.patch(recompile_limit=2**16, accumulated_recompile_limit=2**16),
    ):
        flex = _compiled("eager" if query.is_cpu else "inductor")
        result = flex(
            query,
            keys,
            values,
            capped if cap else None,
            mask,
            spec.softmax_scale,
            kernel_options=_KERNEL,
        )
        out.copy_(result[: len(out)].flatten(1, 2))


@functools.cache
def _compiled(compiler: str) -> Any:
    return torch.compile(flex_attention, backend=compiler, fullgraph=True, dynamic=False)
