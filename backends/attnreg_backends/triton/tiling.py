"""Tile sizes and scratch memory. The plugin's report reads this, so it imports no kernel."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from attnreg import AttentionSpec, Config, Device

LEAST_DOT = 16
"""The smallest side of a matrix product in Triton."""
ITEM_FIELDS = 8
"""The int32s in a row of a work list."""
GROUP_FIELDS = 5
"""The int32s that say with whom a request shares a prefix."""
MOST_SHARERS = 1024
"""Shared prefixes are looked for in decodes of up to so many requests."""

_ANY_LENGTH = 2**30
_STAGES = 3
# Triton pads so few rows for the products, but the rest of an item's work is halved.
_HALF_TILE = LEAST_DOT // 2
_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99
_OUTPUT_STAGING = 17 * 1024
# What a multiprocessor must have in flight for the device to reach its memory's bandwidth.
_BYTES_IN_FLIGHT = 128 * 1024
_MOST_STORED_BY_A_TILE = 8192


@dataclass(frozen=True)
class Tiling:
    """How one class of requests is cut into work items.

    Kernels are compiled for each tiling, so it holds no size that follows the config's limits.

    Attributes:
        rows: Query rows a tile. A row is one token's one head; a tile's rows share a KV head.
        keys: Keys a step of the inner loop.
        stages: The depth of that loop's pipeline.
        target: How many items a KV head fill the device. There are never more parts than this.
        least_span: No part has fewer keys than about this.
        slot_rows: The most rows of a tile that a request can have.
        shortest: It takes the requests with query lengths from this to `longest`.
        request_tiles: Set for decodes: the tiles of one request. `target` counts them as one.
        start_cost: For decodes, the keys that a program could read while it starts an item.
        prefetches: A program asks for its first keys before it waits for the last kernel. That pays
            only where a second program fits on a multiprocessor, and so can start early.
        tree: If it takes trees of drafts, the most tokens in one.
        prefix: The tiles for a prefix that requests share, if those are looked for.
        fallback: Set for Hopper's persistent kernel: the tiles for rows that it cannot copy.
        registers: What a thread may use, if that is not left to the compiler.
        query_stages: How many items' queries the persistent kernel holds.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    target: int
    least_span: int
    slot_rows: int
    shortest: int = 1
    longest: int = _ANY_LENGTH
    request_tiles: int = 0
    start_cost: int = 0
    prefetches: bool = False
    tree: int = 0
    prefix: "Tiling | None" = None
    fallback: "Tiling | None" = None
    registers: int = 0
    query_stages: int = 1

    @property
    def is_tall(self) -> bool:
        """Arithmetic bounds a tall tile, where memory bounds a short one."""
        return self.rows >= 64

    @property
    def slack(self) -> int:
        """In a decode, no cut is nearer than this to a request's end."""
        return self.least_span * 3 // 4

    def sharers(self, config: Config) -> int:
        """The most requests among which shared prefixes are looked for."""
        requests = config.max_seqs + bool(config.speculative_tokens)  # a ragged decode has a filler
        return min(requests, MOST_SHARERS) if self.prefix else 0

    def split_tiles(self, config: Config) -> int:
        """The most tiles that can need merging."""
        return (self.target + self.sharers(config)) * self.request_tiles or self.target // 2

    def partial_floats(self, config: Config, spec: AttentionSpec) -> int:
        """Room for each part's output and log-sum."""
        slots = 2 * self.split_tiles(config) if self.request_tiles else self.target
        rows = slots * self.slot_rows + (self.target * self.prefix.rows if self.prefix else 0)
        return rows * spec.cache_heads * (spec.value_dim + 1)


class Tilings(NamedTuple):
    """The tilings of one layer.

    Attributes:
        decodes: For decode steps, which memory bounds. The first has few programs, each with deep
            loads, and each of the others has more and lighter ones.
        mixed: For the other steps. Each request goes to the one that takes its query length.
    """

    decodes: tuple[Tiling, ...]
    mixed: tuple[Tiling, ...]

    def for_decode(self, requests: int) -> Tiling:
        deep, light = self.decodes[0], self.decodes[-1]
        return deep if requests <= deep.target else light


def tilings(config: Config, spec: AttentionSpec) -> Tilings:
    group = spec.num_heads // spec.cache_heads
    rows = min(tile_side(config.query_len * group), 64)
    if config.device.platform == "cpu":
        # The interpreter pays by the operation. Small spans make short requests split too.
        short, long = (Tiling(each, 32, 4, 1, 4, 32, each) for each in (rows, 64))
        decodes = [(short, long)]
    else:
        fit = _Fit(config, spec)
        deep = fit.for_memory(rows, most_keys=128)
        light = fit.for_memory(rows, most_keys=max(LEAST_DOT, deep.keys // 2))
        light = light if light.target > deep.target and not spec.latent else deep
        decodes = [(each, fit.beside(each)) for each in dict.fromkeys((deep, light))]
        # Most of the grid for a mixed step's decodes is idle, so its programs are light.
        short, long = fit.for_memory(rows, most_keys=32), fit.for_arithmetic(128)
        long = fit.persistent(long) or long
    boundary = max(config.query_len, short.rows // group)
    short = replace(short, longest=boundary, tree=config.query_len * config.tree_drafts)
    mixed: tuple[Tiling, ...] = (replace(long, shortest=boundary + 1), short)
    if long.fallback and not short.tree:  # the persistent kernel takes any request but a tree
        mixed = (long,)
    return Tilings(tuple(_for_decodes(*each, config, spec) for each in decodes), mixed)


def _for_decodes(tiling: Tiling, prefix: Tiling, config: Config, spec: AttentionSpec) -> Tiling:
    rows = config.query_len * spec.num_heads // spec.cache_heads
    tiles = -(-rows // tiling.rows)
    tiling = replace(
        tiling,
        rows=_HALF_TILE if rows <= _HALF_TILE and _is_hopper(config.device) else tiling.rows,
        target=max(1, tiling.target // tiles),
        slot_rows=min(rows, tiling.rows),
        longest=config.query_len,
        tree=config.query_len * config.tree_drafts,
        request_tiles=tiles,
        start_cost=tiling.least_span * 3 // 4,
        prefetches=tiling.target * spec.cache_heads > config.device.sm_count and not spec.latent,
    )
    # A window moves with each request. A latent's taller tiles would make the whole kernel spill.
    if spec.window or spec.latent:
        return tiling
    # A prefix's tile must hold at least two requests.
    if min(config.max_seqs, tiling.target, prefix.rows // rows) < 2 or tiles > 1:
        return tiling
    return replace(tiling, prefix=prefix)


def most_stored_tokens(config: Config, spec: AttentionSpec, tiling: Tiling) -> int:
    """The largest step whose keys and values Hopper's kernel should store as it attends.

    That saves a launch, but holds up each tile's copies. So tiles must be few, and store little.
    """
    tokens = tiling.rows * spec.cache_heads // spec.num_heads
    if tokens * (spec.key_dim + spec.value_dim) > _MOST_STORED_BY_A_TILE:
        return 0
    return 2 * config.device.sm_count * tiling.rows // spec.num_heads


def workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """The tilings run in turn, so they share their scratch memory."""
    decodes, mixed = tilings(config, spec)
    return 4 * max(tiling.partial_floats(config, spec) for tiling in decodes + mixed)


def work_list_rows(tiling: Tiling, config: Config, spec: AttentionSpec) -> int:
    """Room for the counts, the split tiles, their parts, and the largest step's tiles."""
    if tiling.request_tiles:
        items = (config.max_seqs + 1) * tiling.request_tiles + tiling.split_tiles(config)
    else:
        rows = config.step_tokens * (spec.num_heads // spec.cache_heads)
        items = config.max_seqs + 1 + tiling.target + rows // tiling.rows
    return 1 + tiling.split_tiles(config) + items


def metadata_bytes(config: Config, spec: AttentionSpec) -> int:
    decodes, mixed = tilings(config, spec)
    rows = sum(work_list_rows(each, config, spec) for each in decodes + mixed)
    beside = sum(GROUP_FIELDS * each.sharers(config) + each.target + 1 for each in decodes)
    return 4 * (ITEM_FIELDS * rows + beside)


def fits(config: Config, spec: AttentionSpec) -> bool:
    """Whether even the smallest tiles fit the GPU's shared memory."""
    fit = _Fit(config, spec)
    return fit.shared(LEAST_DOT, LEAST_DOT) <= fit.room


def key_pieces(spec: AttentionSpec) -> tuple[int, int]:
    """The widths of the two pieces in which a key is multiplied. The second may be 0."""
    if spec.latent:
        return spec.latent.rank, spec.latent.rope_dim
    half = tile_side(spec.key_dim) // 2
    saves_work = half >= LEAST_DOT and tile_side(spec.key_dim - half) < half
    return (half, spec.key_dim - half) if saves_work else (spec.key_dim, 0)


class _Fit:
    """Cuts tiles down to one GPU's shared memory and registers."""

    def __init__(self, config: Config, spec: AttentionSpec) -> None:
        self._device, self._heads = config.device, spec.cache_heads
        self._is_exact = config.dtype == "float32"
        self._is_plain = not (self._is_exact or spec.latent or spec.alibi or spec.spans)
        # On SM10x, taller tiles keep more copies of a latent, and how many depends on the compiler.
        self._most_rows = 32 if spec.latent and config.device.capability // 10 == 10 else 256
        self.width = tile_side(spec.value_dim)
        item_bytes = 4 if self._is_exact else 2
        self._query_bytes = sum(tile_side(each) for each in key_pieces(spec) if each) * item_bytes
        self._key_bytes = self._query_bytes + (0 if spec.latent else self.width * item_bytes)
        self._is_fp8 = config.fp8_kv
        self.room = shared_bytes(config.device)

    def for_memory(self, rows: int, most_keys: int) -> Tiling:
        rows, keys = self._sides(rows, most_keys, self.room)
        in_flight = (_STAGES - 1) * keys * self._key_bytes
        saved = in_flight // 2 * self._is_fp8
        wanted = -(-_BYTES_IN_FLIGHT // (in_flight - saved))
        # With the registers that the compiler takes, two programs of four warps fill the file.
        programs = min(wanted, self.room // (self.shared(rows, keys) - saved), 2)
        # A thread keeps an address for each row that it copies, and has registers for 16.
        warps = max(self._warps(rows), keys * self.width // 4096)
        return Tiling(rows, keys, warps, _STAGES, self._items(programs), 128, rows)

    def for_arithmetic(self, rows: int) -> Tiling:
        rows, keys = self._sides(rows, 64, self.room)
        return Tiling(rows, keys, self._warps(rows), _STAGES, self._items(1), 512, rows)

    def beside(self, tiling: Tiling) -> Tiling:
        """The tallest tiles that a program of `tiling` can run with the room that it has."""
        room = self.room // max(1, tiling.target * self._heads // self._device.sm_count)
        rows = min(16 * tiling.warps, 4096 * tiling.warps // self.width)
        rows, keys = self._sides(rows, min(64, tiling.keys), room)
        return replace(tiling, rows=rows, keys=keys, slot_rows=rows, least_span=256)

    def persistent(self, fallback: Tiling) -> Tiling | None:
        """Tiles for Hopper's own kernel, where it can serve the layer."""
        can_serve = self._is_plain and self.width <= 256 and fallback.rows == 128
        if not (can_serve and _is_hopper(self._device)):
            return None
        # The products of wide values take more registers, and so does widening an fp8 cache.
        registers = (224 if self.width <= 128 else 232) - 8 * self._is_fp8
        tiling = replace(fallback, stages=2, registers=registers, fallback=fallback)
        for keys in (128, 64) if self.width <= 128 else (64,):
            spare = self.room - tiling.stages * keys * self._key_bytes - _OUTPUT_STAGING
            if (queries := spare // (tiling.rows * self._query_bytes)) > 0:
                return replace(tiling, keys=keys, query_stages=min(2, queries))
        return None

    def _sides(self, rows: int, keys: int, room: int) -> tuple[int, int]:
        # The accumulator must fit in registers, and float32, without tensor cores, takes far more.
        rows = min(rows, self._most_rows, (2048 if self._is_exact else 32_768) // self.width)
        rows = max(LEAST_DOT, rows)
        keys = min(keys, 32) if self._is_exact else keys
        while self.shared(rows, keys) > room and max(rows, keys) > LEAST_DOT:
            rows, keys = (
                (rows // 2, keys) if rows > 2 * keys or keys == LEAST_DOT else (rows, keys // 2)
            )
        return rows, keys

    def shared(self, rows: int, keys: int) -> int:
        # Asynchronous products read their operands in place, which keeps one more stage alive.
        in_place = rows >= 64 and self._device.capability // 10 in (9, 10)
        buffers = _STAGES - 1 + in_place
        weights = 0 if in_place and rows >= 128 else rows * keys * 4
        return rows * self._query_bytes + buffers * keys * self._key_bytes + weights

    def _warps(self, rows: int) -> int:
        return max(4, rows // 16, 8 if rows * self.width > 8192 else 0)

    def _items(self, programs_per_sm: int) -> int:
        return max(1, self._device.sm_count * programs_per_sm // self._heads)


def _is_hopper(device: Device) -> bool:
    return (device.platform, device.capability) == ("cuda", 90)


def shared_bytes(device: Device) -> int:
    """The shared memory that one program may have."""
    if device.platform == "rocm":
        return 64 * 1024
    return 1024 * _SHARED_KIB.get(device.capability, _LEAST_SHARED_KIB)


def tile_side(width: int) -> int:
    return max(LEAST_DOT, ceil_power_of_2(width))


def ceil_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
