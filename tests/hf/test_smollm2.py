"""A trained model, in float32, against transformers' own `generate`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnreg import GraphMode
from attnreg.hf import generate
from tests.support.models import SMOLLM2, greedy

STEP_TOKENS = 16
NEW = 6
TEXTS = [
    "The",
    "A graph records the kernels of one step, so that the next step can replay them without "
    "waiting for Python. That matters most when",
    "def fibonacci(n):",
]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@pytest.fixture(scope="module")
def encode():
    return AutoTokenizer.from_pretrained(SMOLLM2).encode


@pytest.fixture(scope="module")
def expected(model, encode):
    return greedy(model, map(encode, TEXTS), NEW)


@pytest.mark.parametrize("mode", GraphMode)
def test_greedy_tokens_in_every_mode(model, encode, expected, mode):
    prompts = [encode(text) for text in TEXTS]
    assert len(prompts[0]) == 1
    assert len(prompts[1]) > STEP_TOKENS
    result = generate(model, prompts, max_new_tokens=NEW, mode=mode, max_tokens=STEP_TOKENS)
    assert result.token_ids == expected
    used = {name for name, count in result.steps.items() if count}
    assert used == {mode.mixed_mode, "FULL" if mode.has_decode_graphs else mode}


def test_speculation_takes_fewer_steps_to_the_same_tokens(model, encode):
    prompts = [encode("one two three four " * 3 + "one")]
    plain = generate(model, prompts, max_new_tokens=13, mixed_sizes=[16])
    drafted = generate(model, prompts, max_new_tokens=13, mixed_sizes=[16], speculative_tokens=3)
    assert drafted.token_ids == plain.token_ids
    assert plain.steps == {"FULL": 12, "PIECEWISE": 1, "NONE": 0}
    assert drafted.steps == {"FULL": 3, "PIECEWISE": 1, "NONE": 0}


def test_it_drafts_for_its_larger_sibling(model, encode):
    target = AutoModelForCausalLM.from_pretrained(SMOLLM2.replace("135", "360"), dtype="float32")
    prompts = [encode(TEXTS[2])]
    options = {"mode": "FULL_DECODE_ONLY", "draft_model": model, "speculative_tokens": 2}
    result = generate(target, prompts, max_new_tokens=12, **options)
    assert result.token_ids == greedy(target, prompts, 12)
    assert result.accepted >= 4
    assert result.steps["FULL"] <= 7
