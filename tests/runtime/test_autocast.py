"""Every step computes under the autocast that the runner started in."""

import pytest
import torch

import attnreg
from attnreg import AttnregWarning, Batch
from tests.support.toy import FULL, WIDTH, Engine

# A full graph, piecewise graphs, and a step too large for either.
BATCHES = [Batch([1], [1], [[0]]), Batch([3], [0], [[0]]), Batch([7], [0], [[0, 1]])]
SIZES = {"decode_sizes": [1], "mixed_sizes": [4]}


def results(engine):
    x = torch.randn(7, WIDTH, generator=torch.Generator().manual_seed(0))
    x, run = x.to(engine.device, engine.dtype), engine.runner.run
    engine.cache.kv[0].keys.zero_(), engine.cache.kv[0].values.zero_()
    return [run(batch, x=x[: batch.query_lens[0]]).clone() for batch in BATCHES]


def check_a_late_autocast(engine):
    expected = results(engine)
    with torch.autocast(engine.device, torch.bfloat16), pytest.warns(AttnregWarning, match="cast"):
        torch.testing.assert_close(results(engine), expected, rtol=0, atol=0)


def check_an_autocast_at_the_start(start, device):
    weight = torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)

    def wrap(model):
        return lambda **inputs: torch.cat([model(**inputs), inputs["x"].float() @ weight], 1)

    with torch.autocast(device, torch.bfloat16):
        engine = start([FULL], wrap=wrap, dtype="bfloat16", **SIZES)
        expected = results(engine)
    assert {out.dtype for out in expected} == {torch.bfloat16}
    torch.testing.assert_close(results(engine), expected, rtol=0, atol=0)
    with torch.no_grad():
        weight.zero_()  # a cast that autocast had cached would not follow
    assert not any(out[:, WIDTH:].any() for out in results(engine))


def test_autocast_around_a_step_changes_nothing_and_says_so():
    check_a_late_autocast(Engine([FULL], **SIZES))


def test_an_autocast_at_the_start_holds_for_every_step():
    check_an_autocast_at_the_start(Engine, "cpu")


def test_a_backend_keeps_its_own_precision():
    def wrap(model):
        def attention_under_autocast(i, spec, *qkv, sinks):
            with torch.autocast("cpu", torch.bfloat16):
                return attnreg.attention(*qkv, layer=i)

        return lambda positions, x: model._run(positions, x, attention_under_autocast, None)

    Engine([FULL], wrap=wrap).step({"a": 9})
