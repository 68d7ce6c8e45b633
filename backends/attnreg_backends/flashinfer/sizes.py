"""Bounds on the memory that FlashInfer's planners use. Plugins read them too, so no torch."""

from dataclasses import replace

from attnreg import AttentionSpec, Config, GraphMode
from attnreg_backends.expansion_sizes import LEAST_TOKENS

TILE = 128
"""Query rows in the largest tile: for FA2 pairs of token and grouped head, for FA3 tokens."""

MLA_SCHEDULE_BYTES = 2**20
MLA_WORK_ITEMS = 16384
"""The length of the MLA planner's lists, which it fills without a check."""

GEN_RAGGED_REQUESTS = 8
"""Prompts in one call of TRTLLM-gen, which keeps statistics for each as if it were the longest."""

TABLE_TOKENS = 128
"""Some TRTLLM kernels read a row of the page table this many tokens at a time."""


def dense_table_width(tokens: int, page_size: int) -> int:
    return -(-tokens // TABLE_TOKENS) * TABLE_TOKENS // page_size


def dense_table_entries(config: Config, page_size: int) -> int:
    """The size of the TRTLLM kernels' page table."""
    return config.max_seqs * dense_table_width(max(config.max_seq_len, config.query_len), page_size)


def dense_table_bytes(config: Config, kernel_pages: tuple[int, ...]) -> int:
    """That table in the smallest pages that a plan may give the kernel."""
    fitting = [size for size in kernel_pages if config.page_size and config.page_size % size == 0]
    return 4 * dense_table_entries(config, max(fitting, default=min(kernel_pages)))


def tree_mask_words(config: Config) -> int:
    """The 32-bit words of one request's mask in a decode."""
    return -(-config.query_len * max(config.max_seq_len, config.query_len) // 32)


def splits_kv(config: Config, spec: AttentionSpec, tokens: int) -> bool:
    """Whether so few tokens may leave multiprocessors idle, unless FA2 splits their context."""
    return tokens * spec.num_heads < 2 * config.device.sm_count * TILE


def partial_bytes(config: Config, spec: AttentionSpec) -> int:
    """Room for FA2's partial outputs: two tiles to a multiprocessor, in float32 with their sums."""
    tiles = max(2 * config.device.max_sm_count, spec.num_kv_heads)
    if config.mode is GraphMode.FULL or config.speculative_tokens:
        # A mixed or ragged graph also reserves a part-filled tile for each request.
        requests = min(config.max_seqs, 2 * config.device.sm_count * TILE // spec.num_heads)
        tiles += (requests + 1) * spec.num_kv_heads
    return (tiles * TILE + spec.num_heads) * (spec.head_dim + 1) * 4 + 1024


def schedule_bytes(
    config: Config, spec: AttentionSpec, family: str, tokens: int, requests: int
) -> int:
    """Room for the schedule of any batch with at most these tokens and requests."""
    if family == "fa3":
        entries = 7 * spec.num_heads * min(tokens // TILE + requests, 4096) + 7 * requests
        entries += config.device.max_sm_count
    else:
        tiles = tokens * (spec.num_heads // spec.num_kv_heads) // 16 + requests
        entries = 4 * max(tiles, 2 * config.device.max_sm_count) + requests
    return 4 * (entries + tokens) + 1024


def gen_statistics_bytes(config: Config, spec: AttentionSpec, requests: int) -> int:
    """Room for the maxima and sums that TRTLLM-gen makes a log-sum-exp of."""
    longest = min(config.step_tokens, config.max_seq_len)
    return 8 * spec.num_heads * requests * (-(-longest // 256) * 256)


def kernel_family(config: Config) -> str:
    """The one that latent attention runs on, other than on SM10x."""
    return "fa3" if config.device.capability == 90 else "fa2"


def ragged_schedule_bytes(config: Config, spec: AttentionSpec) -> int:
    """Room for the schedule of one call on expanded heads, each of which has its own keys."""
    one_to_one = replace(spec, num_kv_heads=spec.num_heads)
    limits = config.step_tokens, min(config.max_seqs, config.step_tokens // LEAST_TOKENS)
    return schedule_bytes(config, one_to_one, kernel_family(config), *limits)


def mla_partial_bytes(config: Config, rank: int) -> int:
    """Room for the MLA kernels' partial outputs: 128 rows to a multiprocessor."""
    return config.device.max_sm_count * TILE * (2 * rank + 4) + 1024


def mla_work_items(config: Config, spec: AttentionSpec) -> int:
    """A bound on the MLA planner's work items: a step's query tiles, and the splits of a few."""
    tokens = min(config.step_tokens, config.max_seqs * config.max_seq_len)
    requests = min(config.max_seqs, tokens)
    # Tiles are half the size where requests average no more than half a tile.
    tiles = max(tokens * spec.num_heads // TILE, requests) + requests
    return tiles + config.device.max_sm_count
