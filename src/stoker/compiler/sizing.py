"""The sizes that an engine is tuned for: a profile's, or a guess that the model accepts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.compiler.profiles import Profile
from stoker.ir import sizes
from stoker.ir.graph import Model
from stoker.ir.primitives import Conv, If, Loop, Require
from stoker.ir.sizes import Expr, Size, Symbol
from stoker.tune.choosing import Point

_IMAGE_SIDE, _SEQUENCE_LENGTH, _FOUND_COUNT, _LARGE_BATCH = 224, 128, 64, 16
_MOST_MOVED_ALONE = 8
_OTHER_GUESSES = (256, 320, 64, 32, 16, 8, 4, 3, 2, 1, 512, 1024, 4096, 16384)


def given_sizes(model: Model, profile: Profile, corner: int) -> dict[Symbol, int]:
    return {
        symbol: extent
        for name, value in zip(model.input_names, model.graph.inputs, strict=True)
        if name in profile
        for size, extent in zip(value.shape, profile[name][corner], strict=True)
        if (symbol := sizes.as_symbol(size))
    }


def _within_bounds(symbol: Symbol, guess: int) -> int:
    return int(min(max(guess, symbol.low), symbol.high))


def _guesses(model: Model) -> dict[Symbol, int]:
    guesses: dict[Symbol, int] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape):
            if symbol := sizes.as_symbol(size):
                is_image = value.rank >= 4 and any(extent in (1, 3) for extent in value.shape[1:])
                is_batch = axis == 0 and value.rank > 1
                guess = 1 if is_batch else _IMAGE_SIDE if is_image else _SEQUENCE_LENGTH
                guesses[symbol] = _within_bounds(symbol, min(guess, guesses.get(symbol, guess)))
    # Axes of one name are usually meant to be equal, even where the graph does not need it.
    by_name = {symbol.name: guess for symbol, guess in sorted(guesses.items(), key=lambda item: -item[1])}
    guesses = {symbol: _within_bounds(symbol, by_name[symbol.name]) for symbol in guesses}
    for node in model.graph.walk():
        for symbol in node.primitive.defines:
            is_counter = isinstance(node.primitive, Loop) and symbol is node.primitive.iteration
            guesses.setdefault(symbol, _within_bounds(symbol, 1 if is_counter or symbol.low < 0 else _FOUND_COUNT))
    return guesses


def conditions(model: Model) -> Iterator[Size]:
    """What size hints should meet: the model's checks, and that no convolution comes out empty."""
    for node in model.graph.nodes:
        if isinstance(node.primitive, Require):
            yield node.primitive.condition
        elif isinstance(node.primitive, Conv):
            yield sizes.less(0, node.output.count)
        elif isinstance(node.primitive, If):
            checks = (inner.primitive for inner in node.primitive.then.nodes)
            taken = node.primitive.condition
            yield from (sizes.either(1 - taken, check.condition) for check in checks if isinstance(check, Require))


def _numbers_in(size: Size) -> Iterator[int]:
    operations = [atom for atom in sizes.atoms_under([size]) if isinstance(atom, sizes.Operation)]
    for part in (size, *(operand for atom in reversed(operations) for operand in atom.operands)):
        yield from (abs(coefficient) for _, coefficient in sizes.terms_of(part))


def _changes(condition: Size, hints: Mapping[Symbol, int], given: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """Other guesses that may meet a condition: for one of its newest symbols, or for all."""
    involved = sorted(sizes.symbols_of([condition]), key=operator.attrgetter("serial"), reverse=True)
    free = [symbol for symbol in involved if symbol not in given]
    groups = [*([symbol] for symbol in free[:_MOST_MOVED_ALONE]), [symbol for symbol in free if hints[symbol] > 1]]
    tried = set()
    for number in itertools.chain(map(hints.__getitem__, involved), _OTHER_GUESSES, _numbers_in(condition)):
        if number not in tried:
            tried.add(number)
            for group in groups:
                moved = {symbol: _within_bounds(symbol, number) for symbol in group if hints[symbol] != number}
                yield from [moved] if moved else []


def complete(model: Model, given: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """A value for every symbol. Those not given are guessed, and moved until the model's conditions hold."""
    hints = _guesses(model) | dict(given)
    met: list[Expr] = []
    for condition in dict.fromkeys(conditions(model)):
        if not isinstance(condition, Expr):
            continue
        if not sizes.evaluate(condition, hints):
            for change in _changes(condition, hints, given):
                trial = hints | change
                touched = (each for each in met if not change.keys().isdisjoint(each.symbols))
                if all(sizes.evaluate(each, trial) for each in itertools.chain([condition], touched)):
                    hints = trial
                    break
            else:
                continue
        met.append(condition)
    return hints


def size_hints(model: Model, profiles: Sequence[Profile]) -> dict[Symbol, int]:
    return complete(model, given_sizes(model, profiles[0], 1) if profiles else {})


def _spread(model: Model, profile: Profile) -> Iterator[Point]:
    """The corners of a profile, and then steps along the first axis that varies, which are closer near the optimum."""
    least, optimum, most = (given_sizes(model, profile, corner) for corner in range(3))
    least = {symbol: max(extent, 1) for symbol, extent in least.items()}
    if (lead := next((symbol for symbol in optimum if least[symbol] < most[symbol]), None)) is None:
        return
    ends = least[lead], most[lead]
    for others, extent in itertools.product((optimum, least, most), ends):
        yield Point(complete(model, others | {lead: extent}), is_timed=True)
    for extent in (max(optimum[lead] // 2, ends[0]), min(optimum[lead] * 2, ends[1])):
        yield Point(complete(model, optimum | {lead: extent}), is_timed=True, spacing=2)
    for extent in ends:
        yield Point(complete(model, optimum | {lead: math.isqrt(optimum[lead] * extent)}), is_timed=True)


def other_points(model: Model, profiles: Sequence[Profile], device: str) -> list[Point]:
    """Further sizes to choose tactics for. A CPU's kernels suit any size, so there only each profile's optimum."""
    points = [Point(complete(model, given_sizes(model, profile, 1)), is_timed=True) for profile in profiles[1:]]
    if device == "cuda":
        points += [point for profile in profiles for point in _spread(model, profile)]
    if device == "cuda":
        batches = (sizes.as_symbol(value.shape[0]) for value in model.graph.inputs if value.rank > 1)
        large = {symbol: _LARGE_BATCH for symbol in batches if symbol and symbol.high >= sizes.LARGEST}
        optimum = given_sizes(model, profiles[0], 1) if profiles else {}
        points += [Point(complete(model, optimum | large), is_timed=False)] if large else []
    return points


def tuned_sizes(
    model: Model, profiles: Sequence[Profile], state: Mapping[str, Any] | None, device: str
) -> tuple[dict[Symbol, int], list[Point]]:
    """The size hints and the other points. An engine with a KV cache names its own: decoding, and then a prefill."""
    if not state or not state["points"]:
        return size_hints(model, profiles), other_points(model, profiles, device)
    points = ({name: (shape, shape, shape) for name, shape in shapes.items()} for shapes in state["points"])
    optimum, *others = (size_hints(model, [point]) for point in points)
    return optimum, [Point(hints, is_timed=True) for hints in others]
