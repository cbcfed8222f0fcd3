"""Sizes and scalars as one thread computes them: for one element, or for a run of neighbours along one axis."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import BFLOAT16, BOOL, FLOAT32
from stoker.ir.sizes import Atom, Expr, Operation, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.nests import Store, count_of
from stoker.loops.scalars import Apply, Checked, Literal, Load, Lookup, Position, Scalar, extent_of
from stoker.native import BOOL as PREDICATE
from stoker.native import I32, I64, Value
from stoker.targets.cuda.operations import quantization_of
from stoker.targets.cuda.setting import VECTOR_BYTES
from stoker.targets.cuda.simt import operations
from stoker.targets.cuda.simt.operations import stored_type, type_of
from stoker.targets.cuda.simt.thread import Thread

_COMPARISONS = {"<": operator.lt, "==": operator.eq}


class Run:
    """An axis in chunks of `width` neighbours, of which a thread takes one at a time, as a vector."""

    def __init__(self, axis: Symbol, width: int) -> None:
        extent = extent_of(axis)
        self.axis, self.width = axis, width
        self.chunk, self.lane = sizes.new_axis(sizes.ceil_div(extent, width)), sizes.new_axis(width)
        together = math.gcd(sizes.known_multiple(extent), width)
        first = self.chunk.size * width + self.lane.size // together * together
        self.inside: Size = 1 if together == width else sizes.less(first, extent)
        """Whether a lane is before the axis's end. The chunk's first lane always is."""


class Scope:
    """What each axis is, at one place in a kernel. Positions must be in range, or the scope be `only_if` they are."""

    def __init__(self, f: Thread, written: Iterable[Buffer] = ()) -> None:
        self.f = f
        self.approximable: frozenset[Scalar] = frozenset()
        """What may be computed by cheaper approximations; see `approximable_parts`."""
        self._written = frozenset(written)
        self._run: Run | None = None
        self._allowed = f.constant(True, PREDICATE)
        self._formulas: dict[Symbol, Size] = {}
        self._substituted: dict[Size, Size] = {}
        self._positions: dict[Symbol, Value] = {}
        self._scalars: dict[Scalar, Value] = {}
        self._atoms: dict[Atom, Value] = {}
        self._loaded: dict[tuple[object, ...], Value] = {}

    # Structure

    def where(self, formulas: Mapping[Symbol, Size]) -> Scope:
        """The same place, with more axes defined: each as a number, or a formula of axes that `at` will give."""
        scope = self.at({})
        scope._formulas, scope._substituted = {**self._formulas, **formulas}, {}
        return scope

    def flattened(self, axes: Sequence[Symbol]) -> tuple[Scope, Symbol]:
        """A scope in which these axes run as one, and that axis."""
        flat = sizes.new_axis(count_of(axes))
        index = sizes.unravel(flat.size, [extent_of(axis) for axis in axes])
        return self.where(dict(zip(axes, index, strict=True))), flat

    def along(self, run: Run) -> Scope:
        """A scope whose values are vectors, where they depend on the run's axis. `at` gives its chunk."""
        scope = self.where({run.axis: run.chunk.size * run.width + run.lane.size})
        scope._run, scope._positions[run.lane] = run, self.f.lane_numbers(self.f.index.vector(run.width))
        return scope

    def at(self, positions: Mapping[Symbol, Value]) -> Scope:
        """Scopes that stem from one share what they load from one address, until `afresh`."""
        scope = copy.copy(self)
        scope._positions = {**self._positions, **{axis: x.cast(self.f.index) for axis, x in positions.items()}}
        scope._scalars, scope._atoms = {}, {}
        return scope

    def afresh(self) -> Scope:
        """For a loop or a branch, outside which its loads may not be used."""
        scope = self.at({})
        scope._loaded = dict(self._loaded)
        return scope

    def only_if(self, condition: Value) -> Scope:
        """Elsewhere no memory is touched, and loads give zeros."""
        scope = self.at({})
        scope._allowed = _both(self._allowed, condition)
        return scope

    def clamped(self, axis: Symbol, position: Value, step: int) -> Value:
        """A position in a tile of `step`, or the last one where the tile overhangs. That needs no mask."""
        extent = extent_of(axis)
        is_whole = sizes.known_multiple(extent) % step == 0
        return position if is_whole else self.f.minimum(position, self.f.size(extent - 1))

    def is_inside(self, axis: Symbol, position: Value, step: int) -> Value:
        extent = extent_of(axis)
        return self.f.value(True) if sizes.known_multiple(extent) % step == 0 else position < self.f.size(extent)

    def give(self, scalar: Scalar, value: Value) -> None:
        self._scalars[scalar] = value

    # Sizes

    def _formula(self, size: Size) -> Size:
        if size not in self._substituted:
            self._substituted[size] = sizes.substitute(size, self._formulas)
        return self._substituted[size]

    def _is_local(self, symbols: frozenset[Symbol]) -> bool:
        return any(symbol in self._positions or isinstance(symbol, Lookup) for symbol in symbols)

    def _size(self, size: Size) -> Value:
        if not isinstance(size, Expr) or not self._is_local(size.symbols):
            return self.f.size(size)
        # The host multiplies out whatever does not vary within the kernel.
        total = self.f.size(0)
        for monomial, coefficient in size.terms:
            local = [atom for atom in monomial if self._is_local(atom.symbols)]
            factor = self.f.size(sizes.product(atom.size for atom in monomial if atom not in local) * coefficient)
            total += functools.reduce(operator.mul, (self._atom(atom).cast(self.f.index) for atom in local), factor)
        return total

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._atoms:
            if isinstance(atom, Symbol):
                self._atoms[atom] = self.scalar(atom.scalar) if isinstance(atom, Lookup) else self._positions[atom]
            else:
                assert isinstance(atom, Operation)
                self._atoms[atom] = self._operation(atom)
        return self._atoms[atom]

    def _operation(self, atom: Operation) -> Value:
        f, operands = self.f, atom.operands
        if atom.op == "select":
            return f.select(self._condition(operands[0]), *map(self._size, operands[1:]))
        if atom.op == "group":
            return self._size(operands[0])
        left, right = map(self._size, operands)
        if atom.op in _COMPARISONS:
            compared: Value = _COMPARISONS[atom.op](left, right)
            return compared
        if atom.op in ("min", "max"):
            return (f.minimum if atom.op == "min" else f.maximum)(left, right)
        if all(sizes.at_most(0, operand) for operand in operands):
            return f.divide(left, right)[atom.op == "%"]
        quotient, rest = (operations.apply(f, op, *f.alike(left, right)) for op in ("div", "rem"))
        rounded_up = ((rest != 0) & (rest ^ right < 0)).cast(f.index)
        return quotient - rounded_up if atom.op == "//" else rest + rounded_up * right

    def _condition(self, size: Size) -> Value:
        if not isinstance(size, Expr) or len(size.terms) > 1 or not self._is_local(size.symbols):
            return self._size(size) != 0
        atoms = (self._atom(x) if self._is_local(x.symbols) else self.f.size(x.size) for x in size.terms[0][0])
        return functools.reduce(_both, (value.cast(PREDICATE) for value in atoms))

    # Scalars

    def fetch(self, parts: Iterable[Scalar]) -> None:
        """Starts the loads among these parts that wait for no other."""
        for part in parts:
            if isinstance(part, Load) and not scalars.lookups_in(part.sizes):
                self.scalar(part)

    def scalar(self, root: Scalar) -> Value:
        pending = [root]
        while pending:
            scalar = pending[-1]
            quantization = quantization_of(scalar)
            needed = [quantization[0]] if quantization else scalar.operands
            if scalar in self._scalars:
                pending.pop()
            elif missing := [operand for operand in needed if operand not in self._scalars]:
                if quantization:
                    self.approximable |= {x for x in scalars.walk(missing) if isinstance(x, Apply) and x.op == "erf"}
                pending += reversed(missing)
            elif quantization:
                whole = operations.nearest_small_integer(self._scalars[quantization[0]]) + quantization[1]
                self._scalars[scalar] = whole.cast(type_of(scalar.dtype))
            else:
                self._scalars[scalar] = self._render(scalar)
        return self._scalars[root]

    def _render(self, scalar: Scalar) -> Value:
        f, of, operands = self.f, type_of(scalar.dtype), [self._scalars[operand] for operand in scalar.operands]
        match scalar:
            case Literal():
                return f.constant(
                    int.from_bytes(scalar.bits, "little") if scalar.dtype == BFLOAT16 else scalar.value, of
                )
            case Position():
                size = self._formula(scalar.size)
                if scalar.dtype == BOOL:
                    return self._condition(size)
                is_local = isinstance(size, Expr) and self._is_local(size.symbols)
                value = self._size(size) if is_local else f.size(size, wide=True)
                return operations.cast(f, value, FLOAT32, scalar.dtype)
            case Load():
                return self._load(scalar)
            case Apply(op="bitcast") if BOOL not in (scalar.dtype, scalar.arguments[0].dtype):
                return operands[0].bitcast(of)
            case Apply(op="cast" | "bitcast"):
                return operations.cast(f, operands[0], scalar.arguments[0].dtype, scalar.dtype)
            case Apply(op="div", arguments=(_, Literal() as by)) if (
                scalar in self.approximable and 1e-9 < by.value < 1e9
            ):
                return operands[0] * (1 / float(by.value))
            case Apply():
                return operations.apply(f, scalar.op, *operands, is_rough=scalar in self.approximable)
            case Checked():
                value, holds = operands
                if self._run and holds.type.lanes > 1:
                    holds = f.reduce("and", holds | ~self._condition(self._run.inside))
                status, code = Value(f, I64, f"%{f.passed.status()}"), Value(f, I32, f"%{f.passed.fault(scalar.fault)}")
                f.write("global", code, status, _both(self._allowed, ~holds))
                return value
        raise AssertionError(f"nothing supplies a {type(scalar).__name__}")

    # Memory

    def _load(self, load: Load) -> Value:
        f, of = self.f, stored_type(load.dtype)
        behind = scalars.symbols_behind([*map(self._formula, load.sizes)])
        places = (self._positions[x].text for x in sorted(behind, key=lambda x: x.serial) if x in self._positions)
        key = load.buffer, *map(self._formula, load.sizes), self._allowed.text, *places
        if key not in self._loaded or scalars.lookups_in(load.sizes):
            space = "global" if load.buffer in self._written else "global.nc"
            pieces = self._pieces(load.buffer, load.offset, load.mask)
            loaded = f.joined([f.read(space, of.vector(width), *where) for width, *where in pieces])
            self._loaded[key] = loaded.cast(type_of(load.dtype))
        return self._loaded[key]

    def prefetch(self, load: Load) -> None:
        """Asks the L2 cache for the start of the run."""
        _, address, mask = self._pieces(load.buffer, load.offset, load.mask)[0]
        self.f.ptx("@$1 prefetch.global.L2 [$0];", (), address, mask)

    def store_all(self, stores: Sequence[Store], only: Value) -> None:
        f, values = self.f, [self.scalar(store.value) for store in stores]
        for store, value in zip(stores, values, strict=True):
            pieces = self._pieces(store.buffer, store.offset, store.mask, spread=value.type.lanes > 1)
            whole = value.cast(stored_type(store.value.dtype)).splat(sum(width for width, _, _ in pieces))
            for number, (width, address, mask) in enumerate(pieces):
                f.write("global", f.part(whole, number * width, width), address, _both(mask, only))

    def _pieces(self, buffer: Buffer, offset: Size, mask: Size, spread: bool = False) -> list[tuple[int, Value, Value]]:
        """The widest accesses that make up the run: the elements, address and mask of each."""
        f, run = self.f, self._run
        lookups = scalars.symbols_behind(lookup.size for lookup in scalars.lookups_in([offset, mask]))
        offset, mask = self._formula(offset), self._formula(mask)
        if run and run.axis in lookups:
            offsets, masks = self._size(offset).splat(run.width), self._condition(mask * run.inside).splat(run.width)
            found = [(1, offsets.lane(number), masks.lane(number)) for number in range(run.width)]
        elif run and (spread or run.lane in sizes.symbols_of([offset, mask])):
            most = VECTOR_BYTES // buffer.dtype.itemsize if f.is_aligned(buffer) else 1
            width, starts = _vectors(offset, mask * run.inside, run.lane, run.width, most)
            found = [(width, self._size(start), self._condition(allowed)) for start, allowed in starts]
        else:
            found = [(1, self._size(offset), self._condition(mask))]
        return [(width, f.address(buffer, at), _both(self._allowed, allowed)) for width, at, allowed in found]


@functools.lru_cache(maxsize=64)
def _vectors(offset: Size, mask: Size, lane: Symbol, lanes: int, most: int) -> tuple[int, list[tuple[Size, Size]]]:
    """How many lanes at a time are adjacent, aligned and masked alike; and the offset and mask of each such group."""
    each = [(sizes.substitute(offset, {lane: at}), sizes.substitute(mask, {lane: at})) for at in range(lanes)]
    width = min(lanes, most)
    while width > 1 and not all(
        (here - at % width, allowed) == each[at - at % width] and sizes.known_multiple(here - at % width) % width == 0
        for at, (here, allowed) in enumerate(each)
    ):
        width //= 2
    return width, each[::width]


def _both(first: Value, second: Value) -> Value:
    return second if first.known else first if second.known else first & second
