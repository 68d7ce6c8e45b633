"""The cache's rows as tiles, and the products with them.

A tile is a tuple of halves: its even and its odd columns if it was read in pairs, or else just one,
the whole. The GPU moves a product's operands out of shared memory only as 16-bit numbers, so it
would fetch fp8 values byte by byte. Two neighbours together pass for one such number.
"""

import triton
import triton.language as tl

from attnreg_backends.triton.write import load_rows

# The assembler merges the two shuffles.
_WIDEN = """{ .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {even, odd}, sorted; cvt.rn.f16x2.e4m3x2 $0, %s; }"""
_EVEN, _ODD = tl.constexpr(_WIDEN % "even"), tl.constexpr(_WIDEN % "odd")


@triton.jit
def load_tile(rows, exists, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DTYPE, PAIRS: tl.constexpr):
    """With `exists` as `None`, all rows do. Pairs are of e4m3, and widen to float16."""
    if PAIRS:
        rows = rows.to(tl.pointer_type(tl.int16))
    tile = _load(rows, exists, WIDTH // (1 + PAIRS), BLOCK // (1 + PAIRS))
    if tile.dtype == tl.float8e5:
        tile = tile.to(tl.float16)  # Triton's direct way to bfloat16 does not assemble before SM90
    return (_widen(tile, _EVEN), _widen(tile, _ODD)) if PAIRS else (tile.to(DTYPE),)


@triton.jit
def _widen(pairs, HALF: tl.constexpr):
    return tl.inline_asm_elementwise(HALF, "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def _load(rows, exists, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    if exists is not None:
        tile = load_rows(rows, exists, WIDTH, BLOCK)
    elif WIDTH < BLOCK:
        tile = tl.load(rows[:, None] + column, mask=column < WIDTH, other=0.0)
    else:
        tile = tl.load(rows[:, None] + column)
    return tile


@triton.jit
def to_halves(whole, PAIRS: tl.constexpr):
    return whole.reshape(whole.shape[0], whole.shape[1] // 2, 2).split() if PAIRS else (whole,)


@triton.jit
def to_whole(halves):
    return tl.interleave(halves[0], halves[1]) if len(halves) == 2 else halves[0]


@triton.jit
def times_keys(query, keys, products=None):
    """Each query's product with each key, added to `products`."""
    for half in tl.static_range(len(keys)):
        products = tl.dot(query[half], tl.trans(keys[half]), products, input_precision="ieee")
    return products


@triton.jit
def add_values(weighted, decay, weights, values):
    first = tl.dot(weights, values[0], weighted[0] * decay[:, None], input_precision="ieee")
    if len(values) == 2:
        second = tl.dot(weights, values[1], weighted[1] * decay[:, None])
    return (first, second) if len(values) == 2 else (first,)
