"""Depth 3: an engine that keeps its KV tensor and its scheduler, and leaves graphs to a Runner."""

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
    scheduled: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


class Scheduler:
    """Continuous batching with chunked prefill. It needs no token's value, so it can run ahead."""

    def __init__(self, requests, plan, num_pages):
        self.waiting, self.running = deque(requests), []
        self.free_pages = list(range(num_pages))
        self.config, self.page_size = plan.config, plan.page_size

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
        # Steps run in order, so the next one may reuse the pages of one that is still running.
        for request in [each for each in self.running if each.scheduled == each.length]:
            self.running.remove(request)
            self.free_pages += request.pages

    def admit(self):
        while self.waiting and len(self.running) < self.config.max_seqs:
            needed = -(-self.waiting[0].length // self.page_size)
            if needed > len(self.free_pages):
                return
            self.running.append(self.waiting.popleft())
            self.running[-1].pages = [self.free_pages.pop() for _ in range(needed)]


def activation_bytes(model, tokens):
    """The memory that the largest step takes, measured before there is a cache."""
    if DEVICE != "cuda":
        return 0  # torch keeps no count of the host's memory
    zeros = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with attnreg.without_cache():
        model(zeros, zeros)
    return torch.cuda.max_memory_allocated() - before


def make_cache(model, plan):
    """One tensor for all layers, as large as the budget allows, and the pages to deal out."""
    activations = 2 * activation_bytes(model, plan.config.step_tokens)  # in graphs, and outside
    pages = (MEMORY_BUDGET - activations - plan.workspace_bytes) // plan.bytes_per_page
    shape = (len(LAYERS), pages, plan.page_size, 2, KV_HEADS, HEAD_DIM)
    kv = torch.zeros(shape, dtype=DTYPE, device=DEVICE)
    views = {layer: attnreg.KVCache(*each.unbind(2)) for layer, each in enumerate(kv)}
    return attnreg.Cache(kv=views), pages - plan.scratch_pages


def batch_of(work):
    return attnreg.Batch(
        query_lens=[span.stop - span.start for _, span in work],
        computed_lens=[span.start for _, span in work],
        page_table=[request.pages for request, _ in work],
    )


def generate(runner, scheduler):
    work = scheduler.next_step()
    step = runner.prepare(batch_of(work))
    while work:
        token_ids = [token for request, span in work for token in request.token_ids[span]]
        logits = runner.run(step, token_ids=token_ids)
        by_request = logits.split([span.stop - span.start for _, span in work])
        last_rows = torch.stack([rows[-1] for rows in by_request])  # a copy, so it lasts

        # The device is busy with this step, so now is the time for the next one's host work.
        running, work = work, scheduler.next_step()
        step = runner.prepare(batch_of(work))

        sampled = last_rows.argmax(1).tolist()  # the one place that waits for the device
        for (request, span), row, token in zip(running, last_rows, sampled, strict=True):
            if span.stop == len(request.token_ids):  # not in the middle of its prompt
                request.token_ids.append(token)
                request.logits.append(row)


torch.manual_seed(0)
model = Transformer()
config = attnreg.Config(dtype=DTYPE, max_seqs=4, max_tokens=32, max_seq_len=MAX_SEQ_LEN)
plan = attnreg.resolve(LAYERS, config)
cache, num_pages = make_cache(model, plan)

prompts = [torch.randint(VOCAB, [length]).tolist() for length in (5, 70, 1, 16, 33, 9)]
requests = [Request(prompt, len(prompt) + NEW_TOKENS - 1) for prompt in prompts]
inputs = {"token_ids": attnreg.TokenInput(torch.int64)}
with attnreg.Runner(plan, model, cache, inputs=inputs) as runner:
    generate(runner, Scheduler(requests, plan, num_pages))
print(f"{plan.groups[0].backend} on {num_pages} pages; steps: {runner.stats.steps}")

for request in requests:
    assert len(request.logits) == NEW_TOKENS
    model.check(request.token_ids[:-1], torch.stack(request.logits))
assert runner.stats.steps["FULL"] > 0
assert runner.stats.steps["NONE"] == 0
