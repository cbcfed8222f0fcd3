"""A stable sort in passes: runs are ranked by counting, then many are merged at once by binary search.

A row's runs lie one after another, each cut to its first `kept` elements. No pass has any order among its blocks.
"""

import triton
import triton.language as tl


@triton.jit
def sort_key(x, DESCENDING: tl.constexpr):
    """A signed integer that orders as x does, with every NaN last and both zeros alike."""
    KEY: tl.constexpr = tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32
    GREATEST: tl.constexpr = (1 << (KEY.primitive_bitwidth - 1)) - 1
    if x.dtype.is_floating():
        wide = x.to(tl.float64 if x.dtype.primitive_bitwidth == 64 else tl.float32)
        bits = wide.to(KEY, bitcast=True)
        key = tl.where(wide != wide, GREATEST, tl.where(bits < 0, -(bits & GREATEST), bits))
    elif x.dtype.is_int_unsigned() and x.dtype.primitive_bitwidth >= 32:
        key = ~(x.to(KEY, bitcast=True) ^ GREATEST)
    else:
        key = x.to(KEY)
    return ~key if DESCENDING else key


@triton.jit
def _paired(key, at):
    """One number, so that one comparison also breaks ties."""
    return (key.to(tl.int64) << 32) | at.to(tl.uint32).to(tl.int64)


@triton.jit
def rank_by_counting(values, count, at, DESCENDING: tl.constexpr, WIDTH: tl.constexpr):
    """The keys of `values[at]`, and how many of the first `count` values come before each."""
    key = sort_key(tl.load(values + at, at < count, 0), DESCENDING)
    before = tl.full((at.shape[0], WIDTH), 0, at.dtype)
    for start in range(0, count, WIDTH):
        other_at = (start + tl.arange(0, WIDTH))[None, :]
        other = sort_key(tl.load(values + other_at, other_at < count, 0), DESCENDING)
        if key.dtype == tl.int32 and at.dtype == tl.int32:
            is_earlier = tl.where(other_at < count, _paired(other, other_at), 2**63 - 1) < _paired(key, at)[:, None]
        else:
            is_earlier = tl.where(other_at < at[:, None], other <= key[:, None], other < key[:, None])
            is_earlier &= other_at < count
        before += is_earlier.to(at.dtype)
    return key, tl.sum(before, 1)


@triton.jit
def sort_runs(
    values,
    keys,
    positions,
    row,
    run,
    tile,
    length,
    runs,
    kept,
    RUN: tl.constexpr,
    DESCENDING: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Place one tile of a run of the values. `keys` is None if no pass follows."""
    count = tl.minimum(length - run * RUN, RUN).to(tl.int32)
    at = tile.to(tl.int32) * TILE + tl.arange(0, TILE)
    key, rank = rank_by_counting(values + row * length + run * RUN, count, at, DESCENDING, WIDTH)
    target = (row * runs + run) * kept + rank
    is_kept = (at < count) & (rank < kept)
    tl.store(positions + target, run * RUN + at, is_kept)
    if keys is not None:
        tl.store(keys + target, key, is_kept)


@triton.jit
def merge_runs(
    keys,
    positions,
    merged_keys,
    merged_positions,
    row,
    run,
    tile,
    length,
    runs,
    kept,
    group,
    merged_runs,
    merged_kept,
    RUN: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Place one tile of a sorted run among the `group` runs that merge with it. `kept` is below `2**STEPS`."""
    at = tile * TILE + tl.arange(0, TILE)
    is_present = at < tl.minimum(length - run * RUN, kept)
    key = tl.load(keys + (row * runs + run) * kept + at, is_present, 0)
    first = run // group * group
    end = tl.minimum(first + group, runs)
    before = tl.full((TILE, WIDTH), 0, at.dtype)
    for start in range(first, end, WIDTH):
        other_run = (start + tl.arange(0, WIDTH))[None, :]
        count = tl.where(other_run < end, tl.minimum(length - other_run * RUN, kept), 0)
        found = tl.full((TILE, WIDTH), 0, at.dtype)
        for step in range(STEPS):
            trial = found + (tl.full((), 1, at.dtype) << (STEPS - 1 - step))
            other = tl.load(keys + (row * runs + other_run) * kept + trial - 1, trial <= count, 0)
            is_earlier = tl.where(other_run < run, other <= key[:, None], other < key[:, None])
            found = tl.where((trial <= count) & is_earlier, trial, found)
        before += tl.where(other_run == run, 0, found)
    rank = at + tl.sum(before, 1)
    target = (row * merged_runs + run // group) * merged_kept + rank
    is_kept = is_present & (rank < merged_kept)
    tl.store(merged_positions + target, tl.load(positions + (row * runs + run) * kept + at, is_kept), is_kept)
    if merged_keys is not None:
        tl.store(merged_keys + target, key, is_kept)
