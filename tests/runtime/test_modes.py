import pytest

from attnreg import GraphMode
from tests.support.toy import FULL, SLIDING, STATE, Engine

PREFILL, DECODE, MIXED = {"a": 7, "b": 1, "c": 3}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "d": 9}


@pytest.mark.parametrize("table", ["lists", "array", "tensor"])
@pytest.mark.parametrize(
    ("mode", "mixed", "decode"),
    [
        ("NONE", "NONE", "NONE"),
        ("PIECEWISE", "PIECEWISE", "PIECEWISE"),
        ("FULL_DECODE_ONLY", "NONE", "FULL"),
        ("FULL_AND_PIECEWISE", "PIECEWISE", "FULL"),
        ("FULL", "FULL", "FULL"),
    ],
)
def test_each_mode_equals_the_oracle(mode, mixed, decode, table):
    engine = Engine([FULL, None, SLIDING], mode=mode)
    calls = engine.model.calls
    steps = [engine.step(work, table=table) for work in (PREFILL, DECODE, DECODE, MIXED, {})]
    assert [step.mode for step in steps] == [mixed, decode, decode, mixed, decode]
    assert engine.model.calls - calls == engine.runner.stats.steps["NONE"]


@pytest.mark.parametrize("mode", GraphMode)
def test_a_hybrid_reuses_slots_cleanly(mode):
    engine = Engine([STATE, None, (FULL, STATE), None], mode=mode)
    for work in (PREFILL, DECODE, MIXED):
        engine.step(work)
    engine.finish("a")
    engine.step({"e": 1})
    engine.step({"e": 1, "b": 1})
    engine.runner.verify()
    engine.step({"e": 1, "d": 2})


def test_full_mode_gives_decodes_graphs_of_their_own():
    engine = Engine(mode="FULL", speculative_tokens=2)
    assert not engine.step({"a": 3, "b": 3}).key.decode
    assert engine.step({"a": 3, "b": 3}).key.decode


def test_stats_count_padding_and_the_reason_for_each_eager_step():
    engine = Engine(mixed_sizes=[8])
    for work in ({"a": 5}, {"b": 4, "c": 6}, DECODE):
        engine.step(work)
    stats = engine.runner.stats
    assert stats.steps == {"FULL": 1, "PIECEWISE": 1, "NONE": 1}
    assert stats.reasons == {"more tokens than the largest mixed size, 8": 1}
    assert (stats.tokens, stats.padding_tokens) == (18, 4)
    assert stats.padding_waste == pytest.approx(4 / 22)
