"""A mixer's state cannot give tokens back, so a step that takes some back is refused."""

import pytest
import torch

from attnreg import Batch, StepError
from tests.support.toy import FULL, STATE, WIDTH, Engine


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
