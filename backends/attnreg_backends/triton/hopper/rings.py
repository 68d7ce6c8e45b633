"""The buffers in shared memory, and the barriers by which the warps hand them to each other."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

THREADS = gl.constexpr(128)
"""Of the producer, and of each consumer."""
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def new_tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(STAGES: gl.constexpr, WRITERS: gl.constexpr):
    """For each of a ring's buffers, a barrier for "full" and one for "both halves are done"."""
    return _barriers(STAGES, WRITERS), _barriers(STAGES, 2)


@gluon.jit
def await_free(ring, use):
    stages: gl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(use % stages), (use // stages + 1) % 2)
    return use % stages


@gluon.jit
def await_full(ring, use):
    stages: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(use % stages), use // stages % 2)
    return use % stages


@gluon.jit
def mark_full(ring, stage, STORED: gl.constexpr):
    """After stores from registers, or else when each thread's copies have arrived."""
    if STORED:
        hopper.fence_async_shared()
        mbarrier.arrive(ring[0].index(stage))
    else:
        async_copy.mbarrier_arrive(ring[0].index(stage), increment_count=False)


@gluon.jit
def expect_bytes(ring, stage, BYTES: gl.constexpr):
    """The barrier for a copy by the TMA, which fills the buffer in place of all the threads."""
    full = ring[0].index(stage)
    mbarrier.expect(full, BYTES)
    mbarrier.arrive(full, count=THREADS - 1)
    return full


@gluon.jit
def release(ring, use):
    mbarrier.arrive(ring[1].index(use % ring[1].shape[0]))


@gluon.jit
def announce(drawn, ring, use, index):
    stage = await_free(ring, use)
    drawn.index(stage).store(gl.full([1], 0, gl.int32, _SCALAR) + index)
    mbarrier.arrive(ring[0].index(stage))


@gluon.jit
def next_item(drawn, ring, use):
    index = gl.max(drawn.index(await_full(ring, use)).load(_SCALAR), 0)
    release(ring, use)
    return index


@gluon.constexpr_function
def copy_layout(width):
    """Each thread takes 16 bytes, and neighbours take up to 128 of one row."""
    across = min(8, width // 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])
