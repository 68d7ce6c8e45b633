"""A step that takes back more tokens than its state can give is refused."""

import pytest
import torch

from attnreg import AttnregWarning, Batch, Cache, Loop, StepError
from tests.support import recurrent
from tests.support.speculation import drafter
from tests.support.toy import FULL, STATE, WIDTH, Engine, plan_for


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("accepted", [0, 1])
def test_rejected_drafts_are_refused(drafts, accepted):
    engine = Engine([FULL, STATE], speculative_tokens=drafts)
    engine.step({"a": 2, "b": 2})
    engine.step({"a": 3, "b": 3})
    before, pages, slots = engine.snapshot(), engine.pages.values(), engine.slots.values()
    batch = Batch([1, 1], [5, 3 + accepted], list(pages), list(slots))
    with pytest.raises(StepError, match=r"computed_lens\[1\] is .* taken in 5 .* rejected drafts"):
        engine.runner.run(batch, x=torch.ones(2, WIDTH))
    torch.testing.assert_close(engine.snapshot(), before, rtol=0, atol=0)
    engine.step({"a": 3, "b": 3})


def test_an_engine_may_restore_the_state_itself():
    engine = Engine([STATE], speculative_tokens=2)
    engine.step({"a": 3})
    (state,), slot = engine.cache.state[0], engine.slots["a"]
    accepted = state[slot].clone()
    engine.runner.run(Batch([5], [0], state_slots=[slot]), x=torch.ones(5, WIDTH))
    state[slot] = accepted
    engine.step({"a": 3})


def feed(engine, *steps):
    """Each step is a number of computed tokens and one of new ones, for one slot."""
    for computed, new in steps:
        engine.runner.run(Batch([new], [computed], state_slots=[0]), x=torch.ones(new, WIDTH))


@pytest.mark.parametrize("step", [(4, 1), (5, 1), (6, 2)])
def test_drafts_that_came_one_a_step_are_refused_too(step):
    engine = Engine([STATE], mode="NONE")
    feed(engine, (0, 4), (4, 1), (5, 1), (6, 1))
    with pytest.raises(StepError, match=r"taken in 7 .* rejected drafts"):
        feed(engine, step)


def test_a_loop_that_times_steps_may_repeat_them_and_jump_between_contexts():
    engine = Engine([STATE], mode="NONE")
    with pytest.warns(AttnregWarning, match="repeats the last one's lengths") as caught:
        feed(engine, (0, 4), (4, 3), (4, 3), (50, 1), (9, 1), (50, 1), (50, 1), (0, 2), (2, 1))
    assert [each.filename for each in caught] == [__file__]
    assert engine.runner.stats.steps["NONE"] == 9


def test_the_refusal_says_when_a_restored_state_cannot_be_seen():
    with torch.inference_mode():
        state = Cache.allocate(plan_for([STATE]), 1).state[0][0].clone()
        engine = Engine([STATE], mode="NONE", runner={"cache": Cache(state={0: (state,)})})
        feed(engine, (0, 4))
        state[0] = 0
        with pytest.raises(StepError, match=r"allocated outside torch\.inference_mode"):
            feed(engine, (2, 1))


def with_two_drafts(*steps):
    engine = recurrent.Engine(recurrent.SMALL["causal_conv"], speculative_tokens=2)

    def run(computed, new, slot=0):
        batch = Batch([new], [computed], state_slots=[slot])
        engine.runner.run(batch, x=engine.layer.draw(new))

    for step in steps:
        run(*step)
    return engine.runner, run


def test_going_back_twice_counts_from_the_greatest_length():
    _, run = with_two_drafts((0, 9), (7, 1))
    with pytest.raises(StepError, match=r"is 6, but state slot 0 has taken in 9 tokens"):
        run(6, 1)
    run(0, 3)
    run(1, 1)


def test_a_copy_has_its_sources_past_and_other_slots_keep_theirs():
    runner, run = with_two_drafts((0, 9), (0, 20, 1), (0, 9, 2))
    runner.copy_state([0], [1])
    for slot in (1, 2):
        with pytest.raises(StepError, match=f"state slot {slot} has taken in 9 tokens"):
            run(6, 1, slot)
    run(7, 1, 1)


def test_after_a_copy_by_tensors_the_device_checks():
    runner, run = with_two_drafts((0, 9), (0, 20, 1))
    runner.copy_state(torch.tensor([0]), torch.tensor([1]))
    with pytest.raises(StepError, match="more tokens than its state can take back"):
        run(6, 1, 1)
    run(7, 1, 1)


@pytest.mark.parametrize("mode", ["NONE", "FULL_DECODE_ONLY"])
def test_a_drafters_loop_is_never_taken_for_a_repeated_step(mode):
    engine = drafter([STATE], Loop(2, ["x"]), mode=mode, max_seqs=1)

    def loop(computed):
        engine.runner.run_loop(Batch([1], [computed], state_slots=[0]), x=torch.ones(1, WIDTH))

    feed(engine, (0, 4), (4, 1))
    with pytest.raises(StepError, match="taken in 5 tokens"):
        loop(4)
    loop(5)
    for take_back_one in (lambda: loop(6), lambda: feed(engine, (6, 1))):
        with pytest.raises(StepError, match="taken in 7 tokens"):
            take_back_one()
    feed(engine, (7, 1), (7, 1))


@pytest.mark.parametrize("call", ["verify", "recapture"])
def test_work_on_scratch_slots_does_not_make_the_runner_forget(call):
    engine = Engine([STATE], mode="FULL_DECODE_ONLY", max_seqs=1)
    feed(engine, (0, 4))
    getattr(engine.runner, call)()
    with pytest.raises(StepError, match="taken in 4 tokens"):
        feed(engine, (2, 1))


@pytest.mark.parametrize("change", ["written", "new"])
def test_a_state_that_changed_while_the_runner_was_released_is_trusted(change):
    engine = Engine([STATE], mode="NONE")
    feed(engine, (0, 4))
    engine.runner.release()
    if change == "written":
        engine.cache.state[0][0].zero_()
    engine.runner.recapture(Cache.allocate(engine.plan, 1) if change == "new" else None)
    feed(engine, (2, 1))
    assert engine.runner.stats.steps["NONE"] == 2


def test_a_state_that_was_replaced_is_not_copied():
    engine = Engine([STATE], mode="NONE")
    engine.cache.state[0] = tuple(tensor.clone() for tensor in engine.cache.state[0])
    with pytest.raises(StepError, match=r"cache.state\[0\] has other tensors"):
        engine.runner.copy_state([0], [1])
