"""Instructions that Triton has no name for."""

import triton
import triton.language as tl


@triton.jit
def prefetch(start, count):
    """Have one thread ask for `count` bytes to be brought into the L2 cache. Both are multiples of 16. From sm_90."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [start.to(tl.int64), count],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(addresses, mask):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [addresses.to(tl.int64), mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def cluster_arrive():
    """From sm_90."""
    tl.inline_asm_elementwise("barrier.cluster.arrive; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def cluster_wait():
    """Until all threads of the cluster's blocks have arrived. What they stored before that is then seen."""
    tl.inline_asm_elementwise("barrier.cluster.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
