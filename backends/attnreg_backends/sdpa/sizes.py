"""The sizes that the backend works in. Reports ask for them, so this imports no torch."""

from typing import NamedTuple

from attnreg import AttentionSpec, Config

# A call's keys and values take about this much at most. The device then needs longer to copy them
# than the host needs to make the call.
GATHER_BYTES = 256 * 2**20
# A longer prompt is taken in parts.
MOST_QUERIES = 8192
# With fewer, a prompt's own call to cuDNN cannot fill the GPU, and costs more than it gains.
LEAST_CUDNN_QUERIES = 1024
CUDNN_KEY_BLOCKS = (16_384, 8192, 4096, 2048)
# Pages are gathered whole, and the kernel's page size is not yet known when a report is made.
PAGE_SIZES = (16, 32, 64, 128, 256, 8, 4, 2, 1)
_ITEM_BYTES = 2


class Sizes(NamedTuple):
    """cuDNN builds a plan for each shape, so it is given only those that are listed here.

    Attributes:
        room: The most keys of one request that a call may have.
        rows: Tokens in the workspace: `room`, and the rest of the pages at both of its ends.
        queries: What a prompt's new tokens are padded to for cuDNN, ascending.
        key_blocks: The numbers of earlier keys that cuDNN takes at a time, descending.
    """

    room: int
    rows: int
    queries: tuple[int, ...]
    key_blocks: tuple[int, ...]


def sizes(config: Config, spec: AttentionSpec) -> Sizes:
    longest = min(config.step_tokens, config.max_seq_len, MOST_QUERIES)
    has_cudnn = _cudnn_is_faster(config, spec)
    queries = _ladder(min(longest, spec.window or longest)) if has_cudnn else ()
    # A sliding window's keys always go in one call.
    earlier = spec.window if spec.window and not spec.chunked else longest
    wanted = min(
        GATHER_BYTES // spec.bytes_per_token(config.dtype), config.max_seqs * config.max_seq_len
    )
    room = max(wanted, min(earlier + longest, config.max_seq_len), *queries)
    most = min(room, min(config.max_seq_len, spec.window or 2**31) - LEAST_CUDNN_QUERIES)
    blocks = tuple(size for size in CUDNN_KEY_BLOCKS if queries and size <= most)
    return Sizes(room, room + 2 * (config.page_size or max(PAGE_SIZES)), queries, blocks)


def workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """Gathered keys and values, and for an fp8 cache, either of them before it is converted."""
    elements = sizes(config, spec).rows * spec.num_kv_heads * spec.head_dim
    return elements * (2 * _ITEM_BYTES + config.fp8_kv)


def metadata_bytes(config: Config, spec: AttentionSpec) -> int:
    """A step's page ids, and a few integers for each token at most."""
    parts = config.max_seqs + config.step_tokens // MOST_QUERIES
    return (
        4 * parts * (config.max_seq_len // (config.page_size or 16) + 2) + 64 * config.step_tokens
    )


def _cudnn_is_faster(config: Config, spec: AttentionSpec) -> bool:
    """torch's FlashAttention is FA2, which has no use for Hopper's and Blackwell's instructions."""
    capability = config.device.capability
    return capability == 90 or (capability // 10 == 10 and spec.head_dim <= 128)


def _ladder(longest: int) -> tuple[int, ...]:
    """Four rungs to each doubling, as far as the first that holds `longest`."""
    rungs = [LEAST_CUDNN_QUERIES]
    while rungs[-1] < longest:
        rungs.append(rungs[-1] + (1 << rungs[-1].bit_length()) // 8)
    return tuple(rungs) if longest >= LEAST_CUDNN_QUERIES else ()
