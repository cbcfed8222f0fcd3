"""Non-maximum suppression: gather the scores above the floor, compare them in pairs, and settle which boxes stay.

One block settles a row, and is quick only while it holds a bit for each pair. Of a more crowded row the best `FEW`, its
leaders, are settled so. All blocks then sieve the rest with those that stay, and one goes through what is left.
"""

import triton
import triton.language as tl

from stoker.targets.cuda.device.sorting import rank_by_counting, sort_key


@triton.jit
def gather_candidates(scores, floor, found_scores, found_positions, found_count, length, WIDTH: tl.constexpr):
    least = tl.load(floor)
    count = tl.full((), 0, found_count.dtype.element_ty)
    for start in range(0, length, WIDTH):
        at = start + tl.arange(0, WIDTH)
        score = tl.load(scores + at, at < length, 0)
        passes = (at < length) & (score > least)
        slot = count + tl.cumsum(passes.to(tl.int32), 0) - 1
        tl.store(found_scores + slot, score, passes)
        tl.store(found_positions + slot, at, passes)
        count += tl.sum(passes.to(tl.int32), 0)
    tl.store(found_count, count)


@triton.jit
def _load_boxes(boxes, position, is_present):
    corner = boxes + 4 * position
    return (
        tl.load(corner, is_present, 0),
        tl.load(corner + 1, is_present, 0),
        tl.load(corner + 2, is_present, 0),
        tl.load(corner + 3, is_present, 0),
    )


@triton.jit
def _overlaps(first, second, limit):
    """Whether each of the first boxes, along axis 0, overlaps each of the second by more than the limit."""
    height = tl.minimum(first[2][:, None], second[2][None, :]) - tl.maximum(first[0][:, None], second[0][None, :])
    width = tl.minimum(first[3][:, None], second[3][None, :]) - tl.maximum(first[1][:, None], second[1][None, :])
    shared = tl.maximum(height, 0.0) * tl.maximum(width, 0.0)
    first_area = (first[2] - first[0]) * (first[3] - first[1])
    second_area = (second[2] - second[0]) * (second[3] - second[1])
    union = first_area[:, None] + second_area[None, :] - shared
    # Most boxes do not meet, and dividing a zero takes the GPU's slow path.
    meet = shared != 0
    ratio = tl.div_rn(tl.where(meet, shared, 1.0), tl.where(meet, union, 1.0))
    return tl.where(meet, ratio > limit, (union != 0) & (limit < 0))


@triton.jit
def _any(matrix):
    return tl.max(matrix.to(tl.int32), 0) != 0


@triton.jit
def _packed(flags):
    """Each 32 along the last axis as the bits of a word."""
    grouped = tl.reshape(flags.to(tl.int32), (flags.shape[0], flags.shape[1] // 32, 32))
    return tl.sum(grouped << tl.arange(0, 32)[None, None, :], 2)


@triton.jit
def _compare(boxes, limit, scores, positions, count, order, beaten, at, FEW: tl.constexpr, WIDTH: tl.constexpr):
    if count > FEW:
        _, rank = rank_by_counting(scores, count, at, True, WIDTH)
    else:
        key = sort_key(tl.load(scores + at, at < count, 0), True)[:, None]
        own = _load_boxes(boxes, tl.load(positions + at, at < count, 0), at < count)
        rank = tl.zeros_like(at)
        for start in range(0, count, WIDTH):
            other = start + tl.arange(0, WIDTH)
            other_key = sort_key(tl.load(scores + other, other < count, 0), True)[None, :]
            others = _load_boxes(boxes, tl.load(positions + other, other < count, 0), other < count)
            is_better = tl.where(other[None, :] < at[:, None], other_key <= key, other_key < key)
            is_better &= other[None, :] < count
            rank += tl.sum(is_better.to(at.dtype), 1)
            word = start // 32 + tl.arange(0, WIDTH // 32)[None, :]
            is_used = (at[:, None] < count) & (32 * word < count)
            tl.store(beaten + word * FEW + at[:, None], _packed(is_better & _overlaps(own, others, limit)), is_used)
    tl.store(order + rank, at, at < count)


@triton.jit
def compare_candidates(
    boxes,
    overlap,
    found_scores,
    found_positions,
    found_counts,
    order,
    beaten,
    first_row,
    share,
    rows,
    classes,
    length,
    SHARES: tl.constexpr,
    ROWS: tl.constexpr,
    FEW: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Rank the candidates. In a row with `FEW` or fewer, also give each a bit for every better one that overlaps it.

    Most candidates are of a few classes, so the blocks share the tiles of many rows.
    """
    limit = tl.load(overlap)
    lane = tl.arange(0, ROWS)
    counts = tl.load(found_counts + first_row + lane, first_row + lane < rows, 0)
    tiles = (counts + TILE - 1) // TILE
    ends = tl.cumsum(tiles, 0)
    for tile in range(share, tl.sum(tiles, 0), SHARES):
        row = first_row + tl.sum((ends <= tile).to(tl.int32), 0)
        at = (tile - tl.sum(tl.where(ends <= tile, tiles, 0), 0)) * TILE + tl.arange(0, TILE)
        _compare(
            boxes + row // classes * 4 * length,
            limit,
            found_scores + row * length,
            found_positions + row * length,
            tl.load(found_counts + row),
            order + row * length,
            beaten + row * (FEW * FEW // 32),
            at,
            FEW,
            WIDTH,
        )


@triton.jit
def _take(taken, count, most, position, stays):
    slots = count + tl.cumsum(stays.to(tl.int32), 0) - 1
    tl.store(taken + slots, position, stays & (slots < most))
    return count + tl.sum(stays.to(tl.int32), 0)


@triton.jit
def _settle_by_bits(
    positions, candidates, order, beaten, taken, most, FEW: tl.constexpr, ROOM: tl.constexpr, BY_RANK: tl.constexpr
):
    at, word = tl.arange(0, ROOM), tl.arange(0, ROOM // 32)[:, None]
    rivals = tl.load(beaten + word * FEW + at[None, :], (32 * word < candidates) & (at[None, :] < candidates), 0)
    ranked = tl.load(order + at, at < candidates, 0)
    position = tl.load(positions + ranked, at < candidates, 0)
    stays = tl.full((ROOM,), 1, tl.int32)
    bits = tl.full((ROOM // 32, 1), -1, tl.int32)
    changes = tl.full((), 1, tl.int32)
    while changes > 0:
        previous = bits
        stays = (~_any((rivals & previous) != 0)).to(tl.int32)
        bits = tl.reshape(_packed(stays[None, :]), (ROOM // 32, 1))
        changes = tl.sum((bits != previous).to(tl.int32))
    if not BY_RANK:
        stays = tl.gather(stays, ranked.to(tl.int32), 0)
    return _take(taken, tl.zeros_like(candidates), most, position, (stays != 0) & (at < candidates))


@triton.jit
def _ranked_boxes(boxes, positions, order, rank, is_present):
    return _load_boxes(boxes, tl.load(positions + tl.load(order + rank, is_present, 0), is_present, 0), is_present)


@triton.jit
def _escapes(boxes, limit, tile, is_free, taken, first, count, TILE: tl.constexpr):
    """Which of the tile's free boxes overlap none that was taken, from the slot `first` on."""
    lane = tl.arange(0, TILE)
    for slot in range(first, count, TILE):
        is_taken = slot + lane < count
        earlier = _load_boxes(boxes, tl.load(taken + slot + lane, is_taken, 0), is_taken)
        is_free &= ~_any(_overlaps(earlier, tile, limit) & is_taken[:, None])
    return is_free


@triton.jit
def compare_leaders(
    boxes,
    overlap,
    positions,
    found_count,
    order,
    beaten,
    share,
    SHARES: tl.constexpr,
    FEW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Give each leader, by its rank, a bit for every better one that overlaps it."""
    if tl.load(found_count) > FEW:
        other, word = tl.arange(0, FEW), tl.arange(0, FEW // 32)[None, :]
        others = _ranked_boxes(boxes, positions, order, other, other < FEW)
        for start in range(share * TILE, FEW, SHARES * TILE):
            at = start + tl.arange(0, TILE)
            own = _ranked_boxes(boxes, positions, order, at, at < FEW)
            is_beaten = (other[None, :] < at[:, None]) & _overlaps(own, others, tl.load(overlap))
            tl.store(beaten + word * FEW + at[:, None], _packed(is_beaten))


@triton.jit
def sieve(
    boxes,
    overlap,
    positions,
    found_count,
    order,
    beaten,
    taken,
    left,
    taken_count,
    most,
    share,
    SHARES: tl.constexpr,
    FEW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each block settles the leaders alike, which spares a launch. `left` is `order`, with -1 for the beaten."""
    candidates, first = tl.load(found_count), FEW + share * TILE
    if candidates > first:
        count = _settle_by_bits(positions, tl.minimum(candidates, FEW), order, beaten, taken, most, FEW, FEW, True)
        tl.store(taken_count, count)
        tl.debug_barrier()
        if count < most:
            for start in range(first, candidates, SHARES * TILE):
                rank = start + tl.arange(0, TILE)
                tile = _ranked_boxes(boxes, positions, order, rank, rank < candidates)
                is_free = _escapes(boxes, tl.load(overlap), tile, rank < candidates, taken, 0, count, TILE)
                tl.store(left + rank, tl.load(order + rank, is_free, -1), rank < candidates)


@triton.jit
def _settle_by_tiles(boxes, limit, positions, candidates, order, taken, first, most, TILE: tl.constexpr):
    """Fills `taken` from the slot `first` on. No candidate overlaps a box before that."""
    lane = tl.arange(0, TILE)
    start = tl.zeros_like(candidates)
    count = first
    while (start < candidates) & (count < most):
        is_free = start + lane < candidates
        position = tl.load(positions + tl.load(order + start + lane, is_free, 0), is_free, 0)
        tile = _load_boxes(boxes, position, is_free)
        is_free = _escapes(boxes, limit, tile, is_free, taken, first, count, TILE)
        beats = _overlaps(tile, tile, limit) & (lane[:, None] < lane[None, :])
        stays = is_free
        changes = tl.full((), 1, tl.int32)
        while changes > 0:
            previous = stays
            stays = is_free & ~_any(beats & previous[:, None])
            changes = tl.sum((stays != previous).to(tl.int32), 0)
        count = _take(taken, count, most, position, stays)
        tl.debug_barrier()
        start += TILE
    return count


@triton.jit
def suppress(
    boxes,
    overlap,
    positions,
    found_count,
    order,
    beaten,
    taken,
    left,
    taken_count,
    most,
    FEWEST: tl.constexpr,
    FEW: tl.constexpr,
    TILE: tl.constexpr,
):
    """A box stays if no better one that stays overlaps it. Each round settles at least one more, and few are needed."""
    candidates = tl.load(found_count)
    if candidates <= FEWEST:
        count = _settle_by_bits(positions, candidates, order, beaten, taken, most, FEW, FEWEST, False)
    elif candidates <= FEW:
        count = _settle_by_bits(positions, candidates, order, beaten, taken, most, FEW, FEW, False)
    else:
        first, rest = tl.zeros_like(candidates), candidates
        if left is not None:
            first, rest = tl.load(taken_count), tl.zeros_like(candidates)
            for start in range(FEW, tl.where(first < most, candidates, 0), FEW):
                rank = start + tl.arange(0, FEW)
                found = tl.load(left + rank, rank < candidates, -1)
                rest = _take(order, rest, candidates, found, found >= 0)
            tl.debug_barrier()
        count = _settle_by_tiles(boxes, tl.load(overlap), positions, rest, order, taken, first, most, TILE)
    lane = tl.arange(0, FEWEST)
    for unused in range(count, most, FEWEST):
        tl.store(taken + unused + lane, -1, unused + lane < most)
