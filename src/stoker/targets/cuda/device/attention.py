"""The step of flash attention that takes a tile of scores to its weights."""

import triton
import triton.language as tl

from stoker.targets.cuda.device.math import fast_exp2, multiply_add


@triton.jit
def online_softmax(scores, row_max, row_sum, factor: tl.constexpr, whole_factor: tl.constexpr):
    """One step of the softmax of `2 ** (factor * scores)`, for a positive factor.

    It gives the weights, what to rescale the earlier ones by, and each row's new largest score and total weight.
    With a `whole_factor`, the power of two nearest the factor, scaling and shifting are one FMA. That is not for
    scores near float32's least value, as masks give, since they would overflow.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    if whole_factor > 0:
        # What the scaled shift loses by rounding stays in the exponent. Where that could overflow, the scores have no
        # digits left after the point, and a factor that loses nothing serves as well.
        row_factor = tl.where(tl.abs(shift) < 4194304.0 / factor, factor, whole_factor)
        weights = fast_exp2(multiply_add(scores, row_factor[:, None], (shift * -row_factor)[:, None]))
    else:
        weights = fast_exp2((scores - shift[:, None]) * factor)
    rescale = fast_exp2((row_max - shift) * factor)
    return weights, rescale[:, None], new_max, row_sum * rescale + tl.sum(weights, 1)
