"""Capture your own graphs, with attnreg's dispatcher and the backends' hooks."""

from contextlib import closing

import torch
from recording import new_pool, record
from tiny_transformer import DEVICE, DTYPE, LAYERS, MAX_SEQ_LEN, VOCAB, Transformer

import attnreg


class Graphs:
    """A graph for each of the runtime's keys, all reading one buffer of token ids."""

    def __init__(self, model, runtime):
        self.model, self.runtime, self.graphs = model, runtime, {}
        tokens = runtime.plan.config.step_tokens
        self.token_ids = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
        pool = new_pool()
        for key in runtime.keys:
            step = runtime.prepare_capture(key)
            runtime.load(step)  # runs the backends' capture hooks
            self.graphs[key] = record(lambda step=step: self.forward(step), pool)

    def forward(self, step):
        with self.runtime.forward(step):
            return self.model(self.token_ids[: step.padded_tokens], self.runtime.positions(step))

    def run(self, batch, token_ids):
        step = self.runtime.prepare(batch)
        self.runtime.load(step)  # runs the backends' replay hooks
        self.token_ids[: step.num_tokens] = torch.tensor(token_ids)
        print(f"{step.num_tokens} tokens: {step.key or step.reason}")
        if step.key is None:
            return self.forward(step)[: step.num_tokens]
        graph, logits = self.graphs[step.key]
        graph.replay()
        return logits[: step.num_tokens]


torch.manual_seed(0)
model = Transformer()
config = attnreg.Config(
    mode="FULL_DECODE_ONLY", dtype=DTYPE, max_seqs=4, max_tokens=64, max_seq_len=MAX_SEQ_LEN
)
plan = attnreg.resolve(LAYERS, config)

requests = [torch.randint(VOCAB, [length]).tolist() for length in (15, 1, 6)]
pages = [[5, 0], [3, 4], [1, 2]]
with closing(attnreg.Runtime(plan, attnreg.Cache.allocate(plan, num_pages=6))) as runtime:
    graphs = Graphs(model, runtime)
    prefill = attnreg.Batch([len(each) for each in requests], [0, 0, 0], pages)
    graphs.run(prefill, [token for each in requests for token in each])

    for _ in range(3):
        decode = attnreg.Batch([1, 1, 1], [len(each) for each in requests], pages)
        token_ids = torch.randint(VOCAB, [3]).tolist()
        logits = graphs.run(decode, token_ids)
        for request, token, row in zip(requests, token_ids, logits, strict=True):
            request.append(token)
            model.check(request, row[None])
