"""The loop, around a make-believe model that sees only what the pages hold."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnreg import AttentionSpec, Config, resolve
from attnreg._metadata.lengths import LengthChecker
from attnreg.hf._drafts import draft
from attnreg.hf._job import Job
from attnreg.hf._scheduler import Scheduler
from tests.support.plugins import make_plugin, registry_of

VOCAB = 5
REGISTRY = registry_of(make_plugin("any"))


def next_token(context):
    """Mostly periodic, so that some drafts are right, and swayed by every token."""
    return int(context[-1] + 1 + (sum(context) % 7 == 0)) % VOCAB


def continuation(prompt, new, end_tokens):
    tokens = list(prompt)
    for _ in range(new):
        tokens.append(next_token(tokens))
        if tokens[-1] in end_tokens:
            break
    return tokens[len(prompt) :]


def step(batch, token_ids, cache, config):
    LengthChecker(config).check(batch.query_lens, batch.computed_lens)
    table = batch.page_table.numpy()[batch.rows]
    requests = np.arange(len(table)).repeat(batch.query_lens)
    spans = zip(batch.computed_lens, batch.query_lens, strict=True)
    positions = np.concatenate([np.arange(start, start + count) for start, count in spans])
    page, offset = np.divmod(positions, config.page_size)
    cache[table[requests, page], offset] = token_ids
    contexts = zip(requests, positions, strict=True)
    return np.array([next_token(cache[table[r]].ravel()[: p + 1]) for r, p in contexts])


def speculate(turn, cache, config):
    batch, last, rounds, width = turn.batch, turn.token_ids, [], config.query_len
    LengthChecker(config).check(batch.query_lens, batch.computed_lens + (turn.steps - 1) * width)
    for _ in range(turn.steps):
        given = (last[:, None] + np.arange(width)) % VOCAB
        sampled = step(batch, given.ravel(), cache, config).reshape(given.shape)
        accepted = (sampled[:, :-1] == given[:, 1:]).cumprod(1).sum(1)
        last = sampled[np.arange(len(last)), accepted]
        batch.computed_lens += 1 + accepted
        rounds.append((given[:, 1:], sampled))
    return [np.stack(each, 1) for each in zip(*rounds, strict=True)]


def run(scheduler, config, num_pages):
    cache = np.full((num_pages, config.page_size), -1)
    while turn := scheduler.next_turn():
        if turn.needs_drafts:
            drafts, sampled = speculate(turn, cache, config)
            scheduler.accept(turn._replace(drafts=drafts), sampled)
            continue
        sampled = [step(turn.batch, turn.token_ids, cache, config)]
        for _ in range(1, turn.steps):
            turn.batch.computed_lens += 1
            sampled.append(step(turn.batch, sampled[-1], cache, config))
        sampled = np.stack(sampled, axis=1)
        if turn.slots.size:
            scheduler.accept(turn, sampled if turn.rows is None else sampled[turn.rows])
    return scheduler.results


tokens = st.integers(0, VOCAB - 1)


@settings(max_examples=200)
@given(
    prompts=st.lists(st.lists(tokens, min_size=1, max_size=12), min_size=1, max_size=6),
    new=st.integers(0, 12),
    end_tokens=st.sets(tokens, max_size=2),
    drafts=st.integers(0, 3),
    drafter=st.sampled_from(["short", "filled", "model"]),
    max_seqs=st.integers(1, 4),
    page_size=st.sampled_from([1, 4]),
    spare=st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(0, 12)),
)
def test_any_limits_give_each_prompt_its_own_continuation(
    prompts, new, end_tokens, drafts, drafter, max_seqs, page_size, spare
):
    job = Job.of(prompts, new, VOCAB)
    config = Config(
        device="h100",
        speculative_tokens=drafts,
        ragged_sizes=None if drafter == "short" else (),
        max_seqs=max_seqs,
        max_tokens=1 + drafts + spare[0],
        max_seq_len=max(job.lengths) + spare[1],
        page_size=page_size,
    )
    layers = [AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=8)]
    plan = resolve(layers, config, registry=REGISTRY)
    num_pages = -(-max(job.lengths) // page_size) + spare[2]
    scheduler = Scheduler(job, plan, num_pages, end_tokens, torch.device("cpu"), drafter == "model")
    results = run(scheduler, config, num_pages)
    assert results == [continuation(prompt, new, end_tokens) for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 2, 7, 7, 7, 9, 2, 8, 1, 2], [7, 7, 7]),  # the longer match beats the later one
        ([1, 5, 5, 5, 1, 6, 6, 6, 0, 1], [6, 6, 6]),
        ([7, 7, 7, 7, 7, 7, 7], [7, 7, 7]),  # a later match would have less after it
        ([1, 2, 1], [2, 1]),
        ([1, 2, 3], []),
        ([4], []),
    ],
)
def test_drafts_follow_the_best_match(text, expected):
    assert draft(np.array(text), 3).tolist() == expected
