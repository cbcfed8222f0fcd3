"""Instructions that Triton has no name for, and the step of an attention."""

import triton
import triton.language as tl

from stoker.targets.cuda.device.math import multiply_add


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
def cluster_arrive():
    """From sm_90."""
    tl.inline_asm_elementwise("barrier.cluster.arrive; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def cluster_wait():
    """Until all threads of the cluster's blocks have arrived. What they stored before that is then seen."""
    tl.inline_asm_elementwise("barrier.cluster.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def soften(scores, largest, total, factor: tl.constexpr, may_overflow: tl.constexpr):
    """One step of a running softmax of `2 ** (factor * scores)`, for a positive factor.

    It gives the weights, what to scale the earlier ones by, and each row's new largest score and total weight.
    """
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    shift = tl.where(new_largest == -float("inf"), 0.0, new_largest)
    if may_overflow:
        weights = tl.exp2((scores - shift[:, None]) * factor)
    else:
        weights = tl.exp2(multiply_add(scores, tl.full((), factor, tl.float32), shift[:, None] * -factor))
    fade = tl.exp2((largest - shift) * factor)
    return weights, fade[:, None], new_largest, total * fade + tl.sum(weights, 1)
