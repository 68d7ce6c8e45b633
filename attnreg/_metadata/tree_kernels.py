"""The Triton code for trees of drafts: their positions and masks, and moving the accepted path.

A tree has a few tokens, so each program holds all of one's parents in registers.
"""

import triton
import triton.language as tl

from attnreg._metadata.records import (
    BAD_NODE,
    PARENTS,
    PARENTS_ITEMSIZE,
    field,
    first_seen,
    load_ints,
    report,
)

# One tensor of the cache. Its address is in bytes, and the rest in the kernel's units.
PAGES_FIELDS = (GROUP, ADDRESS, PAGE_STRIDE, TOKEN_STRIDE, HEAD_STRIDE, HEADS, WIDTH) = tuple(
    map(tl.constexpr, range(7))
)
FIELDS = tl.constexpr(len(PAGES_FIELDS))
BLOCK = tl.constexpr(256)


@triton.jit
def find_bad_parent(header, start, end, TREE: tl.constexpr):
    """The last of a request's tokens whose parent is not valid, or -1."""
    bad, address = start * 0 - 1, tl.load(header + PARENTS)
    if address != 0:
        for block in range(start, end, BLOCK):
            token = block + tl.arange(0, BLOCK)
            parent = load_ints(address, field(header, PARENTS_ITEMSIZE), token, token < end)
            node = token - start
            least = tl.where(end - start > TREE, node - 1, -1)
            is_bad = (token < end) & ((parent < least) | (parent >= node))
            bad = tl.maximum(bad, tl.max(tl.where(is_bad, node, -1)))
    return bad


@triton.jit
def place_tree(header, layout, trees, positions, max_tokens, span, is_valid, TREE: tl.constexpr):
    """One request's positions and mask. Without valid parents, its tokens form a chain."""
    NODES: tl.constexpr = 32 if TREE <= 32 else 256
    WORDS: tl.constexpr = (TREE + 31) // 32
    parents, masks = trees
    start, count, computed = span
    group, node = tl.program_id(1), tl.arange(0, NODES)
    parent, address = node - 1, tl.load(header + PARENTS)
    if (address != 0) & is_valid:
        given = load_ints(address, field(header, PARENTS_ITEMSIZE), start + node, node < count)
        parent = given.to(tl.int32)

    # A parent comes before its child, so one sweep from the end meets all of a token's ancestors.
    above, position = parent, computed + node * 0
    for back in range(count):
        at = count - 1 - back
        position += (above == at).to(tl.int32)
        above = tl.where(above == at, _pick(parent, node == at), above)
    if group == 0:
        tl.store(parents + start + node, parent, mask=node < count)
        tl.store(positions + start + node, position, mask=node < count)

    word, oldest = tl.arange(0, NODES // 32)[None, :], first_seen(layout, position)
    above, bits = node, tl.zeros((NODES, NODES // 32), tl.int32)
    for back in range(count):
        at = count - 1 - back
        sees = ((above == at) & (position >= oldest)).to(tl.int32)
        bits |= tl.where(word == at // 32, (sees << at % 32)[:, None], 0)
        position -= (above == at).to(tl.int32)
        above = tl.where(above == at, _pick(parent, node == at), above)
    rows = masks + (group.to(tl.int64) * max_tokens + start + node) * WORDS
    tl.store(rows[:, None] + word, bits, mask=(node < count)[:, None] & (word < WORDS))


@triton.jit(do_not_specialize=["nodes", "itemsize", "fault_at", "max_tokens"])
def move_paths(
    nodes,
    itemsize,
    tensors,
    step,
    fault_words,
    fault_at,
    max_tokens,
    PAGE: tl.constexpr,
    TREE: tl.constexpr,
    UNIT: tl.constexpr,
):
    """One program for each request and each tensor of the cache."""
    NODES: tl.constexpr = 32 if TREE <= 32 else 256
    query_starts, parents, written = step
    request, tensor = tl.program_id(0), tensors + tl.program_id(1) * FIELDS
    start = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - start
    last = load_ints(nodes.to(tl.int64), itemsize, request, request >= 0)
    is_bad = (last < -1) | (last >= count)
    if tl.program_id(1) == 0:
        report(fault_words + fault_at, is_bad.to(tl.int32) * BAD_NODE, request, request * 0)
    if is_bad | (count > TREE):
        return

    node = tl.arange(0, NODES)
    parent = tl.load(parents + start + node, mask=node < count, other=-1)
    slot = tl.load(written + tl.load(tensor + GROUP) * max_tokens + start + node, node < count, -1)
    above, on_path = last.to(tl.int32), node * 0
    while above >= 0:
        on_path += (node == above).to(tl.int32)
        above = _pick(parent, node == above)
    depth = tl.where(on_path > 0, tl.cumsum(on_path, 0) - 1, -1)

    # From the root down, so that no row is overwritten before it has moved.
    pages, width = tl.load(tensor + ADDRESS).to(tl.pointer_type(UNIT)), field(tensor, WIDTH)
    size = field(tensor, HEADS) * width
    for at in range(tl.sum(on_path)):
        source, target = _pick(slot, depth == at), _pick(slot, node == at)
        if (source != target) & (source >= 0) & (target >= 0):
            for block in range(0, size, BLOCK):
                index = block + tl.arange(0, BLOCK)
                row = pages + (index // width * tl.load(tensor + HEAD_STRIDE) + index % width)
                values = tl.load(row + _offset(tensor, source, PAGE), mask=index < size)
                tl.store(row + _offset(tensor, target, PAGE), values, mask=index < size)
            tl.debug_barrier()


@triton.jit
def _offset(tensor, slot, PAGE: tl.constexpr):
    page_stride, token_stride = tl.load(tensor + PAGE_STRIDE), tl.load(tensor + TOKEN_STRIDE)
    return slot // PAGE * page_stride + slot % PAGE * token_stride


@triton.jit
def _pick(values, is_it):
    return tl.sum(tl.where(is_it, values, 0))
