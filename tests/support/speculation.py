"""Speculative steps on the toy engine, queued with no read from the device and judged later."""

import random

import torch

from attnreg import Batch, TokenInput
from tests.support.toy import WIDTH, Engine


def random_tree(rng, size):
    """Bushy or deep, and now and then with several roots."""
    reach = rng.choice([1, 2, 3, size + 1])
    return [rng.randint(max(-1, node - reach), node - 1) for node in range(size)]


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


def scheduled(engine, names, rounds, seed=0, *, lag, uniform=False):
    """Random rounds of verifying. The host's lengths count the last `lag` rounds' rejected drafts.

    Each is a batch, its input, the accepted nodes, and each token's history. All are on the
    device already, so that running them needs no transfer.
    """
    rng, config, steps = random.Random(seed), engine.plan.config, []
    rejected = {name: [] for name in names}
    for _ in range(rounds):
        order = rng.sample(names, rng.randint(1, len(names)))
        least = config.query_len if uniform else rng.choice([1, config.query_len])
        work = {name: rng.randint(least, config.query_len) for name in order}
        unknown = [sum(rejected[name][-lag:]) for name in order]
        batch, x, histories = engine.schedule(work)
        parents, nodes, rows = [], [], []
        for name, (history, count) in zip(order, histories, strict=True):
            tree = random_tree(rng, count) if config.tree_drafts else list(range(-1, count - 1))
            context, new = history[:-count], history[-count:]
            rows += [(torch.cat([context, new[path_to(tree, at)]]), 1) for at in range(count)]
            parents += tree
            nodes.append(rng.randrange(count))
            kept = path_to(tree, nodes[-1])
            engine.history[name] = torch.cat([context, new[kept]])
            rejected[name].append(count - len(kept))
        batch.computed_lens = [sum(each) for each in zip(batch.computed_lens, unknown, strict=True)]
        batch.page_table, batch.rows = engine._resident_table(work), batch.state_slots
        batch.rejected = torch.tensor(unknown, device=engine.device)
        if config.tree_drafts:
            batch.parents = rng.choice([parents, torch.tensor(parents, device=engine.device)])
        steps.append(
            (batch, x, rng.choice([nodes, torch.tensor(nodes, device=engine.device)]), rows)
        )
    return steps


def queue(engine, steps):
    results = []
    for batch, x, nodes, _ in steps:
        results.append(engine.runner.run(step := engine.runner.prepare(batch), x=x).clone())
        if engine.plan.config.tree_drafts:
            engine.runner.accept(step, nodes)
    return results


def judge(engine, steps, results):
    engine.runner.synchronize()
    for (*_, rows), out in zip(steps, results, strict=True):
        engine.expect(out, rows)


def speculate(engine, rounds=6, seed=0, uniform=False):
    engine.step({"a": 7, "b": 1, "c": 4})
    steps = scheduled(engine, list("abc"), rounds, seed, lag=3, uniform=uniform)
    judge(engine, steps, queue(engine, steps))


def drafter(layers, loop, runner=None, **options):
    """An engine whose model's output is its next input."""
    inputs = {"x": TokenInput(getattr(torch, options.get("dtype", "float32")), (WIDTH,))}
    runner = {"loop": loop, "inputs": inputs, **(runner or {})}
    return Engine(layers, wrap=_as_dict, runner=runner, **options)


def _as_dict(model):
    return lambda positions, x, **variant: {"x": model(positions, x, **variant)}


def prefill(engine, work):
    batch, x, _ = engine.schedule(work)
    engine.runner.run(batch, x=x)


def check_loop(engine, names, passes, rejected=0, table="rows"):
    """Run the loop once. The host believes in `rejected` more tokens than there are."""
    batch, x, _ = engine.schedule(dict.fromkeys(names, passes + rejected), table)
    first, contexts = x[:: passes + rejected], batch.computed_lens
    batch = Batch(
        [1] * len(names),
        [length + rejected for length in contexts],
        batch.page_table,
        batch.state_slots,
        rows=batch.rows,
        rejected=torch.full((len(names),), rejected, device=engine.device) if rejected else None,
    )
    out = engine.runner.run_loop(batch, x=first)["x"]
    assert out.shape == (len(names), passes, WIDTH)
    for name, context, own in zip(names, contexts, out, strict=True):
        engine.history[name] = torch.cat([engine.history[name][: context + 1], own[:-1].cpu()])
        engine.expect(own, [(engine.history[name], passes)])
    engine.runner.synchronize()
