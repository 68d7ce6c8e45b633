"""An engine in the shape of EAGLE: a drafter on the target's hidden states proposes a tree.

A step reads nothing back from the device. The host counts every step's longest path as accepted,
and the device keeps count of how many of those tokens were not.
"""

import copy

import torch
from tiny_transformer import DEVICE, DTYPE, LAYERS, MAX_SEQ_LEN, VOCAB, WIDTH, Transformer
from torch import nn

import attnreg
from attnreg import Batch

# At each depth the tree has the drafter's best few tokens, and it goes on from the first of them.
DEPTH, CHOICES = 3, 2
PARENTS = [-1] + [max(0, 1 + (d - 1) * CHOICES) for d in range(DEPTH) for _ in range(CHOICES)]
NODES, PAGE_SIZE = len(PARENTS), 16


def path_to(node):
    return [] if node < 0 else [*path_to(PARENTS[node]), node]


class Drafter(nn.Module):
    """One layer, which guesses from a hidden state and the token after it the token after that.

    In place of training, it borrows the target's weights.
    """

    def __init__(self, target):
        super().__init__()
        self.target, self.block = target, copy.deepcopy(target.blocks[0])

    def forward(self, positions, token_ids, hidden):
        embedded = self.target.tokens(token_ids) + self.target.positions(positions + 1)
        hidden = self.block(embedded + hidden / 16, attnreg.attention)
        choices = self.target.head(hidden).topk(CHOICES).indices
        return {"token_ids": choices[:, 0], "hidden": hidden, "choices": choices}


class Engine:
    """Runs one batch of prompts. Target and drafter have a cache each, under one page table."""

    def __init__(self, model, requests):
        def verify(positions, token_ids):
            hidden = model.body(token_ids, positions)
            return hidden, model.head(hidden)

        self.rows = list(range(requests))
        self.table = torch.arange(requests * MAX_SEQ_LEN // PAGE_SIZE, device=DEVICE)
        self.table = self.table.view(requests, -1)
        inputs = {"token_ids": attnreg.TokenInput(torch.int64)}
        options = {"speculative_tokens": NODES - 1, "tree_drafts": True, "ragged_sizes": []}
        self.target = self.start(LAYERS, verify, options, inputs=inputs)

        inputs = {**inputs, "hidden": attnreg.TokenInput(DTYPE, (WIDTH,))}
        loop = attnreg.Loop(passes=DEPTH - 1, feeds=["token_ids", "hidden"])
        options = {"speculative_tokens": DEPTH}
        self.drafter = self.start(LAYERS[:1], Drafter(model), options, inputs=inputs, loop=loop)

        # Each node's path from the root, filled up to the full depth with the node itself.
        paths = [path_to(node) for node in range(NODES)]
        self.depths = torch.tensor([len(path) - 1 for path in paths], device=DEVICE)
        self.paths = torch.tensor([(p + p[-1:] * DEPTH)[: DEPTH + 1] for p in paths], device=DEVICE)
        self.parents = torch.tensor(PARENTS, device=DEVICE)
        self.requests = torch.arange(requests, device=DEVICE)

    def start(self, layers, forward, options, **runner):
        limits = {"max_seqs": len(self.rows), "max_tokens": 64, "max_seq_len": MAX_SEQ_LEN}
        config = attnreg.Config(dtype=DTYPE, page_size=PAGE_SIZE, **limits, **options)
        plan = attnreg.resolve(layers, config)
        cache = attnreg.Cache.allocate(plan, self.table.numel())
        return attnreg.Runner(plan, forward, cache, **runner)

    def batch(self, tokens, **more):
        """A step of this many tokens for each request."""
        query_lens = [tokens] * len(self.rows)
        return Batch(
            query_lens, self.bounds, self.table, rows=self.rows, rejected=self.rejected, **more
        )

    def prefill(self, prompts):
        """Returns the logits of each request's first new token."""
        lengths = [len(prompt) for prompt in prompts]
        batch = Batch(lengths, [0] * len(prompts), self.table, rows=self.rows)
        token_ids = torch.tensor([token for prompt in prompts for token in prompt], device=DEVICE)
        last = torch.tensor(lengths, device=DEVICE).cumsum(0) - 1
        hidden, logits = self.target.run(batch, token_ids=token_ids)
        self.roots = logits[last].argmax(1)

        following = token_ids.roll(-1).index_put_((last,), self.roots)
        guesses = self.drafter.run(batch, token_ids=following, hidden=hidden)
        self.guess = {name: rows[last] for name, rows in guesses.items()}
        self.bounds, self.rejected = lengths, torch.zeros_like(last)
        return logits[last]

    def step(self):
        """Returns the logits along each request's accepted path, and that path's depth."""
        # Draft. The first level is known from the last step, and one replay gives the others.
        first, requests = self.guess, self.requests
        deeper = self.drafter.run_loop(
            self.batch(1), token_ids=first["token_ids"], hidden=first["hidden"]
        )
        tree = torch.cat([self.roots[:, None], first["choices"], deeper["choices"].flatten(1)], 1)

        # Verify all nodes at once.
        step = self.target.prepare(self.batch(NODES, parents=self.parents.repeat(len(requests))))
        results = self.target.run(step, token_ids=tree.flatten())
        hidden, logits = (each.unflatten(0, tree.shape) for each in results)

        # Accept the deepest node whose path has only the target's own choices.
        best = logits.argmax(2)
        is_right = (tree == best[:, self.parents]) | (self.parents < 0)
        depth, node = (is_right[:, self.paths].all(2) * self.depths).max(1)
        self.target.accept(step, node)
        path, self.roots = (requests[:, None], self.paths[node]), best[requests, node]

        # The drafter takes in that path with the target's hidden states, in place of its own.
        guesses = self.drafter.run(
            self.batch(DEPTH + 1), token_ids=best[path].flatten(), hidden=hidden[path].flatten(0, 1)
        )
        self.guess = {name: rows[requests * (DEPTH + 1) + depth] for name, rows in guesses.items()}
        self.bounds = [bound + DEPTH + 1 for bound in self.bounds]
        self.rejected = self.rejected + DEPTH - depth
        return logits[path], depth

    def close(self):
        self.target.close()
        self.drafter.close()


def main(steps=20):
    torch.manual_seed(0)
    model = Transformer()
    prompts = [torch.randint(VOCAB, [length]).tolist() for length in (15, 1, 6)]
    engine = Engine(model, len(prompts))
    first = engine.prefill(prompts)
    results = [engine.step() for _ in range(steps)]
    engine.close()

    for request, prompt in enumerate(prompts):
        accepted = [logits[request, : 1 + depth[request]] for logits, depth in results]
        logits = torch.cat([first[request, None], *accepted])
        model.check(prompt + logits[:-1].argmax(1).tolist(), logits)
        print(f"request {request}: {len(logits) - 1} tokens in {steps} steps")
    print(f"target: {engine.target.stats.steps}\ndrafter: {engine.drafter.stats.steps}")
    return engine.target.plan


if __name__ == "__main__":
    plan = main()
