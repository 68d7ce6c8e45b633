"""The steps that backends are timed on: those that serving is made of, within a config's limits."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from attnreg._specs.config import Config

Requests: TypeAlias = tuple[tuple[int, int], ...]
"""Each request's new tokens and its length with them."""


class Prefix(NamedTuple):
    """The first `tokens` of the requests with these indices are the same, and are cached once."""

    tokens: int
    members: tuple[int, ...]


# Runs of equal requests: how many, their new tokens, and their earlier ones. `None` is a decode's.
_STEPS: dict[str, list[tuple[int, int | None, int]]] = {
    "decode-one": [(1, None, 2048)],
    "decode-batch": [(64, None, 2048)],
    "decode-short": [(256, None, 256)],
    "decode-long": [(4, None, 32_768)],
    "decode-skewed": [(1, None, 32_768), (63, None, 512)],
    "decode-shared": [(96, None, 8192)],
    "prefill": [(1, 2048, 0)],
    "prefill-chunk": [(1, 1024, 8192)],
    "mixed": [(32, None, 2048), (1, 512, 1024)],
}
# In these, all requests start with one prompt, which is this share of their earlier tokens.
_SHARES = {"decode-shared": 31 / 32}
# On a CPU, requests and tokens are divided by these, or an interpreted kernel would take hours.
_CPU_DIVISORS = 64, 128


def typical_steps(config: Config, *, has_context: bool) -> dict[str, Requests]:
    """By name. Of two steps that come to the same, the first is kept.

    Args:
        config: Its limits cut the steps down.
        has_context: Whether a layer's work depends on its requests' earlier tokens.
    """
    fewer, shorter = _CPU_DIVISORS if config.device.platform == "cpu" else (1, 1)
    steps: dict[object, tuple[str, Requests]] = {}
    for name, runs in _STEPS.items():
        requests: list[tuple[int, int]] = []
        tokens = config.step_tokens
        for count, new, earlier in runs:
            for _ in range(-(-count // fewer)):
                query = min(new // shorter, tokens, config.max_seq_len) if new else config.query_len
                length = min(query + earlier // shorter, config.max_seq_len)
                if len(requests) < config.max_seqs and 0 < query <= min(tokens, length):
                    requests.append((query, length))
                    tokens -= query
        context = tuple(requests), prefixes_of(name, tuple(requests))
        work = context if has_context else tuple(query for query, _ in requests)
        if requests:
            steps.setdefault(work, (name, tuple(requests)))
    return dict(steps.values())


def prefixes_of(step: str, requests: Requests) -> tuple[Prefix, ...]:
    """What the requests of the typical step with this name share."""
    if step not in _SHARES or len(requests) < 2:
        return ()
    earlier = min(length - query for query, length in requests)
    return (Prefix(int(earlier * _SHARES[step]), tuple(range(len(requests)))),)


def cached_tokens(requests: Requests, prefixes: Sequence[Prefix]) -> int:
    """With each prefix counted once."""
    repeated = sum(each.tokens * (len(each.members) - 1) for each in prefixes)
    return sum(length for _, length in requests) - repeated


def is_decode(requests: Requests, config: Config) -> bool:
    return all(query == config.query_len < length for query, length in requests)
