"""Tile sizes and scratch memory. The plugin's report reads this, so it imports no kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from attnreg import AttentionSpec, Config, Device

LEAST_DOT = 16
"""The smallest side of a matrix product in Triton."""
ITEM_FIELDS = 8
"""The int32s in a row of a work list."""
STAGES = 3
"""The depth of the inner loop's pipeline."""

_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99
# What a multiprocessor must have in flight for the device to reach its memory's bandwidth.
_BYTES_IN_FLIGHT = 128 * 1024


@dataclass(frozen=True)
class Tiling:
    """How one class of requests is cut into work items.

    Attributes:
        rows: Query rows a tile. A row is one token's one head; a tile's rows share a KV head.
        keys: Keys a step of the inner loop.
        target: How many items a KV head fill the device. There are never more parts than this.
        least_span: No part has fewer keys than about this.
    """

    rows: int
    keys: int
    warps: int
    target: int
    least_span: int

    def partial_floats(self, spec: AttentionSpec) -> int:
        """Room for each part's output and log-sum."""
        return self.target * spec.cache_heads * self.rows * (spec.value_dim + 1)


class Tilings(NamedTuple):
    """One tiling for each kind of work.

    Attributes:
        decode: For decode steps, which memory bounds: few programs, each with deep loads.
        crowded: In place of `decode`, where that would end in a thin second or third wave. Its
            programs are half as deep, so that all run at once.
        short: For the decodes of a mixed step. Most of that grid is idle, so programs are light.
        long: For prefills, which arithmetic bounds.
        longest: In place of `long`, for steps so large that taller tiles still fill the device.
    """

    decode: Tiling
    crowded: Tiling
    short: Tiling
    long: Tiling
    longest: Tiling


def tilings(config: Config, spec: AttentionSpec) -> Tilings:
    decode_rows = ceil_power_of_2(config.query_len * spec.num_heads // spec.cache_heads)
    decode_rows = min(max(decode_rows, LEAST_DOT), 64)
    if config.device.platform == "cpu":
        # The interpreter pays by the operation. Small spans make short requests split too.
        short, long = (Tiling(rows, 32, 4, target=4, least_span=32) for rows in (decode_rows, 64))
        return Tilings(short, short, short, long, long)

    fit = _Fit(config, spec)
    decode, long = fit.for_memory(decode_rows, most_keys=128), fit.for_arithmetic(128)
    # Measured on Hopper alone, where four warp groups hide each other's softmax.
    is_worth_it = config.device.capability == 90 and (long.rows, fit.width) == (128, 128)
    return Tilings(
        decode,
        fit.for_memory(decode_rows, most_keys=max(LEAST_DOT, decode.keys // 2)),
        fit.for_memory(decode_rows, most_keys=32),
        long,
        fit.for_arithmetic(256) if is_worth_it else long,
    )


def workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """The tilings run in turn, so they share their scratch memory."""
    return 4 * max(tiling.partial_floats(spec) for tiling in tilings(config, spec))


def query_lengths(config: Config, spec: AttentionSpec) -> tuple[range, ...]:
    """For each of the `Tilings`, the query lengths of the requests that it takes."""
    tile_tokens = tilings(config, spec).short.rows * spec.cache_heads // spec.num_heads
    boundary = max(config.query_len, tile_tokens) + 1
    return (range(1, boundary),) * 3 + (range(boundary, 2**30),) * 2


def work_list_rows(tiling: Tiling, config: Config, spec: AttentionSpec) -> int:
    """Room for a count, the split tiles, their parts, and the tiles of the largest step."""
    rows = config.step_tokens * (spec.num_heads // spec.cache_heads)
    return 1 + 2 * tiling.target + config.max_seqs + 1 + rows // tiling.rows


def metadata_bytes(config: Config, spec: AttentionSpec) -> int:
    return (
        4 * ITEM_FIELDS * sum(work_list_rows(each, config, spec) for each in tilings(config, spec))
    )


def fits(config: Config, spec: AttentionSpec) -> bool:
    """Whether even the smallest tiles fit the GPU's shared memory."""
    fit = _Fit(config, spec)
    return fit.shared(LEAST_DOT, LEAST_DOT) <= fit.room


class _Fit:
    """Cuts tiles down to one GPU's shared memory and registers."""

    def __init__(self, config: Config, spec: AttentionSpec) -> None:
        self._device, self._heads = config.device, spec.cache_heads
        self._is_exact = config.dtype == "float32"
        # On SM10x, taller tiles keep more copies of a latent, and how many depends on the compiler.
        self._most_rows = 32 if spec.latent and config.device.capability // 10 == 10 else 256
        self.width = max(LEAST_DOT, ceil_power_of_2(spec.value_dim))
        rope = spec.key_dim - spec.value_dim
        item_bytes = 4 if self._is_exact else 2
        self._query_bytes = (self.width + (rope and ceil_power_of_2(rope))) * item_bytes
        self._key_bytes = self._query_bytes * (1 if spec.latent else 2)
        self.room = shared_bytes(config.device)

    def for_memory(self, rows: int, most_keys: int) -> Tiling:
        rows, keys = self._sides(rows, most_keys)
        wanted = -(-_BYTES_IN_FLIGHT // ((STAGES - 1) * keys * self._key_bytes))
        programs = min(wanted, self.room // self.shared(rows, keys), 4)
        # A program that is alone on its multiprocessor has no neighbour to fill its gaps.
        warps = 8 if programs == 1 and rows < 64 else self._warps(rows)
        return Tiling(rows, keys, warps, self._items(programs), least_span=128)

    def for_arithmetic(self, rows: int) -> Tiling:
        rows, keys = self._sides(rows, 64)
        return Tiling(rows, keys, self._warps(rows), self._items(1), least_span=512)

    def _sides(self, rows: int, keys: int) -> tuple[int, int]:
        # The accumulator must fit in registers, and float32, without tensor cores, takes far more.
        rows = min(rows, self._most_rows, (2048 if self._is_exact else 32_768) // self.width)
        rows = max(LEAST_DOT, rows)
        keys = min(keys, 32) if self._is_exact else keys
        while self.shared(rows, keys) > self.room and max(rows, keys) > LEAST_DOT:
            rows, keys = (
                (rows // 2, keys) if rows > 2 * keys or keys == LEAST_DOT else (rows, keys // 2)
            )
        return rows, keys

    def shared(self, rows: int, keys: int) -> int:
        # Asynchronous products read their operands in place, which keeps one more stage alive.
        in_place = rows >= 64 and self._device.capability // 10 in (9, 10)
        buffers = STAGES - 1 + in_place
        weights = 0 if in_place and rows >= 128 else rows * keys * 4
        return rows * self._query_bytes + buffers * keys * self._key_bytes + weights

    def _warps(self, rows: int) -> int:
        return max(4, rows // 16, 8 if rows * self.width > 8192 else 0)

    def _items(self, programs_per_sm: int) -> int:
        return max(1, self._device.sm_count * programs_per_sm // self._heads)


def shared_bytes(device: Device) -> int:
    """The shared memory that one program may have."""
    if device.platform == "rocm":
        return 64 * 1024
    return 1024 * _SHARED_KIB.get(device.capability, _LEAST_SHARED_KIB)


def ceil_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
