"""Tiles and scratch memory of sparse attention. The plugin reads this, so it imports no kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from attnreg import AttentionSpec, Config
from attnreg_backends.triton.tiling import LEAST_DOT, ceil_power_of_2, shared_bytes

MOST_PARTS = 16
"""The most programs that share one token's chosen keys."""
SCORE_BYTES = 256 * 2**20
"""Room for scores. A step with more than fit is scored in rounds."""
SCORE_RUN = 16
"""A row of scores is read in runs of so many."""

_MOST = {"num_heads": 128, "head_dim": 256, "top_k": 4096}


@dataclass(frozen=True)
class Scoring:
    """The constants of an indexer's kernels.

    Attributes:
        keys: Keys a step of the inner loop.
        lanes: Scores that the top-k takes at once: at least twice `top_k`.
        warps: The top-k's. With so many, no two of its programs crowd onto one multiprocessor.
    """

    heads: int
    head_block: int
    dim: int
    dim_block: int
    top_k: int
    keys: int
    lanes: int
    warps: int


@dataclass(frozen=True)
class Gathering:
    """The constants of the attention kernel. A tile has `rows` of one token's heads."""

    heads: int
    rows: int
    keys: int
    rank: int
    rank_block: int
    rope: int
    rope_block: int
    top_k: int

    @property
    def tiles(self) -> int:
        return -(-self.heads // self.rows)

    @property
    def warps(self) -> int:
        return 8 if self.rank_block >= 256 else 4


def sparse_limits(config: Config, spec: AttentionSpec) -> Iterator[str]:
    """Each reason why these kernels cannot serve a layer that has an indexer."""
    for name, most in _MOST.items():
        if (size := getattr(spec.indexer, name)) > most:
            yield f"an indexer's {name} must be up to {most}, not {size}"
    for feature in sorted({"soft_cap", "temperature"} & {*spec.features}):
        yield f"does not support {feature} together with an indexer"
    if config.device.platform != "cpu":
        tiles, room = scoring(config, spec), shared_bytes(config.device)
        if _shared(config, tiles.head_block, tiles.keys, tiles.dim_block) > room:
            yield f"an indexer this wide exceeds the shared memory in {config.dtype}"


def scoring(config: Config, spec: AttentionSpec) -> Scoring:
    indexer = spec.indexer
    assert indexer
    heads, dim = _side(indexer.num_heads), _side(indexer.head_dim)
    keys = _most_keys(config, heads, dim, 128)
    lanes = max(2 * ceil_power_of_2(indexer.top_k), 32)
    warps = min(max(lanes // 128, 1), 16 if config.device.platform == "rocm" else 32)
    sides = indexer.num_heads, heads, indexer.head_dim, dim
    return Scoring(*sides, indexer.top_k, keys, lanes, warps)


def gathering(config: Config, spec: AttentionSpec) -> Gathering:
    assert spec.latent
    assert spec.indexer
    rank, rope = spec.latent.rank, spec.latent.rope_dim
    # Tall tiles pay only where products read shared memory in place, as Hopper's do.
    is_tall = config.device.capability == 90 and config.dtype != "float32"
    rows = min(_side(spec.num_heads), 64 if is_tall else LEAST_DOT)
    keys = _most_keys(config, rows, _side(rank) + _side(rope), 64)
    widths = rank, _side(rank), rope, _side(rope)
    return Gathering(spec.num_heads, rows, keys, *widths, spec.indexer.top_k)


def programs_wanted(config: Config) -> int:
    """Attention programs that fill the device."""
    return 8 if config.device.platform == "cpu" else config.device.sm_count


def score_width(max_seq_len: int) -> int:
    return -(-max_seq_len // SCORE_RUN) * SCORE_RUN


def sparse_workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """A score and a position for each key of a round; or, later, the parts' results."""
    row = 8 * score_width(max(config.max_seq_len, config.step_tokens))
    scores = row * max(1, min(config.step_tokens, SCORE_BYTES // row)) if spec.index_dim else 0
    return max(scores, 4 * partial_rows(config, spec) * (spec.value_dim + 1))


def partial_rows(config: Config, spec: AttentionSpec) -> int:
    return programs_wanted(config) * gathering(config, spec).rows


def _side(size: int) -> int:
    return max(LEAST_DOT, ceil_power_of_2(size))


def _most_keys(config: Config, rows: int, width: int, keys: int) -> int:
    if config.device.platform == "cpu" or config.dtype == "float32":
        keys = 32  # the interpreter pays by the element, and float32 has no tensor cores
    room = shared_bytes(config.device)
    while keys > LEAST_DOT and _shared(config, rows, keys, width) > room:
        keys //= 2
    return keys


def _shared(config: Config, rows: int, keys: int, width: int) -> int:
    """The query, the stages of keys that are alive, and the weights."""
    item, stages = 4 if config.dtype == "float32" else 2, 3 if max(rows, keys // 2) >= 64 else 2
    return (rows + stages * keys) * width * item + 4 * rows * keys
