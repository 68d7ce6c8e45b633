"""What the kernels are specialised on, and every tile size. Reports use it, so it has no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from attnreg import Config, GatedDelta, Mamba1, Mamba2, StateSpec
from attnreg_backends.triton.tiling import LEAST_DOT, ceil_power_of_2, shared_bytes

MAX_KEY_DIM = 256
MAX_CONV_WIDTH = 16


class Tile(NamedTuple):
    """How one kernel is launched.

    Attributes:
        block: The channels or values that a program takes; at most, for 128 values a key.
        stages: The depth of its loop's pipeline, at most.
        registers: What a thread may use. Unless told, the compiler delays loads to save some.
    """

    block: int
    warps: int
    stages: int = 1
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


CHUNK = 64
TILES = {
    "conv_update": Tile(128, 4),
    "conv_chunks": Tile(256, 4, registers=168),
    "hold": Tile(512, 4),
    "mamba_update": Tile(32, 4),
    "mamba1_scan": Tile(32, 4, registers=255),
    "mamba2_scan": Tile(64, 4, 2),
    "delta_update": Tile(32, 4),
    "delta_prepare": Tile(128, 4),
    "delta_scan": Tile(32, 4, 3),
}
CONV_ROWS = 16
# In a graph for mixed steps, a grid has at most so many programs an SM, and they share the work.
UPDATE_PROGRAMS, SCAN_PROGRAMS = 48, 8


@dataclass(frozen=True)
class Layer:
    """A recurrence as compile-time constants. All scans are described in the delta rule's words.

    Attributes:
        groups: Key heads; in Mamba, how many B and C there are.
        key_dim: In Mamba, the state size.
        value_dim: In Mamba-2, the head size. Mamba-1 has a head of size 1 for each channel.
        key_block: `key_dim` as a tile's side; `conv_block` likewise.
        channel_decay: Whether the decay differs along `key_dim`.
        precision: How products of float32 tiles are formed.
    """

    drafts: int
    channels: int
    conv_width: int
    conv_block: int
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    key_block: int
    channel_decay: bool
    chunk: int
    precision: str

    @property
    def prepared_width(self) -> int:
        """What the delta rule prepares for a token and a head: three keys and a row of scores."""
        return 3 * self.key_block + self.chunk


def layer_of(config: Config, spec: StateSpec) -> Layer:
    match recurrence := spec.recurrence:
        case Mamba1():
            scan = recurrence.channels, 1, recurrence.state_size, 1
        case Mamba2():
            scan = (
                recurrence.num_heads,
                recurrence.groups,
                recurrence.state_size,
                recurrence.head_dim,
            )
        case GatedDelta():
            scan = (
                recurrence.num_heads,
                recurrence.num_key_heads,
                recurrence.key_dim,
                recurrence.value_dim,
            )
        case _:
            scan = 1, 1, 1, 1  # no kernel reads them
    heads, groups, key_dim, value_dim = scan
    channels, conv_width = spec.tensors[0].shape
    key_block = max(LEAST_DOT, ceil_power_of_2(key_dim))
    is_roomy = 16 * CHUNK * key_block * _item_bytes(config) <= 3 * shared_bytes(config.device)
    return Layer(
        drafts=spec.drafts,
        channels=channels,
        conv_width=conv_width,
        conv_block=ceil_power_of_2(conv_width),
        heads=heads,
        groups=groups,
        key_dim=key_dim,
        value_dim=value_dim,
        key_block=key_block,
        channel_decay=isinstance(recurrence, Mamba1) or "channel_decay" in spec.features,
        chunk=CHUNK if is_roomy and config.dtype != "float32" else CHUNK // 2,
        precision="tf32" if config.dtype == "bfloat16" else "tf32x3",
    )


def tile_of(kernel: str, config: Config, layer: Layer) -> Tile:
    """The kernel's entry in `TILES`, cut to the layer's widths and the device's shared memory."""
    block, warps, stages, registers = TILES[kernel]
    if kernel == "mamba_update":
        # Rows of one head if that leaves enough, or else of one group.
        whole = layer.value_dim & -layer.value_dim
        rows = whole if whole >= LEAST_DOT else layer.heads // layer.groups * layer.value_dim
        elements = block * 128 // warps
        block = min(block * 128 // layer.key_block, 128, ceil_power_of_2(rows))
        warps = max(1, max(block, LEAST_DOT) * layer.key_block // elements)
    elif kernel in ("mamba2_scan", "delta_update", "delta_scan"):
        block = min(block * 128 // max(layer.key_block, 128), ceil_power_of_2(layer.value_dim))
    elif kernel == "delta_prepare":
        block = min(block, ceil_power_of_2(layer.value_dim))
    loaded = layer.prepared_width if kernel == "delta_scan" else 2 * layer.key_block
    stage = layer.chunk * (loaded + block) * _item_bytes(config)
    spare = shared_bytes(config.device) - 4 * (layer.key_block + layer.chunk) * block
    return Tile(max(LEAST_DOT, block), warps, max(1, min(stages, spare // stage)), registers)


def most_long_requests(tokens: int, requests: int, layer: Layer) -> int:
    return max(1, min(requests, tokens // (layer.drafts + 2)))


def most_chunks(config: Config, layer: Layer) -> int:
    tokens = config.step_tokens
    return tokens // layer.chunk + most_long_requests(tokens, config.max_seqs, layer)


def schedule_entries(config: Config, layer: Layer) -> tuple[int, int, int]:
    """The int32 entries of the schedule's counts, long requests and chunks."""
    long = most_long_requests(config.step_tokens, config.max_seqs, layer)
    return 4, 2 * long, 2 * most_chunks(config, layer)


def prepared_bytes(config: Config, spec: StateSpec) -> tuple[int, int]:
    """What the delta rule's scan is handed: a row for each token, and each chunk's decay."""
    if not isinstance(spec.recurrence, GatedDelta):
        return 0, 0
    layer = layer_of(config, spec)
    rows = config.step_tokens * layer.heads * layer.prepared_width * _item_bytes(config)
    return rows, 4 * most_chunks(config, layer) * layer.heads * layer.key_block


def _item_bytes(config: Config) -> int:
    return 4 if config.dtype == "float32" else 2
