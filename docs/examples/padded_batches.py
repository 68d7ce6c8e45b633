"""An engine that pads its batches, builds their tensors and captures its graphs, as vLLM does.

attnreg only runs the attention backend, which reads the engine's page table where it lies.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from recording import new_pool, record
from tiny_transformer import DEVICE, DTYPE, HEAD_DIM, KV_HEADS, LAYERS, VOCAB, Transformer

import attnreg

MAX_SEQS, MAX_TOKENS, PAGE_SIZE, PAGES_EACH = 4, 64, 16, 2
NUM_PAGES, NULL_PAGE = 9, 0  # no request is ever given the null page
DECODE_SIZES = (4, 2)


@dataclass
class Request:
    token_ids: list[int]
    pages: list[int]
    computed: int = 0

    def slot(self, position):
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def fill(buffer, values, padding):
    buffer.fill_(padding)
    buffer[: len(values)] = torch.tensor(values)


class Engine:
    """Decodes replay a graph. Other steps run eagerly."""

    def __init__(self, model, attention):
        self.model, self.attention = model, attention
        shape = (len(LAYERS), NUM_PAGES, 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        kv = torch.zeros(shape, dtype=DTYPE, device=DEVICE)
        self.caches = [attnreg.KVCache(*layer.unbind(1)) for layer in kv]

        # Graphs freeze addresses, so each of these is allocated once and updated in place.
        by_token = torch.zeros(3, MAX_TOKENS, dtype=torch.int64, device=DEVICE)
        self.token_ids, self.positions, self.slot_mapping = by_token
        self.seq_lens = torch.zeros(MAX_SEQS, dtype=torch.int32, device=DEVICE)
        self.page_table = torch.zeros(MAX_SEQS, PAGES_EACH, dtype=torch.int32, device=DEVICE)

        self.graphs, pool = {}, new_pool()
        for size in DECODE_SIZES:
            attention.load(self.lay_out([], size, decode=True), captured=True)
            self.graphs[size] = record(lambda size=size: self.forward(size), pool)

    def lay_out(self, requests, size, decode):
        """Write a step into the buffers, padded to `size` tokens."""
        new = [(each, at) for each in requests for at in range(each.computed, len(each.token_ids))]
        seq_lens = [len(each.token_ids) for each in requests]
        fill(self.token_ids, [each.token_ids[at] for each, at in new], padding=0)
        fill(self.positions, [at for _, at in new], padding=0)
        fill(self.slot_mapping, [each.slot(at) for each, at in new], padding=-1)
        fill(self.seq_lens, seq_lens, padding=0)
        for row, each in zip(self.page_table, requests, strict=False):
            fill(row, each.pages, padding=NULL_PAGE)
        query_lens = [len(each.token_ids) - each.computed for each in requests]
        return attnreg.PaddedBatch(
            query_starts=[0, *accumulate(query_lens)],
            seq_lens=self.seq_lens,
            page_table=self.page_table,
            slot_mapping=self.slot_mapping[:size],
            decode=decode,
            host_seq_lens=seq_lens,  # only backends that plan on the host need these
        )

    def forward(self, size):
        def attend(query, key, value, layer):
            return self.attention.attention(query, key, value, self.caches[layer])

        self.attention.derive()
        return self.model(self.token_ids[:size], self.positions[:size], attend)

    def step(self, requests):
        """The logits that follow each request's last token."""
        tokens = sum(len(each.token_ids) - each.computed for each in requests)
        decode = tokens == len(requests) and all(each.computed for each in requests)
        size = min(each for each in DECODE_SIZES if each >= tokens) if decode else tokens
        batch = self.lay_out(requests, size, decode)
        self.attention.load(batch, captured=decode)  # always outside the graph
        if decode:
            graph, logits = self.graphs[size]
            graph.replay()
        else:
            logits = self.forward(size)
        print(f"{tokens} tokens: {f'the graph of {size}' if decode else 'eager'}")
        for each in requests:
            each.computed = len(each.token_ids)
        return logits[[end - 1 for end in batch.query_starts[1:]]]


torch.manual_seed(0)
model = Transformer()
config = attnreg.Config(
    mode="FULL_DECODE_ONLY",
    dtype=DTYPE,
    page_size=PAGE_SIZE,
    max_seqs=MAX_SEQS,
    max_tokens=MAX_TOKENS,
    max_seq_len=PAGES_EACH * PAGE_SIZE,
)
plan = attnreg.resolve(LAYERS, config)

first, second, third = (
    Request(torch.randint(VOCAB, [length]).tolist(), pages)
    for length, pages in ((15, [5, 8]), (1, [3, 4]), (6, [1, 2]))
)
schedule = [[first, second], [first, second, third], [third, first, second], [first], [second]]
with attnreg.GroupRuntime(plan, num_pages=NUM_PAGES, scratch_page=NULL_PAGE) as attention:
    engine = Engine(model, attention)
    for requests in schedule:
        for request, row in zip(requests, engine.step(requests), strict=True):
            model.check(request.token_ids, row[None])
            request.token_ids.append(int(row.argmax()))
assert not attention.copies_page_table
