"""The steps of a kernel whose warps have different jobs, in Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Epilogues are plain Triton, whose constants name no layout.
GluonSemantic.full.__defaults__ = (None,)

specialize = gl.warp_specialize
expect = mbarrier.expect
# Triton 3.7 and 3.9 renamed these.
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store_shared = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def accumulator_layout(columns, warps, itemsize):
    """How the tensor cores leave their sums."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 32 // itemsize])


@gluon.constexpr_function
def operand_layout(accumulator, itemsize=4):
    """How they take an A from registers."""
    return gl.DotOperandLayout(0, accumulator, 4 // itemsize)


@gluon.constexpr_function
def row_layout(rows, columns, warps):
    each = max(min(rows * columns // (32 * warps), 4), 1)
    across = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def warp_layout(warps):
    """Each warp has a whole column."""
    return gl.BlockedLayout([1, 1], [32, 1], [1, warps], [0, 1])


@gluon.constexpr_function
def vector_layout(columns, warps):
    """Each thread has 16 bytes of a row of 16-bit elements."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def stage_layout(width, bits):
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits)


@gluon.jit
def lanes(length: gl.constexpr, dimension: gl.constexpr, layout: gl.constexpr):
    return gl.expand_dims(gl.arange(0, length, gl.SliceLayout(1 - dimension, layout)), 1 - dimension)


@gluon.jit
def stages_for(descriptor, count: gl.constexpr):
    rows: gl.constexpr = descriptor.block_shape[-2]
    width: gl.constexpr = descriptor.block_shape[-1]
    layout: gl.constexpr = stage_layout(width, descriptor.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(descriptor.dtype, [count, rows, width], layout)


@gluon.jit
def rows_for(dtype: gl.constexpr, count: gl.constexpr, length: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [count, 1, length], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def store_row(memory, row):
    """Whoever waits for a barrier at which this warp arrives next will see it."""
    memory.store(row.to(memory.dtype))
    sync_warpgroup()


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr = 1):
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(count):
        mbarrier.init(made.index(number), arrivals)
    return made


@gluon.jit
def keep_barriers(arrays):
    """For a kernel's end. Triton would give an unused barrier's bytes to other data, which the hardware then spoils:
    it holds barriers in a cache of their own, and writes them back when it likes.
    """
    for number in gl.static_range(len(arrays)):
        arrays[number]._keep_alive()


@gluon.jit
def fence_barriers():
    hopper.fence_async_shared()


@gluon.jit
def wait(barrier, phase):
    """Until the barrier's phase of that number is over. Only parity counts, so on a new barrier phase 1 is over."""
    mbarrier.wait(barrier, phase & 1)


@gluon.jit
def release(barrier, condition=True):
    mbarrier.arrive(barrier, pred=condition)


@gluon.jit
def _mark(instruction: gl.constexpr):
    """For `toolchain.ptx`, which rewrites what stands between two marks."""
    gl.inline_asm_elementwise(instruction, "=r", [], gl.int32, False, 1)


@gluon.jit
def release_in_pair(barrier, condition=True):
    """Arrives at this barrier in both blocks of a cluster."""
    _mark("pair.begin; // $0")
    mbarrier.arrive(barrier, pred=condition)
    _mark("pair.end; // $0")


@gluon.jit
def tma_multicast(descriptor, corner, barrier, memory, condition):
    """Fills this memory, and counts the bytes at this barrier, in both blocks of a cluster."""
    _mark("pair.begin; // $0")
    tma_load(descriptor, corner, barrier, memory, condition)
    _mark("pair.end; // $0")


@gluon.jit
def zero_accumulator(rows: gl.constexpr, columns: gl.constexpr, dtype: gl.constexpr, layout: gl.constexpr):
    return gl.zeros((rows, columns), dtype, layout)


@gluon.jit
def zero_rows(rows: gl.constexpr, layout: gl.constexpr):
    return gl.zeros((rows,), gl.float32, gl.SliceLayout(1, layout))


@gluon.jit
def wgmma_by_rows(total, left, right):
    """Starts `total + left @ right`, for a B whose rows run along N."""
    return hopper.warpgroup_mma(left, right, total, use_acc=True, is_async=True)


@gluon.jit
def in_layout(x, layout: gl.constexpr):
    return gl.convert_layout(x, layout)


@gluon.jit
def computed_here(x):
    """Keeps the compiler from putting off the work that gives `x`."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)


@gluon.jit
def as_operand(sums, dtype: gl.constexpr):
    """In 16 bits, as wgmma takes an A from registers."""
    return gl.convert_layout(sums.to(dtype), operand_layout(sums.type.layout, 2))


@gluon.jit
def wgmma(total, left, right, dtype: gl.constexpr, keeps):
    if dtype != left.dtype:
        left = reinterpret(left, dtype, left.shape, left.layout)
    if dtype != right.dtype:
        right = reinterpret(right, dtype, right.shape, right.layout)
    return hopper.warpgroup_mma(left, right.permute((1, 0)), total, use_acc=keeps, is_async=True)


@gluon.jit
def _computed_here(x):
    return gl.inline_asm_elementwise("and.b32 $0, $1, 0xffffe000;", "=r,r", [x], gl.float32, False, 1)


@gluon.jit
def pinned(parts):
    """Two blocks of TF32, defined at this very place. One that is defined among wgmmas has ptxas wait for each."""
    return _computed_here(parts[0]), _computed_here(parts[1])


@gluon.jit
def wgmma_3xtf32(like, left, parts, high, low):
    """Starts a step of `tf32.dot_3xtf32`. wgmma ignores a float32's last 13 bits, so `left` serves as its high part."""
    step = wgmma(gl.zeros_like(like), parts[1], high, gl.float32, False)
    step = wgmma(step, parts[0], low, gl.float32, True)
    return wgmma(step, left, high, gl.float32, True)


@gluon.jit
def move_a(first, pitch: gl.constexpr, row_bytes: gl.constexpr):
    """Has later wgmmas read A from its row `first` on, in runs of eight rows that start `pitch` rows apart.

    The swizzle goes by the bits of each address, so any row may be the first. `toolchain.ptx` adds `a_shift` to the
    matrix descriptors, whose low word holds the address and whose high word the distance, both in units of 16 bytes.
    """
    low, high = gl.to_tensor(first * (row_bytes // 16)), gl.to_tensor((pitch - 8) * (row_bytes // 16))
    gl.inline_asm_elementwise("mov.b64 a_shift, {$1, $2}; // $0", "=r,r,r", [low, high], gl.int32, False, 1)


@gluon.jit
def await_wgmma(totals, pending: gl.constexpr):
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(pending, totals),)
    else:
        return hopper.warpgroup_mma_wait(pending, totals)


@gluon.jit
def await_tma_stores():
    """Until TMA has read all that this warpgroup gave it."""
    tma.store_wait(0)
    sync_warpgroup()


@gluon.jit
def publish_shared():
    """Lets TMA see what this warpgroup has stored in shared memory."""
    hopper.fence_async_shared()
    sync_warpgroup()


@gluon.jit
def tma_store(descriptor, corner, memory, value):
    memory.store(value)
    publish_shared()
    tma_store_shared(descriptor, corner, memory)
