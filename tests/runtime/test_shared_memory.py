"""Cache tensors may interleave, and groups may share a pool. No other overlap is let through."""

import pytest
import torch

from attnreg import Batch, Cache, ConfigError, KVCache, StepError
from tests.support.toy import FULL, SLIDING, STATE, WIDTH, Engine

PAGES, PAGE = 80, (4, 2, 16)


def memory(parts, device="cpu"):
    """Views that interleave page by page."""
    return torch.zeros(PAGES, parts, *PAGE, device=device).unbind(1)


def start(layers, kv, state=(), start=Engine):
    cache = Cache({layer: KVCache(*each) for layer, each in kv.items()}, dict(state))
    return start(layers, runner={"cache": cache})


def test_views_that_interleave_are_sound():
    a, b, c, d = memory(4)
    start([FULL, FULL], {0: (a, b), 1: (c, d)}).step({"a": 9, "b": 3})


@pytest.mark.parametrize(
    ("views", "cause"),
    [
        (lambda a, b, c, d: [(a[:-1], a[1:]), (c[1:], d[1:])], "keys and .*values have some"),
        (lambda a, b, c, d: [(a[:-1], b[:-1]), (a[1:], b[1:])], r"kv\[0\].* and .*kv\[1\]"),
        (lambda a, b, c, d: [(a, b), (c, a)], "the same memory"),
        (lambda a, b, c, d: [(a[:1].expand_as(a), b), (c, d)], "overlaps itself"),
        (lambda a, b, c, d: [(a, b[:, :, :1].expand_as(b)), (c, d)], "overlaps itself"),
    ],
)
def test_an_overlap_within_a_group_is_refused(views, cause):
    with pytest.raises(ConfigError, match=cause):
        start([FULL, FULL], dict(enumerate(views(*memory(4)))))


def test_groups_that_overlap_out_of_step_are_refused():
    a, b = memory(2)
    with pytest.raises(ConfigError, match="only page for page"):
        start([FULL, SLIDING], {0: (a[:-1], b[:-1]), 1: (a[1:], b[1:])})


def check_a_pool(engine, form):
    runner, x = engine.runner, torch.randn(7, WIDTH).to(engine.device)
    tables = {0: form([[0, 1]]), 1: form([[2, 3]])}
    runner.verify()
    engine.expect(runner.run(Batch([6], [0], tables, [2]), x=x[:6]), [(x[:6], 6)])
    engine.expect(runner.run(Batch([1], [6], tables, [2]), x=x[6:]), [(x, 1)])
    with pytest.raises(StepError, match="another group writes"):  # noqa: PT012
        runner.run(Batch([6], [0], form([[0, 1]]), [1]), x=x[:6])
        runner.synchronize()


def pooled(second, start_engine=Engine, device="cpu"):
    a, b = memory(2, device)
    if second is STATE:
        return start([FULL, STATE], {0: (a, b)}, {1: [a[:, 0, 0]]}, start_engine)
    return start([FULL, second], {0: (a, b), 1: (a, b)}, start=start_engine)


@pytest.mark.parametrize("form", [list, torch.tensor], ids=["lists", "tensor"])
@pytest.mark.parametrize("second", [SLIDING, STATE], ids=["window", "state"])
def test_groups_share_a_pool_while_their_ids_differ(second, form):
    check_a_pool(pooled(second), form)


def test_a_state_slot_may_not_be_a_pooled_groups_scratch_page():
    engine = pooled(STATE)
    slot = PAGES - engine.plan.scratch_pages
    with pytest.raises(StepError, match="state_slots"):
        engine.runner.prepare(Batch([1], [0], [[0]], [slot]))
    with pytest.raises(StepError, match=r"targets\[0\] is .* outside"):
        engine.runner.copy_state([0], [slot])
    (state,) = engine.cache.state[1]
    state[slot] = 1
    engine.runner.copy_state(torch.tensor([slot]), torch.tensor([0]))  # so it is padding
    assert not state[0].any()


def test_verify_leaves_the_entries_of_another_model_alone():
    a, b, *others = memory(4)
    state = torch.ones(4, WIDTH)
    engine = start([FULL], {0: (a, b), 1: [each.fill_(1) for each in others]}, {1: [state]})
    engine.runner.verify()
    assert all(each.all() for each in (*others, state))
