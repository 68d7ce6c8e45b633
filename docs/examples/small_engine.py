"""An engine that keeps its KV tensor, page table and scheduler, and leaves graphs to a Runner."""

from collections import deque
from dataclasses import dataclass, field

import torch
from tiny_transformer import (
    DEVICE,
    DTYPE,
    HEAD_DIM,
    KV_HEADS,
    LAYERS,
    MAX_SEQ_LEN,
    VOCAB,
    Transformer,
)

import attnreg

MEMORY_BUDGET = 256 * 2**20
NEW_TOKENS = 8


@dataclass(eq=False)
class Request:
    token_ids: list[int]
    length: int  # the tokens to run: the prompt, and each new one but the last
    temperature: float
    scheduled: int = 0
    row: int = -1  # in the page table
    pages: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


class Scheduler:
    """Continuous batching with chunked prefill. It needs no token's value, so it can run ahead."""

    def __init__(self, requests, plan, num_pages):
        self.waiting, self.running = deque(requests), []
        self.config, self.page_size = plan.config, plan.page_size
        self.free_pages, self.free_rows = list(range(num_pages)), list(range(plan.config.max_seqs))
        shape = (len(self.free_rows), -(-MAX_SEQ_LEN // plan.page_size))
        self.page_table = torch.zeros(shape, dtype=torch.int32, device=DEVICE)

    def next_step(self):
        """Each request that is in the step, with the range of its tokens."""
        self.retire()
        self.admit()
        work, room = [], self.config.step_tokens
        for request in self.running:
            start = request.scheduled
            if count := min(max(len(request.token_ids) - start, 1), room):
                work.append((request, slice(start, start + count)))
                request.scheduled += count
                room -= count
        return work

    def retire(self):
        # Steps run in order, so the next one may reuse the pages and rows of a running one.
        for request in [each for each in self.running if each.scheduled == each.length]:
            self.running.remove(request)
            self.free_pages += request.pages
            self.free_rows.append(request.row)

    def admit(self):
        while self.waiting and self.free_rows:
            needed = -(-self.waiting[0].length // self.page_size)
            if needed > len(self.free_pages):
                return
            self.running.append(request := self.waiting.popleft())
            request.row = self.free_rows.pop()
            request.pages = [self.free_pages.pop() for _ in range(needed)]
            # The table stays on the device, and this is all that is ever sent to it.
            pages = torch.tensor(request.pages, dtype=torch.int32)
            self.page_table[request.row, :needed].copy_(pages, non_blocking=True)

    def batch_of(self, work):
        return attnreg.Batch(
            query_lens=[span.stop - span.start for _, span in work],
            computed_lens=[span.start for _, span in work],
            page_table=self.page_table,
            rows=[request.row for request, _ in work],
        )


def forward(positions, token_ids, temperature):
    """All that the graphs hold: the model, its head on each request's last token, and sampling."""
    logits = model.head(attnreg.last_tokens(model.body(token_ids, positions)))
    gumbel = -torch.empty_like(logits, dtype=torch.float32).exponential_().clamp(min=1e-10).log()
    sampled = (logits + temperature[:, None] * gumbel).argmax(1)
    return attnreg.per_request(sampled), attnreg.per_request(logits)


def make_cache(plan, stats):
    """One tensor for all layers, as large as the budget allows, and the pages to deal out."""
    used = plan.workspace_bytes + plan.metadata_bytes + stats.graph_pool_bytes + stats.buffer_bytes
    pages = (MEMORY_BUDGET - used) // plan.bytes_per_page
    shape = (len(LAYERS), pages, plan.page_size, 2, KV_HEADS, HEAD_DIM)
    kv = torch.zeros(shape, dtype=DTYPE, device=DEVICE)
    views = {layer: attnreg.KVCache(*each.unbind(2)) for layer, each in enumerate(kv)}
    return attnreg.Cache(kv=views), pages - plan.scratch_pages


def generate(runner, scheduler):
    work = scheduler.next_step()
    step = runner.prepare(scheduler.batch_of(work))
    while work:
        sampled, logits = runner.run(
            step,
            token_ids=[token for request, span in work for token in request.token_ids[span]],
            temperature=[request.temperature for request, _ in work],
        )

        # The device is busy with this step, so now is the time for the next one's host work.
        running, work = work, scheduler.next_step()
        step = runner.prepare(scheduler.batch_of(work))

        tokens = sampled.tolist()  # the one place that waits for the device
        for (request, span), row, token in zip(running, logits, tokens, strict=True):
            if span.stop == len(request.token_ids):  # not in the middle of its prompt
                request.token_ids.append(token)
                request.logits.append(row.clone())  # the next step overwrites it


torch.manual_seed(0)
model = Transformer()
config = attnreg.Config(dtype=DTYPE, max_seqs=4, max_tokens=32, max_seq_len=MAX_SEQ_LEN)
plan = attnreg.resolve(LAYERS, config)
inputs = {
    "token_ids": attnreg.TokenInput(torch.int64),
    "temperature": attnreg.RequestInput(torch.float32),
}
requests = [
    Request(torch.randint(VOCAB, [length]).tolist(), length + NEW_TOKENS - 1, temperature)
    for length, temperature in ((5, 0), (70, 1), (1, 0), (16, 0.7), (33, 0), (9, 1))
]

# The graphs take as much memory over a cache of one page as over any other.
with attnreg.Runner(plan, forward, attnreg.Cache.allocate(plan, 1), inputs=inputs) as runner:
    cache, num_pages = make_cache(plan, runner.stats)
    runner.recapture(cache)
    generate(runner, Scheduler(requests, plan, num_pages))
print(f"{plan.groups[0].backend} on {num_pages} pages; steps: {runner.stats.steps}")

for request in requests:
    model.check(request.token_ids[:-1], logits := torch.stack(request.logits))
    is_greedy = request.token_ids[-NEW_TOKENS:] == logits.argmax(1).tolist()
    assert is_greedy == (request.temperature == 0)
assert runner.stats.steps["FULL"] > 0
assert runner.stats.steps["NONE"] == 0
