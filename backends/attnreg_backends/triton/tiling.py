"""Tile sizes and scratch memory. The plugin's report reads this, so it imports no kernel."""

from dataclasses import dataclass

from attnreg import AttentionSpec, Config

LEAST_DOT = 16
"""The smallest side of a matrix product in Triton."""


@dataclass(frozen=True)
class Tiling:
    """How one class of requests is cut into work items.

    Attributes:
        rows: Query rows a tile. A row is one token's one head; a tile's rows share a KV head.
        keys: Keys a step of the inner loop.
        target: How many items a KV head it takes to fill the device.
        least_span: No tile is split into parts with fewer keys than about this.
        registers: A cap on each thread's registers, to fit more programs on a multiprocessor.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    target: int
    least_span: int
    registers: int | None = None

    @property
    def max_parts(self) -> int:
        """A bound on the items that belong to split tiles: see `schedule._parts`."""
        return self.target * 4 // 3 + 1

    def partial_floats(self, spec: AttentionSpec) -> int:
        """Room for each part's output and log-sum."""
        return self.max_parts * spec.cache_heads * self.rows * (spec.value_dim + 1)


def tilings(config: Config, spec: AttentionSpec) -> tuple[Tiling, Tiling]:
    """The narrow tiling, for decodes, which memory bounds; and the wide one, for prefills."""
    decode_rows = ceil_power_of_2(config.query_len * spec.num_heads // spec.cache_heads)
    if config.device.platform == "cpu":
        # The interpreter pays by the operation. Small spans make short requests split too.
        narrow = Tiling(min(max(decode_rows, LEAST_DOT), 64), 32, 4, 1, target=4, least_span=32)
        return narrow, Tiling(64, 32, 4, 1, target=4, least_span=32)

    item_bytes = 4 if config.dtype == "float32" else 2
    width = ceil_power_of_2(spec.value_dim)
    # How much more shared memory a row takes than at head size 128 on a data-centre GPU.
    squeeze = max(1, width * item_bytes // 256)
    if config.device.capability not in (80, 90, 100, 103):
        squeeze *= 2
    most_rows = max(LEAST_DOT, min(128, 256 // squeeze))
    keys = max(LEAST_DOT, min(64, 128 // squeeze))
    stages = 3 if squeeze == 1 else 2

    def items_for(programs_per_sm: int) -> int:
        return max(1, config.device.sm_count * programs_per_sm // spec.cache_heads)

    def warps_for(rows: int) -> int:
        return 8 if rows * width > 64 * 128 else 4

    rows = min(max(decode_rows, LEAST_DOT), 64, most_rows)
    narrow = Tiling(rows, keys, warps_for(rows), stages, items_for(4), least_span=keys)
    wide = Tiling(most_rows, keys, warps_for(most_rows), stages, items_for(1), least_span=512)
    return narrow, wide


def workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """The two tilings run in turn, so they share their scratch memory."""
    return 4 * max(tiling.partial_floats(spec) for tiling in tilings(config, spec))


def ceil_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
