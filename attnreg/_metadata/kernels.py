"""The Triton kernels that derive the metadata. Both run on a grid of requests by groups."""

import triton
import triton.language as tl

from attnreg._metadata.receive import copy_inputs
from attnreg._metadata.records import (
    ADVANCE,
    BAD_LENGTH,
    BAD_PAGE,
    BAD_PARENT,
    BAD_REJECTED,
    CAPACITY,
    COLUMN_STRIDE,
    COPIES,
    DECODE_LEN,
    FIELDS,
    HELD,
    HELD_STRIDE,
    IDS,
    ITEMSIZE,
    LIST_AT,
    MODEL_REQUESTS,
    MODEL_TOKENS,
    NEEDS_HOST_LENGTHS,
    NEEDS_UNSHARED_DECODES,
    NEXT_IN_POOL,
    NEXT_TURN,
    NOT_HELD,
    ON_SCRATCH,
    OTHER_GROUP,
    PADDED_REQUESTS,
    PADDED_TOKENS,
    PADS_QUERIES,
    PAGE_TWICE,
    REJECTED,
    REJECTED_ITEMSIZE,
    REQUESTS,
    ROW_STRIDE,
    ROWS,
    SAME_SLOT,
    SCRATCH,
    SEQ_LENS,
    SEQ_LENS_ITEMSIZE,
    SHARED_PAGE,
    SIZE,
    SLOT_MAPPING,
    SLOT_MAPPING_ITEMSIZE,
    SPLIT,
    TABLE_AT,
    TOKENS,
    TURN,
    WIDTH,
    WRONG_SLOT,
    field,
    first_seen,
    layout_of,
    load_ints,
    report,
)
from attnreg._metadata.tree_kernels import find_bad_parent, place_tree

BLOCK = tl.constexpr(256)
COLUMNS, WRITES = tl.constexpr(32), tl.constexpr(64)

_jit = triton.jit(do_not_specialize=["max_requests", "max_tokens"])


@_jit
def place_tokens(
    message,
    layouts,
    shared,
    by_token,
    by_request,
    pages,
    turn,
    fault_words,
    max_requests,
    max_tokens,
    BUCKETS: tl.constexpr,
    PAGE: tl.constexpr,
    trees,
    TREE: tl.constexpr,
):
    """Lengths, positions and the slot mapping. The program after the last request's pads.

    `TREE` is the most tokens in a tree, or 0 if there are no trees.
    """
    header, sent_starts, _, sent_state_slots = message
    request, group = tl.program_id(0), tl.program_id(1)
    requests = field(header, REQUESTS)
    if request > requests:
        return
    fault = fault_words + field(header, TURN)
    layout = layout_of(header, layouts, group)
    _, positions, last_tokens, query_starts, seq_lens = shared
    slot_mapping, written, write_counts = by_token
    state_slots, page_ranges, page_starts, shares_pages = by_request
    first_token, first_request = group.to(tl.int64) * max_tokens, group * max_requests
    slot_mapping, written = slot_mapping + first_token, written + first_token
    kernel_page = PAGE // field(layout, SPLIT)

    pages_before = 0
    if tl.load(layout + LIST_AT) >= 0:
        for block in range(0, request, BLOCK):
            other = block + tl.arange(0, BLOCK)
            lengths, _unused = _lengths(message, layout, other, other < request)
            pages_before += tl.sum(tl.cdiv(lengths, kernel_page))

    if request == requests:
        tl.store(turn, field(header, NEXT_TURN))
        _pad_tokens(header, layout, shared, slot_mapping, PAGE)
        _pad_requests(header, layout, shared, by_request, max_requests, pages_before, kernel_page)
    else:
        start, end = tl.load(sent_starts + request), tl.load(sent_starts + request + 1)
        seq_len, kind = _lengths(message, layout, request, request < requests)
        computed, at = seq_len - (end - start), first_request + request
        if group == 0:
            tl.store(query_starts + request, start)
            tl.store(seq_lens + request, seq_len)
            tl.store(seq_lens + max_requests + request, seq_len)
            tl.store(last_tokens + request, end - 1)
        state_slot, column = tl.load(sent_state_slots + request), request * 0
        kind = tl.maximum(kind, _check_held(header, state_slot, computed))
        if TREE:
            column = find_bad_parent(header, start, end, TREE)
            kind = tl.maximum(kind, (column >= 0).to(tl.int32) * BAD_PARENT)
            if end - start <= TREE:
                span = (start, end - start, computed)
                place_tree(header, layout, trees, positions, max_tokens, span, column < 0, TREE)
        is_lost = kind > BAD_LENGTH  # so it writes nothing of the engine's
        state_slot = tl.where(is_lost, field(layout, SCRATCH), state_slot)
        tl.store(state_slots + at, state_slot)
        tl.store(page_ranges + 2 * at, first_seen(layout, computed) // kernel_page)
        tl.store(page_ranges + 2 * at + 1, (seq_len - 1) // kernel_page)
        tl.store(page_starts + at, pages_before)
        tl.store(shares_pages + at, 0)

        for block in range(start, end, BLOCK):
            token = block + tl.arange(0, BLOCK)
            is_token, position = token < end, computed + token - start
            if (group == 0) & (end - start > TREE):
                tl.store(positions + token, position, mask=is_token)
            if field(layout, WIDTH) == 0:
                page = state_slot + 0 * token
                tl.store(written + token, page * PAGE, mask=is_token)
            else:
                page, _unused = _page_ids(header, layout, request, position // PAGE, is_token)
                place = (request, token, position, page)
                slot = tl.where(is_lost, -1, _slots(header, layout, fault, place, is_token, PAGE))
                scratch_slot = field(layout, SCRATCH) * PAGE
                tl.store(
                    slot_mapping + token, tl.where(slot < 0, scratch_slot, slot), mask=is_token
                )
                tl.store(written + token, slot, mask=is_token)
            for way in tl.static_range(2):
                counter = _counter(write_counts, group, way, page, BUCKETS)
                tl.atomic_add(counter, 1, mask=is_token, sem="relaxed")
        report(fault, kind, request, tl.maximum(column, 0))


@triton.jit
def _check_held(header, state_slot, computed):
    """A fault if the request goes back past the drafts that its state holds."""
    kind, address = computed * 0, tl.load(header + HELD)
    if address != 0:
        lengths = address.to(tl.pointer_type(tl.int32)) + state_slot * tl.load(header + HELD_STRIDE)
        folded = tl.load(lengths) - tl.load(lengths + 1)
        kind = ((computed > 0) & (computed < folded)).to(tl.int32) * NOT_HELD
    return kind


@triton.jit
def _slots(header, layout, fault, place, is_token, PAGE: tl.constexpr):
    """Each token's slot, or -1 if it is to write nothing of the engine's."""
    request, token, position, page = place
    slot = tl.where(page == field(layout, SCRATCH), -1, page * PAGE + position % PAGE)
    address = tl.load(header + SLOT_MAPPING)
    if address != 0:
        given = load_ints(address, field(header, SLOT_MAPPING_ITEMSIZE), token, is_token)
        is_wrong = is_token & (slot >= 0) & (given >= 0) & (given != slot)
        report(fault, is_wrong.to(tl.int32) * WRONG_SLOT, request, position // PAGE)
        slot = tl.where(given == slot, slot, -1)
    return slot


@triton.jit
def _pad_tokens(header, layout, shared, slot_mapping, PAGE: tl.constexpr):
    _, positions, _, _, _ = shared
    end = field(header, MODEL_TOKENS)
    for block in range(field(header, TOKENS), end, BLOCK):
        token = block + tl.arange(0, BLOCK)
        tl.store(positions + token, 0, mask=token < end)
        tl.store(slot_mapping + token, field(layout, SCRATCH) * PAGE, mask=token < end)


@triton.jit
def _pad_requests(header, layout, shared, by_request, max_requests, pages_before, kernel_page):
    """In a decode, each padding request has a whole query. Otherwise the first has all the rest."""
    counts, _, last_tokens, query_starts, seq_lens = shared
    state_slots, page_ranges, page_starts, shares_pages = by_request
    requests, tokens = field(header, REQUESTS), field(header, TOKENS)
    decode_len = field(header, DECODE_LEN)
    query_len = tl.where(decode_len > 0, decode_len, field(header, PADDED_TOKENS) - tokens)
    page_count = tl.cdiv(query_len, kernel_page) * field(layout, PADS_QUERIES)
    with_query = tl.where(decode_len > 0, max_requests, 1)
    tl.store(counts, requests)
    tl.store(counts + 1, tokens)
    end = tl.maximum(field(header, PADDED_REQUESTS) + 1, field(header, MODEL_REQUESTS))
    for block in range(requests, end, BLOCK):
        request = block + tl.arange(0, BLOCK)
        wanted, at = request < end, tl.program_id(1) * max_requests + request
        before = tl.minimum(request - requests, with_query)
        has_query = (before < with_query).to(tl.int32)
        tl.store(query_starts + request, tokens + before * query_len, mask=wanted)
        tl.store(seq_lens + request, 0, mask=wanted)
        tl.store(seq_lens + max_requests + request, has_query * query_len, mask=wanted)
        tl.store(last_tokens + request, 0, mask=wanted)
        tl.store(state_slots + at, field(layout, SCRATCH), mask=wanted)
        tl.store(page_ranges + 2 * at, 0, mask=wanted)
        tl.store(page_ranges + 2 * at + 1, tl.maximum(has_query * page_count - 1, 0), mask=wanted)
        tl.store(page_starts + at, pages_before + before * page_count, mask=wanted)
        tl.store(shares_pages + at, 0, mask=wanted)


@_jit
def gather_pages(
    message,
    layouts,
    shared,
    by_token,
    by_request,
    pages,
    turn,
    fault_words,
    max_requests,
    max_tokens,
    BUCKETS: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The inputs, the page table and list, and the check of every id that a new token sees."""
    header, _, _, _ = message
    group, padded_requests = tl.program_id(1), field(header, PADDED_REQUESTS)
    if group == 0:
        copy_inputs(header + (1 + tl.num_programs(1)) * FIELDS, field(header, COPIES))
    fault = fault_words + field(header, TURN)
    lanes = tl.num_programs(0) // tl.maximum(padded_requests, 1)
    request, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    layout = layout_of(header, layouts, group)
    if (request >= padded_requests) | (field(layout, WIDTH) == 0):
        return
    _, _, _, _, seq_lens = shared
    _, page_ranges, page_starts, shares_pages = by_request
    at, split = group * max_requests + request, field(layout, SPLIT)
    first, last = tl.load(page_ranges + 2 * at), tl.load(page_ranges + 2 * at + 1)
    table_at, list_at = tl.load(layout + TABLE_AT), tl.load(layout + LIST_AT)
    row = pages + table_at + request * tl.load(layout + WIDTH)
    list_start, list_end = tl.load(page_starts + at), tl.load(page_starts + at + 1)
    is_real = request < field(header, REQUESTS)

    for block in range(tl.where(list_at < 0, first, 0) + lane * COLUMNS, last + 1, lanes * COLUMNS):
        column = block + tl.arange(0, COLUMNS)
        wanted = column <= last
        source = tl.where(is_real, tl.where(column < first, last, column), 0)  # visible_columns
        page = tl.zeros_like(column) + field(layout, SCRATCH)
        if is_real:
            page, is_bad = _page_ids(header, layout, request, source // split, wanted)
            kind = is_bad.to(tl.int32) * BAD_PAGE
            is_seen = wanted & (column >= first) & (page != field(layout, SCRATCH))
            seen = (tl.where(is_seen, page, -2), source // split, request)
            if _may_conflict(message, layouts, shared, by_token, seen, BUCKETS, PAGE):
                kind = tl.maximum(
                    kind, _conflicts(message, layouts, shared, by_token, max_tokens, seen, PAGE)
                )
            tl.store(shares_pages + at + 0 * column, 1, mask=kind == SHARED_PAGE)
            if field(header, DECODE_LEN) * field(layout, NEEDS_UNSHARED_DECODES) == 0:
                kind = tl.where(kind == SHARED_PAGE, 0, kind)
            report(fault, kind, request, source // split)
            if table_at < 0:  # the backend reads the engine's table, so keep it off this row
                tl.store(seq_lens + request + 0 * column, 0, mask=is_bad)
        page = page * split + source % split
        if table_at >= 0:
            tl.store(row + column, page, mask=wanted)
        if list_at >= 0:
            place = list_start + column
            tl.store(pages + list_at + place, page, mask=place < list_end)


@triton.jit
def _counter(write_counts, group, way: tl.constexpr, page, BUCKETS: tl.constexpr):
    """Where a group counts the new tokens that go to a page. Each way hashes it differently."""
    bucket = page.to(tl.uint32)
    if way:
        bucket = bucket * 0x61C88647 >> 15
    return write_counts + (2 * group + way) * BUCKETS + (bucket % BUCKETS).to(tl.int32)


@triton.jit
def _may_conflict(
    message, layouts, shared, by_token, seen, BUCKETS: tl.constexpr, PAGE: tl.constexpr
):
    """False if each page has no writer but the request's own tokens in that column.

    A collision can only raise a count. So this misses nothing, and spares nearly all pages the
    search of `_conflicts`, which takes a time that grows with the step's tokens.
    """
    header, sent_starts, _, _ = message
    _, positions, _, _, _ = shared
    _, _, write_counts = by_token
    page, column, request = seen
    start, end = tl.load(sent_starts + request), tl.load(sent_starts + request + 1)
    first = tl.load(positions + start) - column * PAGE
    own = tl.maximum(tl.minimum(first + end - start, PAGE) - tl.maximum(first, 0), 0)
    group = tl.program_id(1)
    writers = _most_writers(write_counts, group, page, BUCKETS)
    mate = field(layout_of(header, layouts, group), NEXT_IN_POOL)
    while mate != group:
        writers += _most_writers(write_counts, mate, page, BUCKETS)
        mate = field(layout_of(header, layouts, mate), NEXT_IN_POOL)
    return tl.max(((page >= 0) & (writers > own)).to(tl.int32)) > 0


@triton.jit
def _most_writers(write_counts, group, page, BUCKETS: tl.constexpr):
    one = tl.load(_counter(write_counts, group, 0, page, BUCKETS))
    return tl.minimum(one, tl.load(_counter(write_counts, group, 1, page, BUCKETS)))


@triton.jit
def _conflicts(message, layouts, shared, by_token, max_tokens, seen, PAGE: tl.constexpr):
    """For each of one request's pages, the worst conflict with a slot that the step writes."""
    header, sent_starts, _, _ = message
    _, positions, _, _, _ = shared
    _, written, _ = by_token
    page, column, request = seen
    group, tokens = tl.program_id(1), field(header, TOKENS)
    start, end = tl.load(sent_starts + request), tl.load(sent_starts + request + 1)
    # The token of this request that would go to the start of each page.
    first_token = (column * PAGE - tl.load(positions + start) + start)[:, None]

    worst = tl.zeros((COLUMNS, WRITES), tl.int32)
    for block in range(0, tokens, WRITES):
        token = block + tl.arange(0, WRITES)[None, :]
        slot = tl.load(written + group.to(tl.int64) * max_tokens + token, token < tokens, -1)
        rival = first_token + slot % PAGE
        is_own = (token >= start) & (token < end)
        kind = tl.where(is_own, PAGE_TWICE, SHARED_PAGE)
        kind = tl.where((rival >= start) & (rival < end), SAME_SLOT, kind)
        meets = page[:, None] == tl.where(slot < 0, -1, slot // PAGE)
        worst = tl.maximum(worst, tl.where(meets & ~(is_own & (rival == token)), kind, 0))

    mate = field(layout_of(header, layouts, group), NEXT_IN_POOL)
    while (mate != group) & (field(header, ON_SCRATCH) == 0):  # probes use one set of ids
        for block in range(0, tokens, WRITES):
            token = block + tl.arange(0, WRITES)[None, :]
            slot = tl.load(written + mate.to(tl.int64) * max_tokens + token, token < tokens, -1)
            meets = page[:, None] == tl.where(slot < 0, -1, slot // PAGE)
            worst = tl.maximum(worst, meets.to(tl.int32) * OTHER_GROUP)
        mate = field(layout_of(header, layouts, mate), NEXT_IN_POOL)
    return tl.max(worst, 1)


@triton.jit
def _lengths(message, layout, request, wanted):
    """The host's lengths, or where those are only bounds, the device's; and each one's fault."""
    header, sent_starts, sent_lens, _ = message
    length = tl.load(sent_lens + request, mask=wanted, other=0)
    end = tl.load(sent_starts + request + 1, mask=wanted, other=0)
    query_len, kind = end - tl.load(sent_starts + request, mask=wanted, other=0), length * 0
    address = tl.load(header + SEQ_LENS)
    if address != 0:
        given = load_ints(address, field(header, SEQ_LENS_ITEMSIZE), request, wanted)
        if field(layout, NEEDS_HOST_LENGTHS) == 0:
            length = tl.minimum(tl.maximum(given, query_len), length).to(tl.int32)
        kind = (length != given).to(tl.int32) * BAD_LENGTH
    address = tl.load(header + REJECTED)
    if address != 0:
        rejected = load_ints(address, field(header, REJECTED_ITEMSIZE), request, wanted)
        is_bad = (rejected < 0) | (rejected >= tl.maximum(length - query_len, 1))
        length -= tl.where(is_bad, 0, rejected).to(tl.int32)
        kind = is_bad.to(tl.int32) * BAD_REJECTED
    return length + wanted.to(tl.int32) * field(header, ADVANCE), kind


@triton.jit
def _page_ids(header, layout, request, column, wanted):
    """Entries of a request's row, with the scratch page for any that is out of range."""
    table = header + (1 + tl.program_id(1)) * FIELDS
    row, rows = request, tl.load(table + ROWS)
    if rows != 0:
        row = tl.load(rows.to(tl.pointer_type(tl.int32)) + request)
    index = row * tl.load(table + ROW_STRIDE) + column * tl.load(table + COLUMN_STRIDE)
    ids = load_ints(tl.load(table + IDS), field(table, ITEMSIZE), index, wanted)
    limit = tl.load(layout + tl.where(field(header, ON_SCRATCH) != 0, SIZE, CAPACITY))
    is_bad = wanted & ((ids < 0) | (ids >= limit))
    return tl.where(is_bad, tl.load(layout + SCRATCH), ids).to(tl.int32), is_bad
