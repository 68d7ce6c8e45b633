"""The steps that backends are timed on: those that serving is made of, within a config's limits."""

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
    "prefill": [(1, 2048, 0)],
    "prefill-chunk": [(1, 1024, 8192)],
    "mixed": [(32, None, 2048), (1, 512, 1024)],
}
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
        work = tuple(requests) if has_context else tuple(query for query, _ in requests)
        if requests:
            steps.setdefault(work, (name, tuple(requests)))
    return dict(steps.values())


def is_decode(requests: Requests, config: Config) -> bool:
    return all(query == config.query_len < length for query, length in requests)
