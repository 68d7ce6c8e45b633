"""Any traffic, in any mode, equals the oracle and leaves other requests' memory alone."""

import itertools

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from attnreg import GraphMode
from tests.support.toy import FULL, SLIDING, STATE, Engine

TABLES = st.sampled_from(["lists", "array", "tensor"])
MODELS = {"hybrid": ([FULL, None, (SLIDING, STATE)], 0), "speculating": ([FULL, SLIDING], 2)}


class Traffic(RuleBasedStateMachine):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.names = engine, itertools.count()
        for name in list(engine.history):
            engine.finish(name)  # what they leave behind must not matter

    def with_room(self):
        return [name for name, history in self.engine.history.items() if len(history) < 58]

    def step(self, work, table):
        absent = [name for name in self.engine.history if name not in work]
        before = [self.engine.holdings(name) for name in absent]
        self.engine.step(work, table=table)
        after = [self.engine.holdings(name) for name in absent]
        torch.testing.assert_close(after, before, rtol=0, atol=0)

    @rule(data=st.data(), joining=st.integers(0, 2), table=TABLES)
    def run_chunks(self, data, joining, table):
        new = itertools.islice(self.names, min(joining, len(self.engine.free_slots)))
        names = data.draw(st.permutations([*self.with_room(), *new]))
        self.step({n: c for n in names if (c := data.draw(st.integers(0, 4)))}, table)

    @precondition(with_room)
    @rule(data=st.data(), table=TABLES)
    def decode_and_reject_drafts(self, data, table):
        names = data.draw(st.lists(st.sampled_from(self.with_room()), min_size=1, unique=True))
        config, history = self.engine.plan.config, self.engine.history
        self.step(dict.fromkeys(names, config.query_len), table)
        for name in names:
            rejected = data.draw(st.integers(0, config.speculative_tokens))
            history[name] = history[name][: len(history[name]) - rejected]

    @precondition(lambda self: self.engine.history)
    @rule(data=st.data())
    def leave(self, data):
        self.engine.finish(data.draw(st.sampled_from(list(self.engine.history))))


@pytest.mark.parametrize("mode", GraphMode)
@pytest.mark.parametrize(("layers", "drafts"), MODELS.values(), ids=MODELS)
def test_random_traffic(mode, layers, drafts):
    engine = Engine(layers, mode=mode, speculative_tokens=drafts, mixed_sizes=[2, 6, 12])
    budget = settings(max_examples=8, stateful_step_count=25)
    run_state_machine_as_test(lambda: Traffic(engine), settings=budget)
    assert engine.runner.stats.steps[engine.plan.mode.mixed_mode]
    assert bool(engine.runner.stats.steps["FULL"]) == mode.has_decode_graphs
