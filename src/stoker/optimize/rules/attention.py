"""Finds attention by its meaning: a softmax of products, changed element by element, which then weighs values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES
from stoker.ir.folding import MAX_FOLDED_GROWTH
from stoker.ir.functions import scalar_constant
from stoker.ir.graph import Node, Value
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Shape, Size
from stoker.ir.trace import constant, current, emit
from stoker.optimize import indexing
from stoker.optimize.indexing import Space
from stoker.optimize.masks import as_band_matrix
from stoker.optimize.rules.driver import Match, op_of, rule
from stoker.optimize.rules.operands import without_repeats

_MAX_STEPS = 12
_MAX_DEPTH = 32
_NARROW_HEAD = 512
"""Up to this size a head's results fit a GPU's registers. A wider one pays only where the scores are the larger."""
_MAX_MOVED_FACTOR = 256
"""A factor goes from a query or key to their product only if it is this near 1, lest the product leave its range."""
_SCORE_OPERATIONS = ("where", *(name for name, operation in OPERATIONS.items() if not operation.compares))


@dataclass(frozen=True)
class _Step:
    """An element-wise node on the way from the product to the softmax."""

    node: Node
    place: int

    @property
    def terms(self) -> tuple[Value, ...]:
        return self.node.inputs[: self.place] + self.node.inputs[self.place + 1 :]

    @property
    def factor(self) -> float | None:
        """The moderate positive constant that it multiplies by, if that is all it does."""
        op = op_of(self.node)
        number = scalar_constant(self.terms[0]) if op == "mul" or (op, self.place) == ("div", 0) else None
        if number is None or not 1 / _MAX_MOVED_FACTOR <= number <= _MAX_MOVED_FACTOR:
            return None
        return number if op == "mul" else 1 / number


def _steps_to(node: Node) -> list[tuple[Value, _Step]]:
    """Each way to read an element-wise node as a step that is applied to one of its floats."""
    once = (pair for pair in enumerate(node.inputs) if node.inputs.count(pair[1]) == 1)
    return [(x, _Step(node, place)) for place, x in once if x.type == node.output.type]


def _regrouped_from(match: Match, value: Value) -> Value | None:
    """The operand, if the value only regroups its axes or changes its float type."""
    node = match.producer(value, p.Reshape, p.View, "cast")
    if node is None or node.inputs[0].dtype not in FLOATS:
        return None
    if isinstance(node.primitive, p.View):
        places = shaping.permutation_of(node.primitive, node.inputs[0].shape)
        order = [place for place in places or () if place is not None]
        if places is None or order != sorted(order):
            return None
    return node.inputs[0]


def _find_softmax(match: Match, weights: Value) -> tuple[Node, bool] | None:
    """The softmax that gives the weights, and whether its NaNs are replaced with zeros."""
    zeroes = False
    while (source := _regrouped_from(match, weights)) is not None:
        weights = source
    if (choice := match.producer(weights, "where")) is not None:
        condition, zero, weights = choice.inputs
        test = match.producer(condition, "ne")
        if test is None or test.inputs != (weights, weights) or scalar_constant(zero) != 0:
            return None
        zeroes = True
    uses = 2 if zeroes else 1
    if (cast := match.producer(weights, "cast", uses=uses)) is not None:
        weights, uses = cast.inputs[0], 1
    softmax = match.producer(weights, p.Softmax, uses=uses)
    return (softmax, zeroes) if softmax and softmax.primitive == p.Softmax((weights.rank - 1,)) else None


def _find_product(match: Match, scores: Value, depth: int = 0) -> tuple[Node, list[_Step]] | None:
    """The MatMul behind the scores, and the steps that lead from it to them."""
    if (product := match.producer(scores, p.MatMul)) is not None:
        return product, []
    if depth == _MAX_STEPS:
        return None
    if (source := _regrouped_from(match, scores)) is not None:
        return _find_product(match, source, depth + 1)
    node = match.producer(scores, *_SCORE_OPERATIONS)
    for x, step in _steps_to(node) if node else ():
        mark = len(match.seen)
        if (found := _find_product(match, x, depth + 1)) is not None:
            return found[0], [*found[1], step]
        del match.seen[mark:]
    return None


def _unscaled(match: Match, x: Value) -> tuple[Value, float]:
    """A query or key without the constant factors that were applied to it, also before it was split into heads."""
    mark = len(match.seen)
    node = match.producer(x, p.View, p.Reshape, "mul", "div")
    if node is not None and isinstance(node.primitive, p.View | p.Reshape):
        source, factor = _unscaled(match, node.inputs[0])
        if source is not node.inputs[0]:
            return emit(node.primitive, source), factor
    elif node is not None:
        for operand, step in _steps_to(node):
            if step.factor is not None:
                source, factor = _unscaled(match, operand)
                return source, factor * step.factor
    del match.seen[mark:]
    return x, 1.0


def _batch_and_heads(q: Value, batch: Shape) -> Shape:
    """Two axes for the batch. Where heads were merged into it, parting them again lets q be read where it lies."""
    if len(batch) != 1:
        return sizes.product(batch[:-1]), batch[-1] if batch else 1
    source = q
    while source.node is not None and isinstance(source.node.primitive, p.View | p.Reshape):
        source = source.node.inputs[0]
        heads, rest = sizes.divide(source.shape[-1], q.shape[-1]) if source.rank else (1, 0)
        if isinstance(heads, int) and heads > 1 and rest == 0 and batch[0] % heads == 0:
            return batch[0] // heads, heads
    return batch[0], 1


def _regroup_term(x: Value, shape: Shape, target: Shape, matrix: Shape) -> Value:
    """An operand that broadcasts to `shape`, with the two batch axes `target`, and still as small as it can be."""
    if x.rank == 0:
        return x
    if shape[-2:] != matrix:
        # The positions were unfolded into a picture's rows and columns, as for a relative bias along each.
        return shaping.reshape(shaping.expand(x, shape), (*target, *matrix))
    x, batch = without_repeats(shaping.with_rank(x, len(shape))), shape[:-2]
    cut = next((cut for cut in range(len(batch) + 1) if sizes.product(batch[:cut]) == target[0]), None)
    groups = [slice(len(batch))] if cut is None else [slice(cut), slice(cut, len(batch))]
    spread = [x.shape[group] if sizes.product(x.shape[group]) == 1 else batch[group] for group in groups]
    x = shaping.expand(x, (*(extent for group in spread for extent in group), *x.shape[-2:]))
    if cut is not None:
        target = tuple(map(sizes.product, spread))
    elif sizes.product(spread[0]) == 1:
        target = (1, 1)
    return shaping.reshape(x, (*target, *x.shape[-2:]))


def _leading_scale(steps: list[_Step]) -> tuple[float, list[_Step]]:
    """What the first steps multiply by, and the other steps. Those stay as they are, so a mask stays a selection."""
    scale = 1.0
    while steps and (factor := steps[0].factor) is not None:
        scale, steps = scale * factor, steps[1:]
    return scale, steps


def _is_worth_fusing(q: Value, v: Value) -> bool:
    head_sizes = sizes.static((q.shape[-1], v.shape[-1]))
    if head_sizes is None or 0 in head_sizes:
        return False
    return max(head_sizes) <= _NARROW_HEAD or not sizes.at_most(v.shape[-2], sum(head_sizes))


@rule(p.MatMul)
def form_attention(match: Match, weights: Value, v: Value) -> Value | None:
    """softmax(f(q @ k)) @ v is one primitive, whose kernels never store the scores."""
    result = match.node.output
    is_batched_alike = weights.shape[:-2] == result.shape[:-2]
    found = _find_softmax(match, weights) if is_batched_alike and v.dtype in HALVES | {FLOAT32} else None
    if found is None:
        return None
    softmax, zeroes = found
    path = _find_product(match, softmax.inputs[0])
    if path is None:
        return None
    product, steps = path
    is_wider = any(x.dtype == FLOAT64 for step in steps for x in step.terms)
    is_same_matrix = product.output.shape[-2:] == softmax.output.shape[-2:] == weights.shape[-2:]
    if not is_same_matrix or product.output.dtype != v.dtype or is_wider or not _is_worth_fusing(product.inputs[0], v):
        return None
    (q, q_factor), (keys, key_factor) = (_unscaled(match, x) for x in product.inputs)
    batch = product.output.shape[:-2]
    target = _batch_and_heads(q, batch)

    def regrouped(x: Value, batch: Shape) -> Value:
        return shaping.reshape(shaping.expand(x, (*batch, *x.shape[-2:])), (*target, *x.shape[-2:]))

    scale, steps = _leading_scale(steps)
    mods = tuple(p.ScoreMod(op_of(step.node) or "", step.place) for step in steps)
    terms = [_regroup_term(x, step.node.output.shape, target, weights.shape[-2:]) for step in steps for x in step.terms]
    operands = regrouped(q, batch), regrouped(shaping.swap_last_axes(keys), batch), regrouped(v, result.shape[:-2])
    attention = p.Attention(scale * q_factor * key_factor, zeroes, mods, zero_nan_rows=zeroes)
    return shaping.reshape(emit(attention, *operands, *terms), result.shape)


def _without_repeated_heads(x: Value, group: int) -> Callable[[], Value] | None:
    """If each `group` neighbouring heads of x are views of the same elements: a way to trace one of each."""
    shape = shaping.with_extent(x.shape, 1, x.shape[1] // group)
    member, path = sizes.new_axis(group), []
    index = Space.over(shape).index
    index = shaping.with_extent(index, 1, index[1] * group + member.size)
    while member in sizes.symbols_of(index):
        if x.node is None or not indexing.is_view(x):
            return None
        path.append(x.node)
        x, index = path[-1].inputs[0], indexing.source_index(path[-1], index)

    def source(*at: Size) -> Shape:
        index = shaping.with_extent(at, 1, at[1] * group)
        for node in path:
            index = indexing.source_index(node, index)
        return index

    return lambda: shaping.view(x, shape, source)


@rule(p.Attention)
def share_heads(match: Match, q: Value, k: Value, v: Value, *terms: Value) -> Value | None:
    """Keys and values that were repeated for grouped-query attention are indexed instead."""
    heads = k.shape[1]
    for group in (n for n in range(heads, 1, -1) if heads % n == 0) if isinstance(heads, int) else ():
        keys, values = (_without_repeated_heads(x, group) for x in (k, v))
        if keys and values:
            return emit(match.node.primitive, q, keys(), values(), *terms)
    return None


@rule(p.Attention)
def pack_query_heads(match: Match, q: Value, k: Value, v: Value, *terms: Value) -> Value | None:
    """With one query, as in decoding, the heads that share their keys are the rows of one tile, and read them once."""
    groups = k.shape[1]
    if q.shape[2] != 1 or q.shape[1] == groups:
        return None
    group = q.shape[1] // groups

    def packed(x: Value) -> Value:
        if x.rank == 0 or x.shape[1] == 1:
            return x
        shape = x.shape[0], groups, group, x.shape[3]
        return shaping.view(x, shape, lambda image, head, member, last: (image, head * group + member, 0, last))

    return shaping.reshape(emit(match.node.primitive, packed(q), k, v, *map(packed, terms)), match.node.output.shape)


def _with_formulas(x: Value, depth: int = 0) -> Value:
    """x, with each large causal or windowed constant behind it as a formula. A small one would be folded again."""

    def rewritten() -> tuple[Value]:
        node = x.node
        if node is not None and isinstance(node.primitive, p.Map | p.View | p.Reshape | p.Pad) and depth < _MAX_DEPTH:
            inputs = tuple(_with_formulas(operand, depth + 1) for operand in node.inputs)
            return (x if inputs == node.inputs else emit(node.primitive, *inputs),)
        if (band := as_band_matrix(x.array)) is None or sizes.at_most(x.shape[-2] * x.shape[-1], MAX_FOLDED_GROWTH):
            return (x,)
        holds = shaping.indexed(x.shape, band.holds, BOOL)
        return (functions.where(holds, constant(band.inside), constant(band.outside)),)

    return current().once((_with_formulas, x), rewritten)[0]


@rule(p.Attention)
def compute_constant_masks(match: Match, q: Value, k: Value, v: Value, *terms: Value) -> Value | None:
    """A causal or windowed mask that an exporter folded into a constant need not be kept."""
    return emit(match.node.primitive, q, k, v, *map(_with_formulas, terms))


RULES = (form_attention, share_heads, pack_query_heads, compute_constant_masks)
