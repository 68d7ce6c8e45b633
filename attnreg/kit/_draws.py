"""Seeded cases that combine the shapes and options of published models."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from attnreg._specs.dtypes import COMPUTE_DTYPES
from attnreg._specs.layers import Latent
from attnreg.kit import _workloads as workloads
from attnreg.kit._cases import LAYOUTS, CaseSpec, NamedCases
from attnreg.kit._situations import RECURRENCES

Change: TypeAlias = dict[str, Any]
"""Arguments of `CaseSpec.changed`."""
Axis: TypeAlias = Sequence[Change]
"""The values that one thing can take. An empty change leaves it as it is."""


def _spec(name: str, *values: object) -> list[Change]:
    return [{"spec": {name: value}} for value in values]


def _config(name: str, *values: object) -> list[Change]:
    return [{"config": {name: value}} for value in values]


def _option(name: str, *values: object) -> list[Change]:
    return [{name: value} for value in values]


def _now_and_then(axis: Axis, one_in: int) -> Axis:
    return [*axis, *[{}] * (len(axis) * (one_in - 1))]


def _heads(first: str, second: str, *shares: tuple[int, int, int]) -> list[Change]:
    """A model's two counts of heads, and the ranks that divide them."""
    return [{"spec": {first: a, second: b}, "config": {"tp": tp}} for a, b, tp in shares]


_SHARE = 0.1
"""Of the budget for a step: there are many draws."""

_HEADS = _heads(
    "num_heads",
    "num_kv_heads",
    *((9, 3, 1), (14, 2, 1), (15, 5, 1), (12, 12, 1), (32, 8, 1), (28, 4, 1), (40, 10, 1)),
    *((32, 32, 1), (16, 8, 1), (8, 1, 1), (12, 2, 1), (32, 2, 1), (40, 4, 1), (64, 8, 1)),
    *((48, 1, 1), (71, 1, 1), (36, 4, 1), (20, 1, 1), (4, 1, 1), (40, 40, 1), (64, 2, 1)),
    *((40, 8, 2), (24, 8, 4), (96, 8, 4), (64, 4, 8), (32, 2, 4), (8, 4, 8), (128, 8, 8)),
    *((28, 4, 4), (48, 8, 8), (64, 1, 1), (22, 2, 2)),
)
_MLA_HEADS = _heads(
    "num_heads",
    "num_kv_heads",
    *((128, 128, 1), (128, 128, 4), (128, 128, 16), (64, 64, 1), (20, 20, 1), (40, 40, 8)),
)
_HEAD_DIMS = (32, 40, 48, 64, 64, 72, 80, 96, 100, 112, 120, 128, 128, 160, 192, 256, 512)
_PAGE_SIZES = (1, 2, 4, 8, 16, 16, 24, 32, 48, 64, 128, 256, 544)
_WINDOWS = (4, 16, 32, 48, 64, 100, 128, 128, 256, 511, 512, 1024, 2047, 4096)
_DRAFTS = _now_and_then(_config("speculative_tokens", 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 32), 2)

# These leave a compiled kernel as it is, or nearly.
_FORMS: list[Axis] = [
    _DRAFTS,
    _now_and_then(_option("layout", *LAYOUTS), 2),
    _option("inputs", "fused", "separate", "transposed"),
    _now_and_then(_option("model", "stacked", "stacked", "groups"), 4),
]
_ATTENTION: list[Axis] = [
    _option("table", "array", "array", "lists", "tensor", "rows"),
    _now_and_then(_spec("scale", None, 1.0, 1 / 12, 1 / 128), 2),
    _now_and_then(_spec("sinks", True), 4),
    _now_and_then(_spec("temperature_len", 8, 100), 5),
]
_ATTENTION_BUILDS: list[Axis] = [
    _config("dtype", "float32", *COMPUTE_DTYPES),
    _now_and_then(_config("kv_dtype", "float8_e4m3fn", "float8_e4m3fn", "float8_e5m2"), 5),
    _now_and_then(_option("tensor_scales", True), 2),
    _now_and_then(_spec("soft_cap", 4.0, 30.0, 50.0), 4),
    _config("page_size", *_PAGE_SIZES),
    _now_and_then(_config("tree_drafts", True), 4),
]
_LSE = _now_and_then(_config("lse", True), 4)
_FEATURES: list[Axis] = [
    _LSE,
    _now_and_then(_spec("alibi", True), 4),
    _now_and_then(_spec("spans", True), 5),
    _now_and_then(_spec("v_head_dim", 32, 80, 128, 256), 6),
]
# Few backends list these, and each costs a device another build.
_OPTIONAL = {"decode": _FEATURES, "sliding": _FEATURES, "chunked": _FEATURES, "mla": [_LSE]}
_HEAD_DIM, _WINDOW = _spec("head_dim", *_HEAD_DIMS), _spec("window", *_WINDOWS)
_LATENTS = _spec("latent", Latent(512, 64), Latent(512, 64), Latent(256, 32), Latent(256, 64))
_STATE_BUILDS: list[Axis] = [
    _config("dtype", "float32", *COMPUTE_DTYPES),
    _spec("conv_width", 2, 3, 4, 4, 5),
    _option("plain_calls", False, False, True),
]
_STATE_DTYPE = _now_and_then(_spec("state_dtype", "bfloat16", "float16"), 3)
_SHARES = (4, 4, 1), (6, 2, 1), (5, 1, 1), (12, 3, 1), (32, 8, 8), (16, 1, 4), (24, 2, 4), (9, 9, 1)
_DELTA: list[Axis] = [
    _heads("num_heads", "num_key_heads", *_SHARES),
    _spec("key_dim", 32, 64, 96, 128),
    _spec("value_dim", 32, 64, 128, 192),
    _STATE_DTYPE,
]
_CHANNELS = _spec("channels", 40, 96, 257, 1536)

# For each situation: its share of the draws, the axes of its shape, and those that each cost a
# device another build of its kernels.
_FAMILIES: dict[str, tuple[int, list[Axis], list[Axis]]] = {
    "decode": (5, [_HEADS, *_ATTENTION], [_HEAD_DIM, *_ATTENTION_BUILDS]),
    "sliding": (3, [_HEADS, _WINDOW, *_ATTENTION], [_HEAD_DIM, *_ATTENTION_BUILDS]),
    "chunked": (1, [_HEADS, _WINDOW, *_ATTENTION], [_HEAD_DIM, *_ATTENTION_BUILDS]),
    "mla": (1, [_MLA_HEADS, *_ATTENTION], [_LATENTS, *_ATTENTION_BUILDS]),
    "mamba2": (
        2,
        [_heads("num_heads", "groups", *_SHARES)],
        [_spec("head_dim", 24, 64, 80, 128), _spec("state_size", 16, 64, 128, 256), _STATE_DTYPE],
    ),
    "gated_delta": (2, _DELTA[:1], _DELTA[1:]),
    "channel_decay": (1, _DELTA[:1], _DELTA[1:]),
    "mamba1": (1, [_CHANNELS], [_spec("state_size", 8, 16, 64), _STATE_DTYPE]),
    "causal_conv": (1, [_CHANNELS], []),
}


# Seldom do two rare values meet by chance. So further draws have most features at once, and each
# shape meets each feature in few cases. Of two that exclude each other, the first is the rarer.
_DENSE: list[Axis] = [
    _config("dtype", *COMPUTE_DTYPES),
    [*_config("kv_dtype", "float8_e4m3fn", "float8_e5m2"), {}, {}],
    _now_and_then(_option("tensor_scales", True), 3),
    _config("speculative_tokens", 1, 2, 3, 4, 5, 7),
    _now_and_then(_config("tree_drafts", True), 3),
    _config("lse", True),
    _spec("soft_cap", 4.0),
    _spec("sinks", True),
    _now_and_then(_spec("temperature_len", 8), 2),
    _now_and_then(_spec("alibi", True), 2),
    _now_and_then(_spec("spans", True), 2),
    _option("model", "stacked"),
    _config("page_size", *_PAGE_SIZES),
]
_WHOLE_MODELS = _heads("num_heads", "num_kv_heads", (128, 8, 1), (96, 8, 1), (112, 112, 1))
_DENSE_HEADS = [*_WHOLE_MODELS, *_HEADS[::3]]
# For each situation, the axes of its shape. It has a draw for each value of the first.
_DENSE_FAMILIES: dict[str, list[Axis]] = {
    "decode": [_HEAD_DIM, _DENSE_HEADS],
    "sliding": [_spec("head_dim", 64, 80, 96, 128, 128, 256), _WINDOW, _DENSE_HEADS],
    "chunked": [_spec("head_dim", 64, 128), _WINDOW, _DENSE_HEADS],
    "mla": [_MLA_HEADS, _LATENTS],
}


def drawn_cases(accepts: Callable[[CaseSpec], bool], *, rounds: int, builds: bool) -> NamedCases:
    """Each axis deals its values like a deck of cards, so that all occur before any recurs.

    A value that the report refuses, with those drawn before it, gives way to the next.

    Args:
        rounds: How many times each situation gets its share of the draws.
        builds: Whether to vary what makes a device compile: dtypes, shapes and most features.
    """
    for situation, (share, shape_axes, build_axes) in _FAMILIES.items():
        plain = CaseSpec(situation=situation, workload=workloads.drawn, share=_SHARE)
        if not accepts(plain):
            continue
        state_axes = _STATE_BUILDS if situation in RECURRENCES else []
        axes = [*(build_axes + state_axes) * builds, *shape_axes, *_FORMS]
        draw = random.Random(situation)
        decks = [_dealt(axis, draw) for axis in axes]
        # With a generator of their own, so that what a backend lists changes no other value.
        optional = random.Random(f"{situation} features")
        decks += [_dealt(axis, optional) for axis in _OPTIONAL.get(situation, []) * builds]
        for number in range(1, 1 + (share * rounds if builds else min(share, 2) * rounds)):
            yield f"{situation}_draw_{number}", _drawn(plain, draw, decks, accepts)
        if builds and (shapes := _DENSE_FAMILIES.get(situation)):
            dense = plain.changed(workload=workloads.drawn_briefly)
            decks = [_dealt(axis, draw) for axis in (*shapes, *_DENSE)]
            for number in range(1, 1 + len(shapes[0])):
                yield f"{situation}_dense_draw_{number}", _drawn(dense, draw, decks, accepts)


def _drawn(
    plain: CaseSpec,
    draw: random.Random,
    decks: Sequence[Iterator[Change]],
    accepts: Callable[[CaseSpec], bool],
) -> CaseSpec:
    case = plain.changed(seed=draw.getrandbits(32))
    for deck in decks:
        options = (case.changed(**change) for change in itertools.islice(deck, 3))
        case = next(filter(accepts, options), case)
    return case


def _dealt(axis: Axis, draw: random.Random) -> Iterator[Change]:
    while True:
        yield from draw.sample(axis, len(axis))
